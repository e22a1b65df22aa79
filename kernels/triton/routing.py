"""Scores, group limits and the top k of one token in one program."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from jaxserve.kernels.routing import Routing
from jaxserve.kernels.triton import launch


@triton.jit
def route_kernel(
    logits,
    bias,
    present,
    chosen,
    weights,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    GROUP_RANK: tl.constexpr,
    TOP_K: tl.constexpr,
    ALWAYS: tl.constexpr,
    SIGMOID: tl.constexpr,
    BIASED: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    token = tl.program_id(0)
    group, member = tl.arange(0, BLOCK_GROUPS), tl.arange(0, BLOCK_SIZE)
    expert = group[:, None] * GROUP_SIZE + member[None, :]
    real = (group < GROUPS)[:, None] & (member < GROUP_SIZE)[None, :]
    x = tl.load(logits + token * (GROUPS * GROUP_SIZE) + expert, real, float("-inf"))
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-x))
    else:
        top = tl.max(x)
        total = tl.sum(tl.exp(x - top))
        scores = tl.exp(x - top) / total
    ranks = tl.where(real, scores + tl.load(bias + expert, real, 0.0) if BIASED else scores, float("-inf"))

    if TOP_GROUPS < GROUPS:
        worth = tl.max(ranks, 1)
        if GROUP_RANK == 2:
            worth += tl.max(tl.where(member[None, :] == tl.argmax(ranks, 1)[:, None], float("-inf"), ranks), 1)
        ahead = (worth[None, :] > worth[:, None]) | (
            (worth[None, :] == worth[:, None]) & (group[None, :] < group[:, None])
        )
        ranks = tl.where((tl.sum(ahead.to(tl.int32), 1) < TOP_GROUPS)[:, None], ranks, float("-inf"))

    slot = tl.arange(0, BLOCK_K)
    ids = GROUPS * GROUP_SIZE + slot - TOP_K
    # As integers in the same order, whose maximum over a warp is one instruction.
    bits = ranks.to(tl.int32, bitcast=True)
    keys = tl.where(real, bits ^ (bits >> 31 & 0x7FFFFFFF), -(2**31))
    for k in tl.static_range(TOP_K):
        best = tl.min(tl.where(real & (keys == tl.max(keys)), expert, GROUPS * GROUP_SIZE - 1))
        ids = tl.where(slot == k, best, ids)
        keys = tl.where(expert == best, -(2**31), keys)
    own = tl.load(logits + token * (GROUPS * GROUP_SIZE) + ids, slot < TOP_K, float("-inf"))
    if SIGMOID:  # noqa: SIM108
        shares = 1 / (1 + tl.exp(-own))
    else:
        shares = tl.exp(own - top) / total
    if NORMALIZE:
        shares /= tl.sum(shares) + 1e-20

    out = token * (TOP_K + ALWAYS) + slot
    tl.store(chosen + out, tl.where(tl.load(present + token) != 0, ids, -1), slot < TOP_K + ALWAYS)
    tl.store(weights + out, tl.where(slot < TOP_K, shares * SCALE, 1.0), slot < TOP_K + ALWAYS)


def route(logits: Array, bias: Array | None, present: Array, routing: Routing) -> tuple[Array, Array]:
    """The same function as `jaxserve.kernels.routing.route`."""
    shape = (len(logits), routing.top_k + routing.always)
    groups = routing.groups if routing.top_groups < routing.groups else 1
    chosen, weights = launch.launch(
        route_kernel,
        (logits, logits if bias is None else bias, present.astype(jnp.int32)),
        outputs=(jax.ShapeDtypeStruct(shape, jnp.int32), jax.ShapeDtypeStruct(shape, jnp.float32)),
        grid=(len(logits),),
        warps=1,
        GROUPS=groups,
        GROUP_SIZE=routing.experts // groups,
        TOP_GROUPS=routing.top_groups,
        GROUP_RANK=routing.group_rank,
        TOP_K=routing.top_k,
        ALWAYS=routing.always,
        SIGMOID=routing.sigmoid,
        BIASED=bias is not None,
        NORMALIZE=routing.normalize,
        SCALE=routing.scale,
        BLOCK_GROUPS=triton.next_power_of_2(groups),
        BLOCK_SIZE=triton.next_power_of_2(routing.experts // groups),
        BLOCK_K=triton.next_power_of_2(shape[1]),
    )
    return chosen, weights

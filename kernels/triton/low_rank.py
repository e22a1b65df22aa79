"""Each token's own adapter, in two launches. See `jaxserve.kernels.low_rank`.

The first takes the tokens down to their adapters' rank. The second takes them up again, adds the product of the model's
weights, and applies any gate. A tile of tokens reads only the slots that it names.
"""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from jaxserve.kernels.experts import SILU, Gate
from jaxserve.kernels.paged import spread
from jaxserve.kernels.triton import launch
from jaxserve.kernels.triton.experts import activated, gate_constants
from jaxserve.kernels.triton.splits import let_next_start

_WIDEST_RANK = 64


@triton.jit
def shrink_kernel(
    x,
    a,
    slots,
    named,
    out,
    TOKENS: tl.constexpr,
    NAMED: tl.constexpr,
    RANK: tl.constexpr,
    PRECISION: tl.constexpr,
    STARTS_NEXT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
    K: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """For one of a tile's slots and a `SPAN` of the inputs. The rows of other slots are neither read nor written."""
    let_next_start(STARTS_NEXT)
    split, tile = tl.program_id(0) // tl.cdiv(RANK, BLOCK_R), tl.program_id(2)
    m, slot = (
        tile * BLOCK_M + tl.arange(0, BLOCK_M)[:, None],
        tl.load(named + tile * (1 + NAMED) + 1 + tl.program_id(1)),
    )
    own = tl.load(slots + m, m < TOKENS, -1) == slot
    if slot >= 0:
        r = tl.program_id(0) % tl.cdiv(RANK, BLOCK_R) * BLOCK_R + tl.arange(0, BLOCK_R)
        acc = tl.zeros([BLOCK_M, BLOCK_R], tl.float32)
        for done in range(0, SPAN, BLOCK_K):
            k = split * SPAN + done + tl.arange(0, BLOCK_K)[None, :]
            rows = tl.load(x + m.to(tl.int64) * K + k, own & (k < K), 0.0)
            weights = tl.load(a + (slot * RANK + r).to(tl.int64)[:, None] * K + k, (r < RANK)[:, None] & (k < K), 0.0)
            acc = tl.dot(rows, tl.trans(weights), acc, input_precision=PRECISION)
        tl.store(out + (split * TOKENS + m) * RANK + r[None, :], acc, own & (r < RANK)[None, :])


@triton.jit
def _added_up(parts, live, COUNT: tl.constexpr, STRIDE: tl.constexpr):
    total = tl.load(parts, live, 0.0).to(tl.float32)
    for part in tl.static_range(1, COUNT):
        total += tl.load(parts + part * STRIDE, live, 0.0).to(tl.float32)
    return total


@triton.jit
def expand_kernel(
    shrunk,
    parts,
    b,
    slots,
    named,
    out,
    TOKENS: tl.constexpr,
    NAMED: tl.constexpr,
    RANK: tl.constexpr,
    PRECISION: tl.constexpr,
    STARTS_NEXT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_R: tl.constexpr,
    N: tl.constexpr,
    SLOTS: tl.constexpr,
    SPLITS: tl.constexpr,
    PARTS: tl.constexpr,
    GATED: tl.constexpr,
    GATE: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    let_next_start(STARTS_NEXT)
    WIDTH: tl.constexpr = N * (1 + GATED)
    m = (tl.program_id(1) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]).to(tl.int64)
    n, named = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), named + tl.program_id(1) * (1 + NAMED)
    own, live, count = tl.load(slots + m, m < TOKENS, -1), (m < TOKENS) & (n < N)[None, :], tl.load(named)
    acc = _added_up(parts + m * WIDTH + n[None, :], live, PARTS, TOKENS * WIDTH)
    values = _added_up(parts + m * WIDTH + N + n[None, :], live, PARTS, TOKENS * WIDTH) if GATED else acc
    for done in range(0, RANK, BLOCK_R):
        r = done + tl.arange(0, BLOCK_R)[None, :]
        h = _added_up(shrunk + m * RANK + r, (m < TOKENS) & (r < RANK), SPLITS, TOKENS * RANK).to(b.dtype.element_ty)
        for index in range(count):
            slot = tl.load(named + 1 + index)
            rows, weights = tl.where(own == slot, h, 0.0), b + ((n % N)[:, None] * SLOTS + slot).to(tl.int64) * RANK + r
            acc = tl.dot(rows, tl.trans(tl.load(weights, r < RANK, 0.0)), acc, input_precision=PRECISION)
            if GATED:
                others = tl.load(weights + N * SLOTS * RANK, r < RANK, 0.0)
                values = tl.dot(rows, tl.trans(others), values, input_precision=PRECISION)
    if GATED:
        acc = activated(acc, values, b, N, GATE, False)
    tl.store(out + m * N + n[None, :], acc, live)


def _named_slots(slots: Array, count: int, block_m: int) -> Array:
    """For each tile of tokens: how many slots it names, those, and then -1."""

    def of_tile(own: Array) -> Array:
        present = (own[:, None] == jnp.arange(count)).any(0).astype(jnp.int32)
        slot, index = spread(present, min(count, block_m))
        return jnp.append(present.sum(), jnp.where(index < present[slot], slot, -1))

    return jax.vmap(of_tile)(jnp.pad(slots, (0, -len(slots) % block_m), constant_values=-1).reshape(-1, block_m))


def add_low_rank(
    parts: Array, x: Array, a: Array, b: Array, slots: Array, *, gate: Gate | None, tile: Mapping[str, int]
) -> Array:
    (count, rank, *inputs), tokens, outputs = a.shape, x.shape[1], parts.shape[3 + (gate is not None) :]
    k, n, block_r = math.prod(inputs), math.prod(outputs), min(max(triton.next_power_of_2(rank), 16), _WIDEST_RANK)
    named = _named_slots(slots[0], count, tile["block_m"])
    span = triton.cdiv(k, tile["splits"] * tile["block_k"]) * tile["block_k"]
    splits, most = triton.cdiv(k, span), named.shape[1] - 1
    sizes: dict[str, Any] = {"TOKENS": tokens, "NAMED": most, "RANK": rank, "PRECISION": launch.precision_of(x)}
    sizes |= {"STARTS_NEXT": bool(tile.get("starts_next")), "BLOCK_M": tile["block_m"], "BLOCK_R": block_r}
    [shrunk] = launch.launch(
        shrink_kernel,
        (x, a, slots, named),
        outputs=(jax.ShapeDtypeStruct((splits, tokens, rank), x.dtype),),
        grid=(splits * triton.cdiv(rank, block_r), most, len(named)),
        stages=tile["stages"],
        **sizes,
        K=k,
        SPAN=span,
        BLOCK_K=tile["block_k"],
    )
    return launch.launch(
        expand_kernel,
        (shrunk, parts, b, slots, named),
        outputs=(jax.ShapeDtypeStruct((1, tokens, *outputs), x.dtype),),
        grid=(triton.cdiv(n, tile["block_n"]), len(named)),
        stages=tile["expand_stages"],
        **sizes,
        N=n,
        SLOTS=count,
        SPLITS=splits,
        PARTS=len(parts),
        GATED=int(gate is not None),
        GATE=gate_constants(gate or SILU, None)["GATE"],
        BLOCK_N=tile["block_n"],
    )[0]

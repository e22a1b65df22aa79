"""The gated delta net in plain XLA: a short causal convolution, and then a recurrence over a matrix for each head.

For each token, with a decay g and a strength b: S <- exp(g) S, then S <- S + b k (v - S'k)', and the result is S'q.
A tile of tokens takes those steps at once, as products of matrices. All of it is in float32.

A token's inputs are `[key heads, channels]`. The channels are the head's query and key, the values of its `group` of
value heads, and then those heads' strengths and decays, both before their activations.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxserve.kernels.matmul import einsum32
from jaxserve.kernels.paged import spread
from jaxserve.kernels.states import SPARE_STATE, StateBatch, Timeline, starting

TILE = 64
NORM_EPS = 1e-6


class DeltaWeights(NamedTuple):
    taps: Float[Array, "heads mixed taps"]
    """Of the convolution, which covers the query, the key and the values. The last tap is the token's own."""
    log_rates: Float[Array, "heads group"]
    rate_biases: Float[Array, "heads group"]

    @property
    def history(self) -> int:
        return self.taps.shape[2] - 1


class DeltaInputs(NamedTuple):
    q: Float[Array, "tokens heads key"]
    k: Float[Array, "tokens heads key"]
    v: Float[Array, "tokens heads group value"]
    strength: Float[Array, "tokens heads group"]
    decay: Float[Array, "tokens heads group"]

    @classmethod
    def of(cls, x: Float[Array, "history+tokens heads channels"], weights: DeltaWeights, key: int) -> "DeltaInputs":
        history, (heads, group) = weights.history, weights.log_rates.shape
        tokens, x, taps = len(x) - history, x.astype(jnp.float32), weights.taps.astype(jnp.float32)
        mixed = sum(x[tap : tap + tokens, :, : -2 * group] * taps[..., tap] for tap in range(history + 1))
        q, k, v = jnp.split(jax.nn.silu(mixed), [key, 2 * key], axis=2)
        strength, decay = jnp.split(x[history:, :, -2 * group :], 2, axis=2)
        decay = -jnp.exp(weights.log_rates) * jax.nn.softplus(decay + weights.rate_biases)
        v = v.reshape(tokens, heads, group, -1)
        return cls(_unit(q) * key**-0.5, _unit(k), v, jax.nn.sigmoid(strength), decay)


def _unit(x: Array) -> Array:
    return x * jax.lax.rsqrt((x * x).sum(-1, keepdims=True) + NORM_EPS)


def _tile(state: Float[Array, "heads group key value"], inputs: DeltaInputs, keep: Array | int) -> tuple[Array, Array]:
    """Every token's result, `[tokens, heads, group, value]`, and the state after the first `keep` of them."""
    q, k, v, strength, decay = inputs
    times = np.arange(len(q))
    total = jnp.cumsum(decay, axis=0)
    by_head = total.transpose(1, 2, 0)
    # Masked before the exponential, which would overflow and make the gradient NaN.
    fading = jnp.exp(jnp.where(times[:, None] >= times, by_head[..., None] - by_head[..., None, :], -jnp.inf))
    overlaps = einsum32("ihk,jhk->hij", k, k)[:, None] * fading * strength.transpose(1, 2, 0)[..., None]
    left = jnp.exp(total)[..., None]
    errors = strength[..., None] * (v - left * einsum32("ihk,hgkv->ihgv", k, state))
    updates = einsum32("hgij,jhgv->ihgv", _inverse(overlaps), errors)
    within = einsum32("hgij,jhgv->ihgv", einsum32("ihk,jhk->hij", q, k)[:, None] * fading, updates)
    result = left * einsum32("ihk,hgkv->ihgv", q, state) + within

    kept = (times < keep)[:, None, None]
    at_end = jnp.where(kept, decay, 0).sum(0)
    remaining = jnp.exp(jnp.where(kept, at_end - total, -jnp.inf))[..., None]
    return result, jnp.exp(at_end)[..., None, None] * state + einsum32("ihk,ihgv->hgkv", k, remaining * updates)


def _inverse(lower: Float[Array, "*any size size"]) -> Array:
    """Of the identity plus the part of `lower` that is below its diagonal, by diagonal blocks that double in size.

    The power series takes as few products, but a run of equal keys gives it terms of 1e18 that have to cancel.
    """
    size = lower.shape[-1]
    rows, columns = np.indices((size, size))
    product = functools.partial(einsum32, "...ij,...jk->...ik")
    inverse = jnp.broadcast_to(jnp.eye(size), lower.shape)
    for level in range((size - 1).bit_length()):
        corners = jnp.where((rows > columns) & ((rows ^ columns) >> level == 1), lower, 0)
        inverse -= product(product(inverse, corners), inverse) if level else corners
    return inverse


def dense_delta(
    x: Float[Array, "batch tokens heads channels"],
    present: Bool[Array, "batch tokens"],
    weights: DeltaWeights,
    key: int,
) -> Float[Array, "batch tokens heads group value"]:
    """Over whole sequences, and differentiable. Padding is left out wherever it lies."""
    tokens, size = x.shape[1], min(TILE, x.shape[1])

    def one_sequence(x: Array, present: Array) -> Array:
        order = jnp.argsort(~present, stable=True)
        x = jnp.where(present[:, None, None], x, 0)[order]
        inputs = DeltaInputs.of(jnp.pad(x, ((weights.history, -tokens % size), (0, 0), (0, 0))), weights, key)
        tiles = jax.tree.map(lambda array: array.reshape(-1, size, *array.shape[1:]), inputs)
        empty = jnp.zeros((*inputs.v.shape[1:3], key, inputs.v.shape[3]))
        _, results = jax.lax.scan(lambda state, tile: _tile(state, tile, size)[::-1], empty, tiles)
        return results.reshape(inputs.v.shape)[jnp.argsort(order)].astype(x.dtype)

    return jax.vmap(one_sequence)(x, present)


def delta_net(
    mixed: Float[Array, "tokens heads mixed"],
    rates: Float[Array, "tokens heads 2*group"],
    weights: DeltaWeights,
    matrices: Float[Array, "states heads group key value"],
    tails: Float[Array, "states history+drafts heads channels"],
    batch: StateBatch,
) -> tuple[Float[Array, "tokens heads group value"], Array, Array]:
    """Over a ragged batch, whose channels come in two parts. Returns the result and both pools.

    Rows no longer than a round of drafts take one tile, all side by side. The others run one after another.
    """
    x = jnp.concatenate((mixed, rates), axis=2)
    tokens, history, key = len(x), weights.history, matrices.shape[3]
    drafts, line = tails.shape[1] - history, Timeline.of(x, tails, batch, history)

    def run(row: Array, state: Array, start: Array | int, size: int, keep: Array) -> tuple[Array, Array]:
        window = line.at(row, start + jnp.arange(-history, size))
        return _tile(state, DeltaInputs.of(window, weights, key), keep)

    short = (batch.counts <= 1 + drafts) & (batch.targets[:, 1:] == SPARE_STATE).all(1)
    results, states = jax.vmap(lambda row, state, keep: run(row, state, 0, 1 + 2 * drafts, keep))(
        jnp.arange(len(short)), starting(matrices, batch.sources), batch.replays + batch.stops[:, 0]
    )
    matrices = matrices.at[jnp.where(short, batch.targets[:, 0], SPARE_STATE)].set(states)
    row, index = spread(batch.counts, tokens)
    taken = short[row] & (index < batch.counts[row])
    result = results.at[jnp.where(taken, row, len(short)), batch.replays[row] + index].get(mode="fill", fill_value=0)

    size, firsts = min(TILE, tokens + drafts), jnp.cumsum(batch.counts) - batch.counts
    (stops, targets), long_rows = batch.in_order(), jnp.argsort(short, stable=True)

    def long_row(number: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        row = long_rows[number]

        def one_tile(stop: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            time, state, result = carry
            keep = jnp.minimum(stop - time, size)
            values, state = run(row, state, time, size, keep)
            own = time + jnp.arange(size) - batch.replays[row]
            places = jnp.where((own >= 0) & (jnp.arange(size) < keep), firsts[row] + own, tokens)
            return time + keep, state, result.at[places].set(values, mode="drop")

        def to_stop(index: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            stop, (*reached, matrices) = stops[row, index], carry
            step = functools.partial(one_tile, stop)
            time, state, result = jax.lax.while_loop(lambda carry: carry[0] < stop, step, tuple(reached))
            return time, state, result, matrices.at[targets[row, index]].set(state)

        start = (jnp.int32(0), starting(carry[1], batch.sources[row]), *carry)
        return jax.lax.fori_loop(0, stops.shape[1], to_stop, start)[2:]

    result, matrices = jax.lax.fori_loop(0, (~short).sum(), long_row, (result, matrices))
    return result.astype(x.dtype), matrices, line.written(tails, batch, history)

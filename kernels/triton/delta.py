"""The gated delta net, from its convolution to its state. See `jaxserve.kernels.delta`.

A program takes one row, and some columns of one value head's state, which stay in its registers to the row's end. One
launch steps through the short rows token by token. Another takes the long ones by tiles, on the tensor cores.
"""

from typing import Any

import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from jaxserve.kernels.delta import NORM_EPS, DeltaWeights
from jaxserve.kernels.states import StateBatch, Timeline
from jaxserve.kernels.triton import launch

_EPS = tl.constexpr(NORM_EPS)
_FIELDS = tl.constexpr(6)
"""Of a row's plan, before its stops and their targets."""


@triton.jit
def _inputs(table, line, times, channels, live, STRIDE: tl.constexpr):
    """`Timeline.at`, for a column of times and a row of channels."""
    tail, own, replays, end = line
    index = (times + tl.where(times < replays, tail, own)).to(tl.int64)
    return tl.load(table + index * STRIDE + channels, live & (times < end), 0.0).to(tl.float32)


@triton.jit
def _convolved(table, taps, line, times, channels, live, STRIDE: tl.constexpr, TAPS: tl.constexpr):
    total = tl.zeros((times.shape[0], channels.shape[1]), tl.float32)
    for tap in tl.static_range(TAPS):
        weight = tl.load(taps + channels * TAPS + tap, live, 0.0).to(tl.float32)
        total += _inputs(table, line, times + (tap + 1 - TAPS), channels, live, STRIDE) * weight
    return total * tl.sigmoid(total)


@triton.jit
def _unit(x):
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + _EPS)


@triton.jit
def _one_token(state, q, k, v, strength, decay):
    state *= tl.exp(decay)
    update = strength * (v - tl.sum(state * tl.trans(k), 0, keep_dims=True))
    state += tl.trans(k) * update
    return tl.sum(state * tl.trans(q), 0, keep_dims=True), state


@triton.jit
def _one_tile(state, q, k, v, strength, decay, LEVELS: tl.constexpr, PRECISION: tl.constexpr):
    """As the reference's. Tokens that are not to count have a strength and a decay of 0."""
    rows, columns = tl.arange(0, q.shape[0])[:, None], tl.arange(0, q.shape[0])[None, :]
    total = tl.sum(tl.where(rows >= columns, tl.trans(decay), 0.0), 1, keep_dims=True)
    fading = tl.exp(tl.where(rows >= columns, total - tl.trans(total), float("-inf")))
    overlaps = tl.where(rows > columns, tl.dot(k, tl.trans(k), input_precision=PRECISION) * fading * strength, 0.0)
    inverse = tl.where(rows == columns, 1.0, tl.where((rows ^ columns) == 1, -overlaps, 0.0))
    for level in tl.static_range(1, LEVELS):
        corners = tl.where(((rows ^ columns) >> level) == 1, overlaps, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION)
    errors = strength * (v - tl.exp(total) * tl.dot(k, state, input_precision=PRECISION))
    updates = tl.dot(inverse, errors, input_precision=PRECISION)
    scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * fading
    result = tl.exp(total) * tl.dot(q, state, input_precision=PRECISION)
    result += tl.dot(scores, updates, input_precision=PRECISION)
    at_end = tl.sum(decay)
    return result, tl.exp(at_end) * state + tl.dot(
        tl.trans(k), tl.exp(at_end - total) * updates, input_precision=PRECISION
    )


@triton.jit
def delta_kernel(
    table,
    taps,
    log_rates,
    rate_biases,
    plans,
    matrices,
    out,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    TAPS: tl.constexpr,
    STOPS: tl.constexpr,
    SHORT: tl.constexpr,
    LEVELS: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """A tile has 2 ** LEVELS tokens. If that is one, it takes the rows of up to SHORT tokens, and else the others."""
    MIXED: tl.constexpr = 2 * KEY + GROUP * VALUE
    STRIDE: tl.constexpr = HEADS * (MIXED + 2 * GROUP)
    plan = plans + tl.program_id(2) * (_FIELDS + 2 * STOPS)
    line = tl.load(plan), tl.load(plan + 1), tl.load(plan + 2), tl.load(plan + 3)
    count = line[3] - line[2]
    if (count > 0) & ((count <= SHORT) == (LEVELS == 0)):
        head, member = tl.program_id(1) // GROUP, tl.program_id(1) % GROUP
        table, taps = table + head * (MIXED + 2 * GROUP), taps + head * (MIXED * TAPS)
        keys = tl.arange(0, BLOCK_KEY)[None, :]
        values = tl.program_id(0) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE)[None, :]
        cells = matrices + (tl.program_id(1) * KEY + tl.trans(keys)) * VALUE + values
        inside, one = (tl.trans(keys) < KEY) & (values < VALUE), tl.zeros((1, 1), tl.int32)
        source, first = tl.load(plan + 4 + one), tl.load(plan + 5)
        state = tl.load(cells + source.to(tl.int64) * (HEADS * GROUP * KEY * VALUE), inside & (source >= 0), 0.0)
        rate, bias = tl.exp(tl.load(log_rates + tl.program_id(1))), tl.load(rate_biases + tl.program_id(1))
        gates, time = one + (MIXED + member), 0
        for index in range(STOPS):
            stop, target = tl.load(plan + _FIELDS + index), tl.load(plan + _FIELDS + STOPS + index)
            while time < stop:
                times, so_far = time + tl.arange(0, 1 << LEVELS)[:, None], (line[0], line[1], line[2], stop)
                q = _unit(_convolved(table, taps, so_far, times, keys, keys < KEY, STRIDE, TAPS)) * KEY**-0.5
                k = _unit(_convolved(table, taps, so_far, times, KEY + keys, keys < KEY, STRIDE, TAPS))
                channels = 2 * KEY + member * VALUE + values
                v = _convolved(table, taps, so_far, times, channels, values < VALUE, STRIDE, TAPS)
                strength = tl.sigmoid(_inputs(table, so_far, times, gates, times < stop, STRIDE))
                raw = _inputs(table, so_far, times, gates + GROUP, times < stop, STRIDE) + bias
                decay = -rate * (tl.maximum(raw, 0.0) + tl.log(1 + tl.exp(-tl.abs(raw))))
                if LEVELS == 0:
                    result, state = _one_token(state, q, k, v, strength, decay)
                else:
                    strength, decay = tl.where(times < stop, strength, 0.0), tl.where(times < stop, decay, 0.0)
                    result, state = _one_tile(state, q, k, v, strength, decay, LEVELS, PRECISION)
                places = ((first + times - line[2]).to(tl.int64) * (HEADS * GROUP) + tl.program_id(1)) * VALUE + values
                tl.store(out + places, result, (times >= line[2]) & (times < stop) & (values < VALUE))
                time = tl.minimum(time + (1 << LEVELS), stop)
            if target > 0:
                tl.store(cells + target.to(tl.int64) * (HEADS * GROUP * KEY * VALUE), state, inside)


def delta_net(
    x: Array,
    weights: DeltaWeights,
    matrices: Array,
    tails: Array,
    batch: StateBatch,
    *,
    step: dict[str, Any],
    tile: dict[str, Any],
) -> tuple[Array, Array, Array]:
    """`step` and `tile` are the settings of the two launches."""
    (_, heads, group, key, value), history = matrices.shape, weights.history
    line, short = Timeline.of(x, tails, batch, history), 1 + tails.shape[1] - history
    stops, targets = batch.in_order()
    firsts = jnp.cumsum(batch.counts) - batch.counts
    plans = jnp.column_stack((*line[1:], batch.sources, firsts, stops, targets))
    out = jnp.zeros((len(x), heads, group, value), x.dtype)
    for settings in (step, tile) if len(x) > short else (step,):
        columns = max(min(settings["block_value"], triton.next_power_of_2(value)), 16)
        matrices, out = launch.launch(
            delta_kernel,
            (line.table, *weights, plans),
            updated=(matrices, out),
            grid=(triton.cdiv(value, columns), heads * group, len(plans)),
            warps=settings["warps"],
            HEADS=heads,
            GROUP=group,
            KEY=key,
            VALUE=value,
            TAPS=history + 1,
            STOPS=stops.shape[1],
            SHORT=short,
            LEVELS=settings.get("tokens", 1).bit_length() - 1,
            BLOCK_KEY=max(triton.next_power_of_2(key), 16),
            BLOCK_VALUE=columns,
            PRECISION=launch.precision_of(x),
        )
    return out, matrices, line.written(tails, batch, history)

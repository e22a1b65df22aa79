"""The gated delta net, from its convolution to its state. See `jaxserve.kernels.delta`.

One launch steps through the short rows token by token. The long ones go by tiles, in two more. The first does all that
needs no state, for every tile at once. The second then takes a row's tiles in order, with three products between one
state and the next.

A program that has a state takes one row and some columns of one value head, which stay in its registers to the row's
end.
"""

from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from jaxserve.kernels.delta import NORM_EPS, DeltaWeights
from jaxserve.kernels.paged import spread
from jaxserve.kernels.states import StateBatch, Timeline
from jaxserve.kernels.triton import launch

_EPS = tl.constexpr(NORM_EPS)
_FIELDS = tl.constexpr(7)
"""Of a row's plan, before its stops and their targets: its `Timeline`, its source, its first token in the step, and
where its time 0 lies among the prepared tokens."""


@triton.jit
def _line(plan):
    return tl.load(plan), tl.load(plan + 1), tl.load(plan + 2), tl.load(plan + 3)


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
def _strength_and_decay(table, line, times, gate, rate, bias, GROUP: tl.constexpr, STRIDE: tl.constexpr):
    """Both are 0 past the line's end, so that such a token does not count."""
    live = times < line[3]
    strength = tl.sigmoid(_inputs(table, line, times, gate, live, STRIDE))
    raw = _inputs(table, line, times, gate + GROUP, live, STRIDE) + bias
    decay = -rate * (tl.maximum(raw, 0.0) + tl.log(1 + tl.exp(-tl.abs(raw))))
    return tl.where(live, strength, 0.0), tl.where(live, decay, 0.0)


@triton.jit
def delta_step_kernel(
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
    STOPS: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    TAPS: tl.constexpr,
    SHORT: tl.constexpr,
):
    MIXED: tl.constexpr = 2 * KEY + GROUP * VALUE
    STRIDE: tl.constexpr = HEADS * (MIXED + 2 * GROUP)
    plan = plans + tl.program_id(2) * (_FIELDS + 2 * STOPS)
    line = _line(plan)
    count = line[3] - line[2]
    if (count > 0) & (count <= SHORT):
        head, member = tl.program_id(1) // GROUP, tl.program_id(1) % GROUP
        table, taps = table + head * (MIXED + 2 * GROUP), taps + head * (MIXED * TAPS)
        keys = tl.arange(0, BLOCK_KEY)[None, :]
        values = tl.program_id(0) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE)[None, :]
        cells = matrices + (tl.program_id(1) * KEY + tl.trans(keys)) * VALUE + values
        inside, one = (tl.trans(keys) < KEY) & (values < VALUE), tl.zeros((1, 1), tl.int32)
        source, first = tl.load(plan + 4 + one), tl.load(plan + 5)
        state = tl.load(cells + source.to(tl.int64) * (HEADS * GROUP * KEY * VALUE), inside & (source >= 0), 0.0)
        rate, bias = tl.exp(tl.load(log_rates + tl.program_id(1))), tl.load(rate_biases + tl.program_id(1))
        time = 0
        for index in range(STOPS):
            stop, target = tl.load(plan + _FIELDS + index), tl.load(plan + _FIELDS + STOPS + index)
            while time < stop:
                now, channels = time + one, 2 * KEY + member * VALUE + values
                q = _unit(_convolved(table, taps, line, now, keys, keys < KEY, STRIDE, TAPS)) * KEY**-0.5
                k = _unit(_convolved(table, taps, line, now, KEY + keys, keys < KEY, STRIDE, TAPS))
                v = _convolved(table, taps, line, now, channels, values < VALUE, STRIDE, TAPS)
                strength, decay = _strength_and_decay(table, line, now, one + MIXED + member, rate, bias, GROUP, STRIDE)
                state *= tl.exp(decay)
                state += tl.trans(k) * (strength * (v - tl.sum(state * tl.trans(k), 0, keep_dims=True)))
                places = ((first + now - line[2]).to(tl.int64) * (HEADS * GROUP) + tl.program_id(1)) * VALUE + values
                tl.store(
                    out + places, tl.sum(state * tl.trans(q), 0, keep_dims=True), (now >= line[2]) & (values < VALUE)
                )
                time += 1
            if target > 0:
                tl.store(cells + target.to(tl.int64) * (HEADS * GROUP * KEY * VALUE), state, inside)


@triton.jit
def delta_prepare_kernel(
    table,
    taps,
    log_rates,
    rate_biases,
    plans,
    tiles,
    queries_and_keys,
    all_values,
    squares,
    totals,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    STOPS: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    TAPS: tl.constexpr,
    LEVELS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """For a tile of 2 ** LEVELS tokens and a key head: the inputs, the running decays, and two squares for each value
    head. The first turns errors into updates, and the second updates into results. The reference's `_tile` has both.
    """
    MIXED: tl.constexpr = 2 * KEY + GROUP * VALUE
    STRIDE: tl.constexpr = HEADS * (MIXED + 2 * GROUP)
    SIZE: tl.constexpr = 1 << LEVELS
    DTYPE: tl.constexpr = squares.dtype.element_ty
    head, tile = tl.program_id(1), tiles + tl.program_id(0) * 3
    plan, begin, stop = plans + tl.load(tile) * (_FIELDS + 2 * STOPS), tl.load(tile + 1), tl.load(tile + 2)
    if begin < stop:
        whole = _line(plan)
        line, rows, columns = (
            (whole[0], whole[1], whole[2], stop),
            tl.arange(0, SIZE)[:, None],
            tl.arange(0, SIZE)[None, :],
        )
        table, taps = table + head * (MIXED + 2 * GROUP), taps + head * (MIXED * TAPS)
        times, keys = begin + rows, tl.arange(0, BLOCK_KEY)[None, :]
        places, live = (tl.load(plan + 6) + times).to(tl.int64) * HEADS + head, times < stop
        q = (_unit(_convolved(table, taps, line, times, keys, keys < KEY, STRIDE, TAPS)) * KEY**-0.5).to(DTYPE)
        tl.store(queries_and_keys + places * (2 * KEY) + keys, q, live & (keys < KEY))
        k = _unit(_convolved(table, taps, line, times, KEY + keys, keys < KEY, STRIDE, TAPS)).to(DTYPE)
        tl.store(queries_and_keys + places * (2 * KEY) + KEY + keys, k, live & (keys < KEY))
        scores = tl.dot(q, tl.trans(k), input_precision=PRECISION)
        products = tl.dot(k, tl.trans(k), input_precision=PRECISION)
        for member in range(GROUP):
            own, gate = places * GROUP + member, tl.zeros((1, 1), tl.int32) + MIXED + member
            for done in range(0, VALUE, BLOCK_VALUE):
                values = done + tl.arange(0, BLOCK_VALUE)[None, :]
                v = _convolved(
                    table, taps, line, times, 2 * KEY + member * VALUE + values, values < VALUE, STRIDE, TAPS
                )
                tl.store(all_values + own * VALUE + values, v.to(DTYPE), live & (values < VALUE))
            rate, bias = (
                tl.exp(tl.load(log_rates + head * GROUP + member)),
                tl.load(rate_biases + head * GROUP + member),
            )
            strength, decay = _strength_and_decay(table, line, times, gate, rate, bias, GROUP, STRIDE)
            total = tl.sum(tl.where(rows >= columns, tl.trans(decay), 0.0), 1, keep_dims=True)
            fading = tl.exp(tl.where(rows >= columns, total - tl.trans(total), float("-inf")))
            tl.store(totals + own, total, live)
            tl.store(squares + own * (2 * SIZE) + SIZE + columns, (scores * fading).to(DTYPE), live)
            overlaps = tl.where(rows > columns, products * fading * strength, 0.0)
            inverse = tl.where(rows == columns, 1.0, tl.where((rows ^ columns) == 1, -overlaps, 0.0))
            for level in range(1, LEVELS):
                corners = tl.where(((rows ^ columns) >> level) == 1, overlaps, 0.0)
                inverse -= tl.dot(
                    tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION
                )
            tl.store(squares + own * (2 * SIZE) + columns, (inverse * tl.trans(strength)).to(DTYPE), live)


@triton.jit
def delta_scan_kernel(
    queries_and_keys,
    all_values,
    squares,
    totals,
    plans,
    matrices,
    out,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    STOPS: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    SHORT: tl.constexpr,
    SIZE: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """All is transposed, so that what depends on the state is always the left operand, and stays in registers."""
    plan = plans + tl.program_id(2) * (_FIELDS + 2 * STOPS)
    DTYPE: tl.constexpr = squares.dtype.element_ty
    replays, head = tl.load(plan + 2), tl.program_id(1)
    if tl.load(plan + 3) - replays > SHORT:
        keys, tokens = tl.arange(0, BLOCK_KEY)[None, :], tl.arange(0, SIZE)
        values = tl.program_id(0) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE)[:, None]
        cells, inside = matrices + (head * KEY + keys) * VALUE + values, (keys < KEY) & (values < VALUE)
        source = tl.load(plan + 4 + tl.zeros((1, 1), tl.int32))
        first, origin = tl.load(plan + 5), tl.load(plan + 6).to(tl.int64)
        state = tl.load(cells + source.to(tl.int64) * (HEADS * GROUP * KEY * VALUE), inside & (source >= 0), 0.0)
        reached = 0
        for index in range(STOPS):
            stop, target = tl.load(plan + _FIELDS + index), tl.load(plan + _FIELDS + STOPS + index)
            for time in tl.range(reached, stop, SIZE, num_stages=STAGES):
                times = time + tokens
                own, live = (origin + times) * (HEADS * GROUP) + head, times < stop
                pair = queries_and_keys + ((origin + times) * HEADS + head // GROUP)[:, None] * (2 * KEY) + keys
                square = squares + own[:, None] * (2 * SIZE) + tokens[None, :]
                q = tl.load(pair, live[:, None] & (keys < KEY), 0.0)
                k = tl.load(pair + KEY, live[:, None] & (keys < KEY), 0.0)
                v = tl.load(all_values + own[None, :] * VALUE + values, live[None, :] & (values < VALUE), 0.0)
                total = tl.load(totals + own, live, 0.0)[None, :]
                at_end, left, narrow = tl.min(total), tl.exp(total), state.to(DTYPE)

                errors = v.to(tl.float32) - left * tl.dot(narrow, tl.trans(k), input_precision=PRECISION)
                to_updates, to_results = tl.load(square, live[:, None], 0.0), tl.load(square + SIZE, live[:, None], 0.0)
                updates = tl.dot(errors.to(DTYPE), tl.trans(to_updates), input_precision=PRECISION)
                result = left * tl.dot(narrow, tl.trans(q), input_precision=PRECISION)
                result = tl.dot(updates.to(DTYPE), tl.trans(to_results), result, input_precision=PRECISION)
                remaining = (updates * tl.exp(at_end - total)).to(DTYPE)
                state = tl.dot(remaining, k, state * tl.exp(at_end), input_precision=PRECISION)
                places = ((first + times - replays).to(tl.int64) * (HEADS * GROUP) + head)[None, :] * VALUE + values
                tl.store(out + places, result, (live & (times >= replays))[None, :] & (values < VALUE))
            reached = stop
            if target > 0:
                tl.store(cells + target.to(tl.int64) * (HEADS * GROUP * KEY * VALUE), state, inside)


def _cut_into_tiles(stops: Array, size: int, most: int) -> Array:
    """Each tile's row, its first time, and the stop that it may not pass. An unused one begins at or after that."""
    begins = jnp.pad(stops[:, :-1], ((0, 0), (1, 0))).ravel()
    stretch, index = spread(-(-(stops.ravel() - begins) // size), most)
    return jnp.column_stack((stretch // stops.shape[1], begins[stretch] + index * size, stops.ravel()[stretch]))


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
    """In a step of no more tokens than a tile has, every row counts as short, so that decoding takes one launch."""
    (_, heads, group, key, value), history, size = matrices.shape, weights.history, tile["tokens"]
    line, drafts, rows = Timeline.of(x, tails, batch, history), tails.shape[1] - history, len(batch.counts)
    (stops, targets), short = batch.in_order(), size if len(x) <= size else 1 + drafts
    firsts, origins = (jnp.cumsum(counts) - counts for counts in (batch.counts, line.ends))
    plans = jnp.column_stack((*line[1:], batch.sources, firsts, origins, stops, targets))

    def constants(settings: dict[str, Any]) -> dict[str, Any]:
        columns = max(min(settings["block_value"], triton.next_power_of_2(value)), 16)
        sizes = {"HEADS": heads, "GROUP": group, "KEY": key, "VALUE": value, "STOPS": stops.shape[1]}
        blocks = {"BLOCK_KEY": max(triton.next_power_of_2(key), 16), "BLOCK_VALUE": columns}
        return sizes | blocks | {"warps": settings["warps"], "grid": (triton.cdiv(value, columns), heads * group, rows)}

    inputs, updated = (line.table, *weights, plans), [matrices, jnp.zeros((len(x), heads, group, value), x.dtype)]
    updated = launch.launch(
        delta_step_kernel, inputs, updated=updated, **constants(step), TAPS=history + 1, SHORT=short
    )
    if len(x) > short:
        tokens, precision = len(x) + rows * drafts, launch.precision_of(x)
        most = min(tokens // size + min(rows, len(x) // (short + 1)) * stops.shape[1], tokens)
        tiles = _cut_into_tiles(stops * (batch.counts > short)[:, None], size, most)
        # What is prepared is near 1, so it needs bfloat16's range less than float16's three more bits.
        narrow = jnp.float16 if x.dtype.itemsize == 2 else x.dtype
        entries = ((2, key), (group, value), (group, 2, size))
        by_tile: dict[str, Any] = constants(tile) | {"grid": (most, heads), "warps": tile["prepare_warps"]}
        prepared = launch.launch(
            delta_prepare_kernel,
            (*inputs, tiles),
            outputs=(
                *(jax.ShapeDtypeStruct((tokens, heads, *entry), narrow) for entry in entries),
                jax.ShapeDtypeStruct((tokens, heads, group), jnp.float32),
            ),
            **by_tile,
            TAPS=history + 1,
            LEVELS=size.bit_length() - 1,
            PRECISION=precision,
        )
        own = {"SHORT": short, "SIZE": size, "STAGES": tile["stages"], "PRECISION": precision}
        updated = launch.launch(delta_scan_kernel, (*prepared, plans), updated=updated, **constants(tile), **own)
    return updated[1], updated[0], line.written(tails, batch, history)

"""The gated delta net, from its convolution to its state. See `jaxserve.kernels.delta`.

One launch steps through the short rows token by token. The long ones go by tiles, in three more. Two do all that needs
no state, for every tile at once. The third then takes a row's tiles in order, with three products between one state
and the next. A last launch writes the tails, which the others only read.

A program that has a state takes one row and some columns of one value head, which stay in its registers to the row's
end.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from jaxserve.kernels.delta import NORM_EPS, DeltaWeights
from jaxserve.kernels.paged import spread
from jaxserve.kernels.states import StateBatch
from jaxserve.kernels.triton import launch

_EPS, _LOG2_E = tl.constexpr(NORM_EPS), tl.constexpr(math.log2(math.e))
_STEPPED_AT_ONCE, _SCANNED_AT_ONCE = 64, 8
_FIELDS = tl.constexpr(5)
"""Of a row's plan, before its stops and their targets: its source, its replays, the time of its end, its first token in
the step, and where its time 0 lies among the prepared tokens. Times are those of a `Timeline`."""


@triton.jit
def _line(plan):
    source = tl.load(plan + tl.zeros((1, 1), tl.int32)).to(tl.int64)
    return source, tl.load(plan + 1), tl.load(plan + 2), tl.load(plan + 3).to(tl.int64)


@triton.jit
def _tile(plans, tile, STOPS: tl.constexpr):
    return plans + tl.load(tile) * (_FIELDS + 2 * STOPS), tl.load(tile + 1), tl.load(tile + 2)


@triton.jit
def _inputs(x, tails, line, times, head, channels, live, SIZES: tl.constexpr, RATES: tl.constexpr, PAST: tl.constexpr):
    """`Timeline.at`, for a column of times and a row of the channels of `x`, which is `mixed` or else `RATES`.

    Without `PAST` no time may lie in the tail, whose entries are not aligned for wide loads.
    """
    HEADS: tl.constexpr = SIZES[0]
    MIXED: tl.constexpr = 2 * SIZES[2] + SIZES[1] * SIZES[3]
    WIDTH: tl.constexpr = 2 * SIZES[1] if RATES else MIXED
    source, replays, end, first = line
    places, live = x + ((first + times - replays) * HEADS + head) * WIDTH + channels, live & (times < end)
    if PAST:
        entries = (source * SIZES[5] + SIZES[4] - 1 + times) * HEADS + head
        places = tl.where(times < replays, tails + entries * (MIXED + 2 * SIZES[1]) + RATES * MIXED + channels, places)
        live &= (times >= replays) | (source >= 0)
    return tl.load(places, live, 0.0).to(tl.float32)


@triton.jit
def _convolved(mixed, tails, taps, line, times, head, channels, live, SIZES: tl.constexpr, PAST: tl.constexpr):
    TAPS: tl.constexpr = SIZES[4]
    taps += (head * (2 * SIZES[2] + SIZES[1] * SIZES[3]) + channels) * TAPS
    total = tl.zeros((times.shape[0], channels.shape[1]), tl.float32)
    for tap in tl.static_range(TAPS):
        inputs = _inputs(mixed, tails, line, times + (tap + 1 - TAPS), head, channels, live, SIZES, False, PAST)
        total += inputs * tl.load(taps + tap, live, 0.0).to(tl.float32)
    return total * tl.sigmoid(total)


@triton.jit
def _unit(x):
    return x * tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + _EPS)


@triton.jit
def _strength_and_decay(rates, tails, log_rates, rate_biases, line, times, head, member, SIZES: tl.constexpr):
    """Both are 0 past the line's end, so that such a token does not count."""
    live, own = times < line[2], head * SIZES[1] + member
    strength = tl.sigmoid(_inputs(rates, tails, line, times, head, member, live, SIZES, True, True))
    raw = _inputs(rates, tails, line, times, head, SIZES[1] + member, live, SIZES, True, True)
    raw += tl.load(rate_biases + own)
    decay = -tl.exp(tl.load(log_rates + own)) * (tl.maximum(raw, 0.0) + tl.log(1 + tl.exp(-tl.abs(raw))))
    return tl.where(live, strength, 0.0), tl.where(live, decay, 0.0)


@triton.jit
def delta_step_kernel(
    mixed,
    rates,
    tails,
    taps,
    log_rates,
    rate_biases,
    plans,
    count,
    matrices,
    out,
    SIZES: tl.constexpr,
    STOPS: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    TURNS: tl.constexpr,
):
    """`SIZES` are the key heads, their group, the sizes of a key and a value, the taps, and a tail's tokens."""
    VALUE_HEADS: tl.constexpr = SIZES[0] * SIZES[1]
    KEY: tl.constexpr = SIZES[2]
    VALUE: tl.constexpr = SIZES[3]
    for row in range(tl.program_id(2), tl.load(count) if TURNS else tl.num_programs(2), tl.num_programs(2)):
        plan = plans + row * (_FIELDS + 2 * STOPS)
        line = _line(plan)
        source, replays, _, first = line
        head, member = tl.program_id(1) // SIZES[1], tl.program_id(1) % SIZES[1]
        keys = tl.arange(0, BLOCK_KEY)[None, :]
        values = tl.program_id(0) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE)[None, :]
        cells = matrices + (tl.program_id(1) * KEY + tl.trans(keys)) * VALUE + values
        inside, time = (tl.trans(keys) < KEY) & (values < VALUE), 0
        state = tl.load(cells + source * (VALUE_HEADS * KEY * VALUE), inside & (source >= 0), 0.0)
        for index in range(STOPS):
            stop, target = tl.load(plan + _FIELDS + index), tl.load(plan + _FIELDS + STOPS + index)
            while time < stop:
                now, channels = time + tl.zeros((1, 1), tl.int32), 2 * KEY + member * VALUE + values
                q = _convolved(mixed, tails, taps, line, now, head, keys, keys < KEY, SIZES, True)
                k = _convolved(mixed, tails, taps, line, now, head, KEY + keys, keys < KEY, SIZES, True)
                v = _convolved(mixed, tails, taps, line, now, head, channels, values < VALUE, SIZES, True)
                strength, decay = _strength_and_decay(
                    rates, tails, log_rates, rate_biases, line, now, head, member, SIZES
                )
                # Sums over one row leave vectors that Triton moves to the state's layout, and not the reverse.
                q, k = tl.sum(_unit(q), 0)[:, None] * KEY**-0.5, tl.sum(_unit(k), 0)[:, None]
                state *= tl.exp(tl.sum(decay))
                state += k * (tl.sum(strength) * (tl.sum(v, 0) - tl.sum(state * k, 0)))[None, :]
                places = ((first + now - replays) * VALUE_HEADS + tl.program_id(1)) * VALUE + values
                tl.store(out + places, tl.sum(state * q, 0, keep_dims=True), (now >= replays) & (values < VALUE))
                time += 1
            if target > 0:
                tl.store(cells + target.to(tl.int64) * (VALUE_HEADS * KEY * VALUE), state, inside)


@triton.jit
def delta_convolve_kernel(
    mixed,
    tails,
    taps,
    plans,
    tiles,
    count,
    out,
    SIZES: tl.constexpr,
    STOPS: tl.constexpr,
    BLOCK: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
):
    """A tile's queries, its keys, or the values of one head, `ROWS` tokens at a time."""
    KEY: tl.constexpr = SIZES[2]
    VALUE: tl.constexpr = SIZES[3]
    part, head, lanes = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)[None, :]
    channels = tl.minimum(part, 2) * KEY + tl.maximum(part - 2, 0) * VALUE + lanes
    live = lanes < tl.where(part < 2, KEY, VALUE)
    for tile in range(tl.program_id(2), tl.load(count), tl.num_programs(2)):
        plan, begin, stop = _tile(plans, tiles + 3 * tile, STOPS)
        line, origin = _line(plan), tl.load(plan + 4).to(tl.int64)
        for time in range(begin, tl.minimum(begin + SIZE, stop), ROWS):
            times = time + tl.arange(0, ROWS)[:, None]
            if time < line[1] + SIZES[4] - 1:
                y = _convolved(mixed, tails, taps, line, times, head, channels, live, SIZES, True)
            else:
                y = _convolved(mixed, tails, taps, line, times, head, channels, live, SIZES, False)
            if part < 2:
                y = _unit(y) * tl.where(part == 0, KEY**-0.5, 1.0)
            places = ((origin + times) * SIZES[0] + head) * (2 * KEY + SIZES[1] * VALUE) + channels
            tl.store(out + places, y.to(out.dtype.element_ty), live & (times < stop))


@triton.jit
def delta_prepare_kernel(
    convolved,
    rates,
    tails,
    log_rates,
    rate_biases,
    plans,
    tiles,
    count,
    squares,
    totals,
    SIZES: tl.constexpr,
    STOPS: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    LEVELS: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """For a tile of 2 ** LEVELS tokens and each value head of a group: running decays in base 2, and two squares.

    The first turns errors into updates, and the second updates into results. The reference's `_tile` has both.
    """
    KEY: tl.constexpr = SIZES[2]
    SIZE: tl.constexpr = 1 << LEVELS
    VALUE_HEADS: tl.constexpr = SIZES[0] * SIZES[1]
    MIXED: tl.constexpr = 2 * KEY + SIZES[1] * SIZES[3]
    DTYPE: tl.constexpr = squares.dtype.element_ty
    head = tl.program_id(0)
    for tile in range(tl.program_id(1), tl.load(count), tl.num_programs(1)):
        plan, begin, stop = _tile(plans, tiles + 3 * tile, STOPS)
        rows, columns, keys = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :], tl.arange(0, BLOCK_KEY)[None, :]
        whole, times = _line(plan), begin + rows
        place, live = (tl.load(plan + 4) + begin).to(tl.int64) * SIZES[0] + head, times < stop
        pair = convolved + place * MIXED + (rows * (SIZES[0] * MIXED) + keys)
        q, k = tl.load(pair, live & (keys < KEY), 0.0), tl.load(pair + KEY, live & (keys < KEY), 0.0)
        scores = tl.where(rows >= columns, tl.dot(q, tl.trans(k), input_precision=PRECISION), 0.0).to(DTYPE)
        products = tl.where(rows > columns, -tl.dot(k, tl.trans(k), input_precision=PRECISION), 0.0).to(DTYPE)
        line, square = (whole[0], whole[1], stop, whole[3]), rows * (VALUE_HEADS * 2 * SIZE) + columns
        for member in range(SIZES[1]):
            own = place * SIZES[1] + member
            strength, decay = _strength_and_decay(
                rates, tails, log_rates, rate_biases, line, times, head, member, SIZES
            )
            strength, total = tl.sum(strength, 1), tl.sum(tl.cumsum(decay, 0), 1) * _LOG2_E
            tl.store(totals + own + rows * VALUE_HEADS, total[:, None], live)
            fading = tl.exp2(tl.minimum(total[:, None] - total[None, :], 0.0))
            tl.store(squares + own * (2 * SIZE) + SIZE + square, (scores * fading).to(DTYPE), live)
            negated = products * fading * strength[:, None]
            inverse = tl.where(rows == columns, 1.0, tl.where((rows ^ columns) == 1, negated, 0.0))
            narrow = negated.to(DTYPE)
            for level in range(1, LEVELS):
                blocks = inverse.to(DTYPE)
                corners = tl.dot(blocks, narrow, input_precision=PRECISION)
                corners = tl.where(((rows ^ columns) >> level) == 1, corners, 0.0)
                inverse = tl.dot(corners.to(DTYPE), blocks, inverse, input_precision=PRECISION)
            tl.store(squares + own * (2 * SIZE) + square, (inverse * strength[None, :]).to(DTYPE), live)


@triton.jit
def delta_scan_kernel(
    convolved,
    squares,
    totals,
    plans,
    count,
    matrices,
    out,
    SIZES: tl.constexpr,
    STOPS: tl.constexpr,
    BLOCK_KEY: tl.constexpr,
    BLOCK_VALUE: tl.constexpr,
    SIZE: tl.constexpr,
    STAGES: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """All is transposed, so that what depends on the state is always the left operand, and stays in registers."""
    VALUE_HEADS: tl.constexpr = SIZES[0] * SIZES[1]
    KEY: tl.constexpr = SIZES[2]
    VALUE: tl.constexpr = SIZES[3]
    MIXED: tl.constexpr = 2 * KEY + SIZES[1] * VALUE
    DTYPE: tl.constexpr = squares.dtype.element_ty
    for row in range(tl.program_id(2), tl.load(count), tl.num_programs(2)):
        head, plan = tl.program_id(1), plans + row * (_FIELDS + 2 * STOPS)
        source, replays, _, first = _line(plan)
        keys, tokens = tl.arange(0, BLOCK_KEY)[None, :], tl.arange(0, SIZE)
        values = tl.program_id(0) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE)[:, None]
        cells, inside = matrices + (head * KEY + keys) * VALUE + values, (keys < KEY) & (values < VALUE)
        origin, channels = tl.load(plan + 4).to(tl.int64), 2 * KEY + head % SIZES[1] * VALUE + tl.trans(values)
        state = tl.load(cells + source * (VALUE_HEADS * KEY * VALUE), inside & (source >= 0), 0.0)
        reached, column = 0, tokens[:, None]
        for index in range(STOPS):
            stop, target = tl.load(plan + _FIELDS + index), tl.load(plan + _FIELDS + STOPS + index)
            for time in tl.range(reached, stop, SIZE, num_stages=STAGES):
                own, live = (origin + time) * VALUE_HEADS + head, column < stop - time
                entries = convolved + ((origin + time) * SIZES[0] + head // SIZES[1]) * MIXED
                pair, square = column * (SIZES[0] * MIXED) + keys, column * (VALUE_HEADS * 2 * SIZE) + tokens[None, :]
                q = tl.load(entries + pair, live & (keys < KEY), 0.0)
                k = tl.load(entries + KEY + pair, live & (keys < KEY), 0.0)
                v = tl.load(entries + (column * (SIZES[0] * MIXED) + channels), live & tl.trans(values < VALUE), 0.0)
                to_updates = tl.trans(tl.load(squares + own * (2 * SIZE) + square, live, 0.0))
                to_results = tl.trans(tl.load(squares + own * (2 * SIZE) + SIZE + square, live, 0.0))
                total = tl.load(totals + own + tokens * VALUE_HEADS, tokens < stop - time, 0.0)[None, :]
                at_end = tl.load(totals + own + (tl.minimum(stop - time, SIZE) - 1) * VALUE_HEADS)
                left, narrow = tl.exp2(total), state.to(DTYPE)

                recalled = (-left * tl.dot(narrow, tl.trans(k), input_precision=PRECISION)).to(DTYPE)
                result = left * tl.dot(narrow, tl.trans(q), input_precision=PRECISION)
                # The values have a product of their own, which takes them straight from shared memory.
                updates = tl.dot(tl.trans(v), to_updates, input_precision=PRECISION)
                updates = tl.dot(recalled, to_updates, updates, input_precision=PRECISION)
                result = tl.dot(updates.to(DTYPE), to_results, result, input_precision=PRECISION)
                remaining = (updates * tl.exp2(at_end - total)).to(DTYPE)
                state = tl.dot(remaining, k, state * tl.exp2(at_end), input_precision=PRECISION)
                results = out + ((first + time - replays) * VALUE_HEADS + head) * VALUE
                wanted = ((tokens < stop - time) & (tokens >= replays - time))[None, :] & (values < VALUE)
                tl.store(results + (tokens[None, :] * (VALUE_HEADS * VALUE) + values), result, wanted)
            reached = stop
            if target > 0:
                tl.store(cells + target.to(tl.int64) * (VALUE_HEADS * KEY * VALUE), state, inside)


@triton.jit
def delta_tails_kernel(
    mixed,
    rates,
    plans,
    tails,
    out,
    SIZES: tl.constexpr,
    STOPS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK_STOPS: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
):
    """`Timeline.written`, for some channels of a row and a key head. It also zeroes the results of the padding."""
    MIXED: tl.constexpr = 2 * SIZES[2] + SIZES[1] * SIZES[3]
    VALUES: tl.constexpr = SIZES[1] * SIZES[3]
    WIDTH: tl.constexpr = _FIELDS + 2 * STOPS
    head, plan, rows = tl.program_id(1), plans + tl.program_id(2) * WIDTH, tl.num_programs(2)
    line, channels = _line(plan), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    within, stops = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK_STOPS)
    live, own = (within < SIZES[5]) & (channels < MIXED + 2 * SIZES[1]), channels < MIXED
    targets = tl.load(plan + _FIELDS + STOPS + stops, stops < STOPS, 0)
    ends = tl.load(plan + _FIELDS + stops, stops < STOPS, 0)
    # The tail that the row reads is the last to be written.
    turns = tl.where(targets > 0, 1 + stops + (targets != tl.load(plan)).to(tl.int32) * STOPS, 0)
    while tl.max(turns) > 0:
        now = turns == tl.max(turns)
        times, target = tl.sum(tl.where(now, ends, 0)) + within + 1 - SIZES[4], tl.sum(tl.where(now, targets, 0))
        entries = _inputs(mixed, tails, line, times, head, channels, live & own, SIZES, False, True)
        entries += _inputs(rates, tails, line, times, head, channels - MIXED, live & ~own, SIZES, True, True)
        tl.debug_barrier()
        places = ((target.to(tl.int64) * SIZES[5] + within) * SIZES[0] + head) * (MIXED + 2 * SIZES[1])
        tl.store(tails + places + channels, entries, live)
        turns = tl.where(now, 0, turns)
    _, replays, end, first = _line(plans + (rows - 1) * WIDTH)
    for token in range(first + end - replays + tl.program_id(2), TOKENS, rows):
        tl.store(out + (token * SIZES[0] + head) * VALUES + channels, 0.0, channels < VALUES)


def _cut_into_tiles(stops: Array, size: int, most: int) -> tuple[Array, Array]:
    """Each tile's row, its first time, and the stop that it may not pass; and how many there are."""
    begins = jnp.pad(stops[:, :-1], ((0, 0), (1, 0))).ravel()
    stretch, index = spread(counts := -(-(stops.ravel() - begins) // size), most)
    table = jnp.column_stack((stretch // stops.shape[1], begins[stretch] + index * size, stops.ravel()[stretch]))
    return table, counts.sum(keepdims=True)


def _only(plans: Array, chosen: Array) -> tuple[Array, Array]:
    """The chosen rows' plans, and how many they are. The rest are zeros, which ask for nothing."""
    row, index = spread(counts := chosen.astype(jnp.int32), len(plans))
    return jnp.where((index < counts[row])[:, None], plans[row], 0), counts.sum(keepdims=True)


def delta_net(
    mixed: Array,
    rates: Array,
    weights: DeltaWeights,
    matrices: Array,
    tails: Array,
    batch: StateBatch,
    *,
    step: dict[str, Any],
    tile: dict[str, Any],
) -> tuple[Array, Array, Array]:
    """In a step of no more tokens than a tile has, every row counts as short, so that decoding takes two launches.

    Even a program with nothing to do costs a microsecond, so those of a longer step take rows and tiles in turns.
    """
    (_, heads, group, key, value), size, power = matrices.shape, tile["tokens"], triton.next_power_of_2
    length, rows, ends = tails.shape[1], len(batch.counts), batch.replays + batch.counts
    drafts, (stops, targets) = length - weights.history, batch.in_order()
    short = size if len(mixed) <= size else 1 + drafts
    firsts, origins = (jnp.cumsum(counts) - counts for counts in (batch.counts, ends))
    schedule = jnp.column_stack((stops, targets)) * (batch.counts > 0)[:, None]
    plans = jnp.column_stack((batch.sources, batch.replays, ends, firsts, origins, schedule))
    sizes: dict[str, Any] = {"SIZES": (heads, group, key, value, weights.history + 1, length), "STOPS": stops.shape[1]}
    run: Any = functools.partial(launch.launch, **sizes)
    block_key, long = max(power(key), 16), batch.counts > short

    def by_state(settings: dict[str, Any], at_once: int) -> dict[str, Any]:
        columns = max(min(settings["block_value"], power(value)), 16)
        grid = (triton.cdiv(value, columns), heads * group, min(rows, at_once))
        return {"BLOCK_KEY": block_key, "BLOCK_VALUE": columns, "warps": settings["warps"], "grid": grid}

    stepped = _only(plans, ~long & (batch.counts > 0)) if len(mixed) > short else (plans, batch.counts)
    matrices, out = run(
        delta_step_kernel,
        (mixed, rates, tails, *weights, *stepped),
        updated=(matrices,),
        outputs=(jax.ShapeDtypeStruct((len(mixed), heads, group, value), mixed.dtype),),
        TURNS=len(mixed) > short,
        **by_state(step, _STEPPED_AT_ONCE if len(mixed) > short else rows),
    )
    if len(mixed) > short:
        tokens, precision = len(mixed) + rows * drafts, launch.precision_of(mixed)
        most = min(tokens // size + min(rows, len(mixed) // (short + 1)) * stops.shape[1], tokens)
        tiles, usual = _cut_into_tiles(stops * long[:, None], size, most), len(mixed) // size + _SCANNED_AT_ONCE
        # What is prepared is near 1, so it needs bfloat16's range less than float16's three more bits.
        narrow = jnp.float16 if mixed.dtype.itemsize == 2 else mixed.dtype
        [convolved] = run(
            delta_convolve_kernel,
            (mixed, tails, weights.taps, plans, *tiles),
            outputs=(jax.ShapeDtypeStruct((tokens, *mixed.shape[1:]), narrow),),
            grid=(2 + group, heads, usual),
            warps=tile["convolve_warps"],
            BLOCK=power(max(key, value)),
            SIZE=size,
            ROWS=tile["convolve_rows"],
        )
        prepared = run(
            delta_prepare_kernel,
            (convolved, rates, tails, *weights[1:], plans, *tiles),
            outputs=(
                jax.ShapeDtypeStruct((tokens, heads, group, 2, size), narrow),
                jax.ShapeDtypeStruct((tokens, heads, group), jnp.float32),
            ),
            grid=(heads, usual),
            BLOCK_KEY=block_key,
            LEVELS=size.bit_length() - 1,
            PRECISION=precision,
        )
        own = {"SIZE": size, "STAGES": tile["stages"], "PRECISION": precision, **by_state(tile, _SCANNED_AT_ONCE)}
        matrices, out = run(
            delta_scan_kernel, (convolved, *prepared, *_only(plans, long)), updated=(matrices, out), **own
        )
    entries = power(length)
    block = max(step["tail_values"] // entries, 32)
    own = {
        "TOKENS": len(mixed),
        "BLOCK_STOPS": power(stops.shape[1]),
        "BLOCK": block,
        "ROWS": entries,
        "grid": (triton.cdiv(tails.shape[3], block), heads, rows),
    }
    tails, out = run(delta_tails_kernel, (mixed, rates, plans), updated=(tails, out), **own)
    return out, matrices, tails

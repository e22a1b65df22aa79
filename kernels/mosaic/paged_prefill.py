"""Paged causal attention for long runs of queries, on TMA copies and the tensor cores.

TMA cannot start at any row or stop at a ragged end, so tiles are cut from the flat batch, whichever requests they hold.
A *segment* is one request's part of a tile. One block on each multiprocessor takes (tile, head) jobs in turn, attends
for the whole tile with each segment's keys, and keeps that segment's rows. Short rows would make many segments that
waste the tile, so the caller leaves them to the decode kernel.

Queries, keys and values all arrive through one ring, so the next job's copies run while this one ends.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float, Int

from jaxserve.kernels.mosaic import hopper
from jaxserve.kernels.mosaic.hopper import ROWS, iota, per_row, zero_rows
from jaxserve.kernels.paged import PagedBatch, spread

_TILE, _STAGES = 2 * ROWS, 6
"""A stage holds a tile of queries, or as many keys or values. It is filled by two copies."""


class _Segment(NamedTuple):
    first: Any
    last: Any
    """Its rows in the tile, the last one included."""
    position: Any
    """That the tile's row 0 would have in this request."""
    table_row: Any

    @property
    def keys(self) -> Array:
        return self.position + self.last + 1

    @property
    def blocks(self) -> Array:
        return jax.lax.div(self.keys + _TILE - 1, _TILE)


def declines(architecture: str, q: Array, pool: Array, batch: PagedBatch, window: int | None) -> str | None:
    if window is not None or batch.last_visible is not None:
        return "it has only the plain causal mask"
    if len(q) % _TILE or pool.shape[1] % ROWS or q.shape[-1] not in (64, 128):
        return f"queries of {q.shape} over pages of {pool.shape[1]} are not whole tiles"
    return hopper.declines(architecture, pool.dtype)


def _plan(batch: PagedBatch, chosen: Array, tiles: int) -> tuple[Int[Array, "segments 4"], Int[Array, " tiles+1"]]:
    """The segments in the batch's order, and where each tile's begin."""
    ends = jnp.cumsum(batch.counts)
    starts = ends - batch.counts
    spans = jnp.where(chosen & (batch.counts > 0), (ends - 1) // _TILE - starts // _TILE + 1, 0)
    row, index = spread(spans, tiles + len(spans))
    tile = jnp.where(index < spans[row], starts[row] // _TILE + index, tiles)
    first, end = starts[row] - tile * _TILE, ends[row] - tile * _TILE
    segments = _Segment(
        jnp.maximum(first, 0), jnp.minimum(end, _TILE) - 1, batch.lengths[row] - end, batch.table_rows[row]
    )
    return jnp.stack(segments, 1), jnp.sum(tile < jnp.arange(tiles + 1)[:, None], axis=1, dtype=jnp.int32)


def paged_prefill(
    q: Float[Array, "tokens kv_heads group dim"],
    pool: Float[Array, "pages page_size kv_heads 2 dim"],
    batch: PagedBatch,
    chosen: Bool[Array, " rows"],
    *,
    scale: float,
    sinks: Float[Array, "kv_heads group"] | None = None,
    tile: Mapping[str, int],
) -> Float[Array, "tokens kv_heads group dim"]:
    """`jaxserve.kernels.attention.causal.paged_attention` for the `chosen` rows. All other tokens give zeros."""
    tokens, kv_heads, group, dim = q.shape
    heads, page_size = kv_heads * group, pool.shape[1]
    jobs = tokens // _TILE * heads
    programs = min(tile["programs"], jobs)

    def body(operands: Any, out: Any, *scratch: Any) -> None:
        q, pool, table, segments, edges, *log2_sinks = operands
        ring, staging, filled, drained = scratch
        program = jax.lax.axis_index("program")

        def each_job(run: Any) -> Array:
            """`run(tile, head, step)` returns the count of stages used so far."""

            def one(index: Array, step: Array) -> Array:
                job = jobs - 1 - program - index * programs  # A request's last tiles have the most keys.
                return run(jax.lax.div(job, heads), jax.lax.rem(job, heads), step)

            return jax.lax.fori_loop(0, jax.lax.div(jobs - program + programs - 1, programs), one, jnp.int32(0))

        def each_segment(number: Array, run: Any, step: Array) -> Array:
            def one(index: Array, step: Array) -> Array:
                segment = _Segment(*(segments[index, column] for column in range(4)))
                run(segment, step)
                return step + 1 + 2 * segment.blocks

            return jax.lax.fori_loop(edges[number], edges[number + 1], one, step)

        def send(step: Array, sources: list[Any]) -> None:
            stage = jax.lax.rem(step, _STAGES)
            pl.when(step >= _STAGES)(lambda: plgpu.barrier_wait(drained.at[stage]))
            for half, source in enumerate(sources):
                plgpu.copy_gmem_to_smem(source, ring.at[stage, pl.ds(half * ROWS, ROWS)], filled.at[stage])

        def copy_job(number: Array, head: Array, step: Array) -> Array:
            def copy_segment(segment: _Segment, step: Array) -> None:
                send(step, [q.at[pl.ds(number * _TILE + half * ROWS, ROWS), head] for half in range(2)])

                @pl.loop(0, segment.blocks)
                def _(block: Array) -> None:
                    # Past the end there is no page, so the last keys come again.
                    runs = [
                        jnp.minimum(2 * block + half, jax.lax.div(segment.keys - 1, ROWS)) * ROWS for half in range(2)
                    ]
                    pages = [table[segment.table_row, jax.lax.div(key, page_size)] for key in runs]
                    places = [
                        (page, pl.ds(jax.lax.rem(key, page_size), ROWS)) for page, key in zip(pages, runs, strict=True)
                    ]
                    for part in range(2):
                        send(
                            step + 1 + 2 * block + part, [pool.at[*at, jax.lax.div(head, group), part] for at in places]
                        )

            return each_segment(number, copy_segment, step)

        def receive(step: Array) -> Array:
            plgpu.barrier_wait(filled.at[stage := jax.lax.rem(step, _STAGES)])
            return stage

        def attend(half: Array, head: Array, segment: _Segment, step: Array) -> None:
            stage = receive(step)
            queries = plgpu.load(ring.at[stage, pl.ds(half * ROWS, ROWS)], layout=plgpu.Layout.WGMMA)
            plgpu.commit_smem()  # The loads come before the next copy into this stage.
            plgpu.barrier_arrive(drained.at[stage])

            def one_block(block: Array, state: tuple[Array, ...], masked: bool) -> tuple[Array, ...]:
                top, total, acc = state
                keys = receive(step + 1 + 2 * block)
                scores = hopper.scores(queries, ring.at[keys])
                plgpu.barrier_arrive(drained.at[keys])
                if masked:
                    last = iota((ROWS, _TILE), 0) + (segment.position + half * ROWS - block * _TILE)
                    scores = jnp.where(iota((ROWS, _TILE), 1) <= last, scores, -jnp.inf)
                gain = scale * math.log2(math.e)
                new_top = jnp.maximum(top, scores.max(1) * gain)
                weights, decay = jnp.exp2(scores * gain - per_row(new_top, _TILE)), jnp.exp2(top - new_top)
                narrow, total, acc = (
                    weights.astype(ring.dtype),
                    total * decay + weights.sum(1),
                    acc * per_row(decay, dim),
                )
                values = receive(step + 2 + 2 * block)
                for part in range(2 * masked):
                    left = segment.keys - block * _TILE - part * ROWS
                    pl.when(left < ROWS)(functools.partial(zero_rows, ring.at[values, pl.ds(part * ROWS, ROWS)], left))
                acc = hopper.add_product(acc, narrow, ring.at[values])
                plgpu.barrier_arrive(drained.at[values])
                return new_top, total, acc

            whole = jax.lax.div(segment.position + segment.first + 1, _TILE)
            state = jax.lax.fori_loop(0, whole, functools.partial(one_block, masked=False), hopper.empty_softmax(dim))
            top, total, acc = jax.lax.fori_loop(whole, segment.blocks, functools.partial(one_block, masked=True), state)
            if log2_sinks:
                total += jnp.exp2(log2_sinks[0][head] - top)
            rows = iota((ROWS, dim), 0) + half * ROWS
            result = (acc * per_row(1 / total, dim)).astype(out.dtype)
            own = staging.at[half]
            own[...] = jnp.where((rows >= segment.first) & (rows <= segment.last), result, own[...])

        def multiply(half: Array) -> None:
            def job(number: Array, head: Array, step: Array) -> Array:
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                staging.at[half][...] = plgpu.layout_cast(jnp.zeros((ROWS, dim), out.dtype), plgpu.Layout.WGMMA)
                step = each_segment(number, functools.partial(attend, half, head), step)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(staging.at[half], out.at[pl.ds(number * _TILE + half * ROWS, ROWS), head])
                return step

            each_job(job)
            plgpu.wait_smem_to_gmem(0)

        hopper.specialize(multiply, lambda: hopper.drain(drained, each_job(copy_job), _STAGES))

    scratch = (
        hopper.shared((_STAGES, _TILE, dim), pool.dtype),
        hopper.shared((2, ROWS, dim), q.dtype),
        *(plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES) for _ in ("filled", "drained")),
    )
    run = hopper.kernel(body, jax.ShapeDtypeStruct((tokens, heads, dim), q.dtype), scratch, {"program": programs})
    operands = (q.reshape(tokens, heads, dim), pool, batch.page_table, *_plan(batch, chosen, tokens // _TILE))
    log2_sinks = () if sinks is None else (sinks.ravel().astype(jnp.float32) * math.log2(math.e),)
    return run((*operands, *log2_sinks)).reshape(q.shape)

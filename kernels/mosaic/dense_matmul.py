"""A dense product of more rows than stream, with an MLP's activation if it has one. See `jaxserve.kernels.matmul`.

A job is 128 rows against two panels of weights: a gate's and its values', or two neighbours. The panels' width is
chosen so that the jobs fill the GPU evenly. Above 128 rows a team of two blocks takes each pair of panels, which one
copy brings to both. Rows past the end are read as zeros, and are not stored. Every sum takes its inputs in order.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxserve.kernels.experts import Gate
from jaxserve.kernels.mosaic import hopper
from jaxserve.kernels.mosaic.hopper import ROWS
from jaxserve.kernels.mosaic.ring import TILE_ROWS, Ring, product

_PANELS, _DEPTH, _BAND, _RING_BYTES = (128, 112, 96, 64, 48, 32), 64, 4, 192 * 1024
_ROW_COST = 1.4
"""Bringing a row into a stage takes so many times as long as multiplying by it."""


class _Plan(NamedTuple):
    blocks: int
    """In a team."""
    teams: int
    panel: int
    columns: int
    jobs: int
    cost: float
    busy: float
    """The part of the time in which the tensor cores have useful work."""


def _plan(rows: int, weight: Array, programs: int) -> _Plan | None:
    outputs, blocks = math.prod(weight.shape[:-1]), min(pl.cdiv(rows, TILE_ROWS), 2)

    def with_panel(panel: int) -> _Plan:
        jobs = pl.cdiv(rows, blocks * TILE_ROWS) * (columns := outputs // (2 * panel))
        turns = pl.cdiv(jobs, programs // blocks)
        cost = turns * max(2 * panel, _ROW_COST * (TILE_ROWS + 2 * panel / blocks))
        busy = jobs * blocks / (turns * programs) * min(panel / 96, 1)
        return _Plan(blocks, pl.cdiv(jobs, turns), panel, columns, jobs, cost, busy)

    plans = (with_panel(panel) for panel in _PANELS if outputs % (2 * panel) == 0)
    return min(plans, key=lambda plan: plan.cost, default=None)


def declines(architecture: str, x: Array, weight: Array, tile: Mapping[str, Any]) -> str | None:
    """A tile's `busy` is the least part of the GPU that must have a job."""
    if len(x) % 8 or x.shape[1] % _DEPTH:
        return f"it takes rows in eights, of a multiple of {_DEPTH} inputs, not {len(x)} of {x.shape[1]}"
    if (plan := _plan(len(x), weight, tile["programs"])) is None or plan.busy < tile.get("busy", 0):
        return f"no panels share a width of {weight.shape[-2]} evenly among {tile['programs']} multiprocessors"
    return hopper.declines(architecture, x.dtype)


def dense(
    x: Float[Array, "rows inputs"],
    weight: Float[Array, "*halves width inputs"],
    *,
    gate: Gate | None,
    tile: Mapping[str, Any],
) -> Float[Array, "rows width"]:
    """`weight` is a matrix, or with a `gate` two."""
    (*_, n, k), plan = weight.shape, _plan(len(x), weight, tile["programs"])
    assert plan is not None
    (blocks, teams, panel, columns, jobs, *_), steps = plan, k // _DEPTH
    stages, width = _RING_BYTES // (2 * _DEPTH * (TILE_ROWS + 2 * panel)), panel if gate else 2 * panel

    def body(x: Any, weight: Any, out: Any, ring: Ring, staging: Any) -> None:
        team, block = map(jax.lax.axis_index, ("team", "block"))
        turns = jax.lax.div(jobs - team + teams - 1, teams)

        def stage_of(turn: Array, step: Array | int) -> Array:
            return jax.lax.rem(turn * steps + step, stages)

        def job(turn: Array) -> tuple[Array, Array]:
            """Its first row and output. Jobs go down a band of rows before they go across, so both stay in L2."""
            number = team + turn * teams
            first, place = jax.lax.div(number, _BAND * columns) * _BAND, jax.lax.rem(number, _BAND * columns)
            height = jnp.minimum(jobs // columns - first, _BAND)
            return ((first + jax.lax.rem(place, height)) * blocks + block) * TILE_ROWS, jax.lax.div(
                place, height
            ) * width

        def copy() -> None:
            @pl.loop(0, turns)
            def _(turn: Array) -> None:
                top, left = job(turn)

                @pl.loop(0, steps)
                def _(step: Array) -> None:
                    stage, inputs = stage_of(turn, step), pl.ds(step * _DEPTH, _DEPTH)
                    pl.when(turn * steps + step >= stages)(lambda: plgpu.barrier_wait(ring.drained.at[stage]))
                    arrived, sharers = ring.filled.at[stage], "block" if blocks > 1 else None
                    for half in range(2):
                        own = weight.at[pl.ds(left + half * (n if gate else panel), panel), inputs]
                        place = stage, pl.ds(half * panel, panel)
                        plgpu.copy_gmem_to_smem(own, ring.b.at[place], arrived, collective_axes=sharers)
                    plgpu.copy_gmem_to_smem(x.at[pl.ds(top, TILE_ROWS), inputs], ring.a.at[stage], arrived)

            hopper.drain(ring.drained, turns * steps, stages)

        def multiply(half: Array) -> None:
            @pl.loop(0, turns)
            def _(turn: Array) -> None:
                halves = product(ring, pl.ds(half * ROWS, ROWS), steps, lambda step: stage_of(turn, step))
                top, left = job(turn)
                for index, y in enumerate([gate(halves[0], halves[1], hopper.sigmoid)] if gate else halves):
                    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                    staging.at[half][...] = y.astype(out.dtype)
                    plgpu.commit_smem()
                    place = pl.ds(top + half * ROWS, ROWS), pl.ds(left + index * panel, panel)
                    plgpu.copy_smem_to_gmem(staging.at[half], out.at[place])

            plgpu.wait_smem_to_gmem(0)

        hopper.specialize(multiply, copy)

    if blocks > 1:  # A stage is free once both blocks are done with it.
        drained: Any = plgpu.ClusterBarrier(collective_axes=("block",), num_arrivals=2, num_barriers=stages)
        grid, cluster = {"team": teams}, {"block": blocks}
    else:
        drained, grid, cluster = plgpu.Barrier(num_arrivals=2, num_barriers=stages), {"team": teams, "block": 1}, {}
    held = (hopper.shared((stages, size, _DEPTH), x.dtype) for size in (TILE_ROWS, 2 * panel))
    ring = Ring(plgpu.Barrier(num_arrivals=3, num_barriers=stages), drained, *held)
    scratch = (ring, hopper.shared((2, ROWS, panel), x.dtype, swizzle=math.gcd(2 * panel, 128)))
    run = hopper.kernel(body, jax.ShapeDtypeStruct((len(x), n), x.dtype), scratch, grid, cluster)
    return run(x, weight.reshape(-1, k))

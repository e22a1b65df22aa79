"""A dense MLP's first product with its activation, for the rows of a decode step. See `jaxserve.kernels.matmul`.

A job is 128 rows against a panel of the gate's weights and the same panel of the values'. The panels' width is chosen
so that the jobs fill the GPU evenly. Above 128 rows a team of two blocks takes each pair of panels, which one copy
brings to both. Rows past the end are read as zeros, and are not stored.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxserve.kernels.experts import Gate
from jaxserve.kernels.mosaic import hopper
from jaxserve.kernels.mosaic.grouped_matmul import STAGES, TILE_ROWS, Ring, product
from jaxserve.kernels.mosaic.hopper import ROWS

_PANELS, _DEPTH, _LEAST_BUSY = (128, 112, 96), 64, 0.9


class _Plan(NamedTuple):
    blocks: int
    """In a team."""
    teams: int
    panel: int
    busy: float
    """The part of the GPU's time that has a job."""


def _plan(rows: int, width: int, programs: int) -> _Plan | None:
    def with_panel(panel: int) -> _Plan:
        blocks, jobs = pl.cdiv(rows, TILE_ROWS), width // panel
        turns = pl.cdiv(jobs, programs // blocks)
        return _Plan(blocks, pl.cdiv(jobs, turns), panel, jobs * blocks / (turns * programs))

    return max((with_panel(panel) for panel in _PANELS if width % panel == 0), key=lambda plan: plan.busy, default=None)


def declines(architecture: str, x: Array, weight: Array, tile: Mapping[str, Any]) -> str | None:
    _, n, k = weight.shape
    if len(x) % 8 or len(x) > 2 * TILE_ROWS or k % _DEPTH:
        return f"it takes up to {2 * TILE_ROWS} rows in eights, of a multiple of {_DEPTH} inputs, not {len(x)} of {k}"
    if (plan := _plan(len(x), n, tile["programs"])) is None or plan.busy < _LEAST_BUSY:
        return f"no panels share a width of {n} evenly among {tile['programs']} multiprocessors"
    return hopper.declines(architecture, x.dtype)


def gated_dense(
    x: Float[Array, "rows inputs"], weight: Float[Array, "2 width inputs"], *, gate: Gate, tile: Mapping[str, Any]
) -> Float[Array, "rows width"]:
    _, n, k = weight.shape
    plan = _plan(len(x), n, tile["programs"])
    assert plan is not None
    (blocks, teams, panel, _), steps = plan, k // _DEPTH

    def body(x: Any, weight: Any, out: Any, ring: Ring, staging: Any) -> None:
        team, top = jax.lax.axis_index("team"), jax.lax.axis_index("block") * TILE_ROWS
        turns = jax.lax.div(n // panel - team + teams - 1, teams)

        def stage_of(turn: Array, step: Array | int) -> Array:
            return jax.lax.rem(turn * steps + step, STAGES)

        def columns(turn: Array, offset: int = 0) -> Any:
            return pl.ds(offset + (team + turn * teams) * panel, panel)

        def copy() -> None:
            @pl.loop(0, turns)
            def _(turn: Array) -> None:
                @pl.loop(0, steps)
                def _(step: Array) -> None:
                    stage, inputs = stage_of(turn, step), pl.ds(step * _DEPTH, _DEPTH)
                    pl.when(turn * steps + step >= STAGES)(lambda: plgpu.barrier_wait(ring.drained.at[stage]))
                    arrived, sharers = ring.filled.at[stage], "block" if blocks > 1 else None
                    for half in range(2):
                        own, place = weight.at[columns(turn, half * n), inputs], (stage, pl.ds(half * panel, panel))
                        plgpu.copy_gmem_to_smem(own, ring.b.at[place], arrived, collective_axes=sharers)
                    plgpu.copy_gmem_to_smem(x.at[pl.ds(top, TILE_ROWS), inputs], ring.a.at[stage], arrived)

            hopper.drain(ring.drained, turns * steps, STAGES)

        def multiply(half: Array) -> None:
            @pl.loop(0, turns)
            def _(turn: Array) -> None:
                halves = product(ring, pl.ds(half * ROWS, ROWS), steps, lambda step: stage_of(turn, step))
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                staging.at[half][...] = gate(halves[0], halves[1], hopper.sigmoid).astype(out.dtype)
                plgpu.commit_smem()
                plgpu.copy_smem_to_gmem(staging.at[half], out.at[pl.ds(top + half * ROWS, ROWS), columns(turn)])

            plgpu.wait_smem_to_gmem(0)

        hopper.specialize(multiply, copy)

    if blocks > 1:  # A stage is free once both blocks are done with it.
        drained: Any = plgpu.ClusterBarrier(collective_axes=("block",), num_arrivals=2, num_barriers=STAGES)
        grid, cluster = {"team": teams}, {"block": blocks}
    else:
        drained, grid, cluster = plgpu.Barrier(num_arrivals=2, num_barriers=STAGES), {"team": teams, "block": 1}, {}
    stages = (hopper.shared((STAGES, size, _DEPTH), x.dtype) for size in (TILE_ROWS, 2 * panel))
    ring = Ring(plgpu.Barrier(num_arrivals=3, num_barriers=STAGES), drained, *stages)
    scratch = (ring, hopper.shared((2, ROWS, panel), x.dtype, swizzle=32))
    run = hopper.kernel(body, jax.ShapeDtypeStruct((len(x), n), x.dtype), scratch, grid, cluster)
    return run(x, weight.reshape(-1, k))

"""The grouped matmul for tall tiles. See `jaxserve.kernels.experts`.

One block on each multiprocessor takes (tile, columns) jobs in turn. A job is 128 rows against two panels of 128 weight
rows: a gate's and its values', or two neighbours. The copies of the next job run while this one's result is stored.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxserve.kernels.experts import Groups
from jaxserve.kernels.mosaic import hopper
from jaxserve.kernels.mosaic.hopper import ROWS

TILE_ROWS, _PANEL, _DEPTH, _STAGES = 2 * ROWS, 128, 64, 4


def declines(architecture: str, weights: Array) -> str | None:
    *_, n, k = weights.shape
    if n % (_PANEL if weights.ndim == 4 else 2 * _PANEL) or k % _DEPTH:
        return f"weights of {n} x {k} are not whole panels"
    return hopper.declines(architecture, weights.dtype)


def grouped_matmul(x: Array, weights: Array, groups: Groups, *, gather: bool, tile: Mapping[str, int]) -> Array:
    *_, n, k = weights.shape
    gated, programs = weights.ndim == 4, tile["programs"]
    width = _PANEL if gated else 2 * _PANEL
    columns, depth_steps = n // width, k // _DEPTH

    def body(
        x: Any, weights: Any, experts: Any, used: Any, out: Any, a: Any, b: Any, staging: Any, filled: Any, drained: Any
    ) -> None:
        program = jax.lax.axis_index("program")
        turns = jax.lax.div(used[0] * columns - program + programs - 1, programs)

        def job(turn: Array) -> tuple[Array, Array]:
            return jax.lax.div(program + turn * programs, columns), jax.lax.rem(program + turn * programs, columns)

        def stage_of(turn: Array, step: Array | int) -> Array:
            return jax.lax.rem(turn * depth_steps + step, _STAGES)

        def copy() -> None:
            @pl.loop(0, turns)
            def _(turn: Array) -> None:
                row_tile, column = job(turn)
                first = experts[row_tile] * (2 * n if gated else n) + column * width

                @pl.loop(0, depth_steps)
                def _(step: Array) -> None:
                    stage, depth = stage_of(turn, step), pl.ds(step * _DEPTH, _DEPTH)
                    pl.when(turn * depth_steps + step >= _STAGES)(lambda: plgpu.barrier_wait(drained.at[stage]))
                    plgpu.copy_gmem_to_smem(
                        x.at[pl.ds(row_tile * TILE_ROWS, TILE_ROWS), depth], a.at[stage], filled.at[stage]
                    )
                    for panel in range(2):
                        source = weights.at[pl.ds(first + panel * (n if gated else _PANEL), _PANEL), depth]
                        plgpu.copy_gmem_to_smem(source, b.at[stage, pl.ds(panel * _PANEL, _PANEL)], filled.at[stage])

            hopper.drain(drained, turns * depth_steps, _STAGES)

        def multiply(half: Array) -> None:
            @pl.loop(0, turns)
            def _(turn: Array) -> None:
                def product(acc: Any) -> Array:
                    @pl.loop(0, depth_steps)
                    def _(step: Array) -> None:
                        stage = stage_of(turn, step)
                        plgpu.barrier_wait(filled.at[stage])
                        plgpu.wgmma(acc, a.at[stage, pl.ds(half * ROWS, ROWS)], b.at[stage].transpose((1, 0)))
                        plgpu.wgmma_wait(1)  # This step stays in flight; the one before is done with its stage.
                        pl.when(step > 0)(lambda: plgpu.barrier_arrive(drained.at[stage_of(turn, step - 1)]))

                    return acc[...]

                y = pl.run_scoped(product, plgpu.ACC((ROWS, 2 * _PANEL), jnp.float32))
                plgpu.barrier_arrive(drained.at[stage_of(turn, depth_steps - 1)])
                left, right = y[:, :_PANEL], y[:, _PANEL:]
                row_tile, column = job(turn)
                for index, panel in enumerate([left * right / (1 + jnp.exp(-left))] if gated else [left, right]):
                    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                    staging.at[half][...] = panel.astype(out.dtype)
                    plgpu.commit_smem()
                    place = (
                        pl.ds(row_tile * TILE_ROWS + half * ROWS, ROWS),
                        pl.ds(column * width + index * _PANEL, _PANEL),
                    )
                    plgpu.copy_smem_to_gmem(staging.at[half], out.at[place])

            plgpu.wait_smem_to_gmem(0)

        hopper.specialize(multiply, copy)

    scratch = (
        hopper.shared((_STAGES, TILE_ROWS, _DEPTH), x.dtype),
        hopper.shared((_STAGES, 2 * _PANEL, _DEPTH), x.dtype),
        hopper.shared((2, ROWS, _PANEL), x.dtype),
        plgpu.Barrier(num_arrivals=3, num_barriers=_STAGES),
        plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
    )
    run = hopper.kernel(body, jax.ShapeDtypeStruct((len(groups.rows), n), x.dtype), scratch, {"program": programs})
    used = jnp.sum(groups.tile_experts >= 0, dtype=jnp.int32)[None]
    # TMA copies whole boxes, so the rows are gathered first.
    return run(x.at[groups.rows].get(mode="clip") if gather else x, weights.reshape(-1, k), groups.tile_experts, used)

"""The sums of a tall product, from a ring of stages that another warpgroup fills.

FP8 weights meet activations in FP8. If a weight's row has one scale, so has each token, and the sums are scaled once.
Otherwise a token has one for each 128 inputs. Each such step's product is then scaled and added by one warpgroup while
the other has the tensor cores. In most checkpoints a panel's outputs share their scale, which halves that work.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxserve.kernels.mosaic import hopper
from jaxserve.kernels.mosaic.hopper import ROWS

TILE_ROWS, PANEL = 2 * ROWS, 128


class Ring(NamedTuple):
    """The stages in shared memory. The scales are there only for FP8."""

    filled: Any
    drained: Any
    a: Any
    b: Any
    a_scales: Any = None
    b_scales: Any = None


def place_of(stage: Array, panel: int) -> tuple[Any, ...]:
    return stage, pl.ds(panel * PANEL, PANEL)


def by_output(numbers: Any) -> Array:
    """One for each of a panel's outputs, in the shape of its sums."""
    values = plgpu.load(numbers, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
    return jax.lax.broadcast_in_dim(values.astype(jnp.float32), (ROWS, PANEL), (1,))


def product(ring: Ring, tokens: Any, steps: int, stage_of: Callable[[Any], Array]) -> tuple[Array, ...]:
    """One job's sums for a warpgroup's rows, panel by panel."""
    panel = ring.b.shape[1] // 2

    def accumulate(acc: Any) -> Array:
        @pl.loop(0, steps)
        def _(step: Array) -> None:
            stage = stage_of(step)
            plgpu.barrier_wait(ring.filled.at[stage])
            plgpu.wgmma(acc, ring.a.at[stage, tokens], ring.b.at[stage].transpose((1, 0)))
            plgpu.wgmma_wait(1)  # This step stays in flight; the one before is done with its stage.
            pl.when(step > 0)(lambda: plgpu.barrier_arrive(ring.drained.at[stage_of(step - 1)]))

        return acc[...]

    y = pl.run_scoped(accumulate, plgpu.ACC((ROWS, 2 * panel), jnp.float32))
    plgpu.barrier_arrive(ring.drained.at[stage_of(steps - 1)])
    return y[:, :panel], y[:, panel:]


def product_by_row(ring: Ring, tokens: Any, steps: int, stage_of: Callable[[Any], Array]) -> tuple[Array, ...]:
    """The scales come last, in a stage of their own."""
    sums, stage = product(ring, tokens, steps, stage_of), stage_of(steps)
    plgpu.barrier_wait(ring.filled.at[stage])
    rows = hopper.per_row(hopper.load_by_row(ring.a_scales.at[stage, tokens]), PANEL)
    sums = tuple(y * rows * by_output(ring.b_scales.at[place_of(stage, panel)]) for panel, y in enumerate(sums))
    plgpu.barrier_arrive(ring.drained.at[stage])
    return sums


def product_by_block(
    ring: Ring, tokens: Any, steps: int, stage_of: Callable[[Any], Array], *, shared: bool = False
) -> tuple[Array, ...]:
    """Between two products a warpgroup has time only to add. So it waits for the next stage, and reads its scales,
    while the second one runs.
    """

    def factors_of(stage: Array) -> tuple[Array, ...]:
        rows = hopper.load_by_row(ring.a_scales.at[stage, tokens])
        return tuple(rows * ring.b_scales[stage, panel * PANEL] if shared else rows for panel in range(2))

    def one_step(step: Array, carried: Any) -> Any:
        (left, right), y, factors = carried
        stage, next_stage = stage_of(step), stage_of(jnp.minimum(step + 1, steps - 1))

        def start(panel: int, spent: Array) -> Array:
            return hopper.start_fp8_product(spent, ring.a.at[stage, tokens], ring.b.at[place_of(stage, panel)])

        def added(panel: int, total: Array, y: Array) -> Array:
            y = y * hopper.per_row(factors[panel], PANEL)
            return total + (y if shared else y * by_output(ring.b_scales.at[place_of(stage, panel)]))

        y = hopper.finish_product(start(0, y))
        left = hopper.here(added(0, left, y))
        y = start(1, y)
        pl.when(step + 1 < steps)(lambda: plgpu.barrier_wait(ring.filled.at[next_stage]))
        next_factors = factors_of(next_stage)
        y = hopper.finish_product(y)
        right = added(1, right, y)
        plgpu.barrier_arrive(ring.drained.at[stage])
        return (left, hopper.here(right)), y, next_factors

    zeros = plgpu.layout_cast(jnp.zeros((ROWS, PANEL), jnp.float32), plgpu.Layout.WGMMA)
    plgpu.barrier_wait(ring.filled.at[stage_of(0)])
    return jax.lax.fori_loop(0, steps, one_step, ((zeros, zeros), zeros, factors_of(stage_of(0))))[0]

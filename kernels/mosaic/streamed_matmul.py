"""Products of a few rows, whose time is that of reading the weights. See `jaxserve.kernels.matmul` and `experts`.

The weights are the tensor cores' left operand, in panels of 64 outputs, so the right one can be as narrow as the batch.
A block is one warpgroup. It streams one or two panels through a ring of stages, over all inputs or over a split of
them. Splits fill the GPU when the outputs are few, and leave *parts* for the reader to add up.

A block asks for its first weights while the kernel before it still runs, so they must not be that kernel's result. It
lets the next kernel start once its own last copy is under way, since before that they would only share the bandwidth.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from jaxserve.kernels.experts import SILU, Gate, Groups
from jaxserve.kernels.mosaic import hopper, unpack
from jaxserve.kernels.mosaic.hopper import ROWS
from jaxserve.kernels.quantized import Quantized, Weight

_MOST_SPLITS, _LEAST_STAGES, _MOST_BYTES = 8, 3, 200 * 1024


class _Plan(NamedTuple):
    panels: int
    depth: int
    """The inputs in a stage."""
    splits: int
    steps: int
    stages: int


class _Ring(NamedTuple):
    filled: Any
    weights: Any
    rows: Any


def declines(architecture: str, x: Array, weight: Weight) -> str | None:
    *_, n, k = weight.shape
    if n % ROWS or k % 64:
        return f"weights of {n} x {k} are not whole panels"
    return (isinstance(weight, Quantized) and unpack.declines(weight)) or hopper.declines(architecture, x.dtype)


def dense(
    x: Float[Array, "rows inputs"], weight: Weight, *, gate: Gate | None, in_parts: bool, tile: Mapping[str, int]
) -> Float[Array, "parts rows outputs"]:
    """`weight` is a matrix, or with a `gate` two. It takes up to 8 rows, or a multiple of 8.

    Unless `in_parts`, which a gate cannot be, there is one part.
    """
    return _multiply(x, weight, None, len(x), gate, tile if in_parts else {**tile, "blocks": 0}, routed_earlier=False)


def grouped_matmul(
    x: Array,
    weights: Weight,
    groups: Groups,
    *,
    gather: bool,
    gate: Gate = SILU,
    bias: None = None,
    tile: Mapping[str, int],
) -> Array:
    """A product that does not `gather` must follow one that does, which has then waited for the routing."""
    rows = x.at[groups.rows].get(mode="clip") if gather and len(x) > 1 else x
    height, own = len(groups.rows) // len(groups.tile_experts), gate if weights.ndim == 4 else None
    return _multiply(rows, weights, groups.tile_experts, height, own, tile, routed_earlier=not gather)[0]


def _plan(tiles: int, height: int, weight: Weight, gated: bool, tile: Mapping[str, int]) -> _Plan:
    """About `blocks` blocks, whose rings together take `ring_kb` of shared memory. The next kernel gets the rest."""
    *_, n, k = weight.shape
    panels = 2 if gated or (tile["panels"] > 1 and n % (2 * ROWS) == 0) else 1
    bits = weight.format.bits if isinstance(weight, Quantized) else 16
    depth = 8 * unpack.STAGE_BYTES // bits if bits < 16 else tile["depth"]
    blocks, total = tiles * n // (ROWS if gated else panels * ROWS), pl.cdiv(k, depth)
    steps = pl.cdiv(total, max(min(tile.get("blocks", 0) // blocks, _MOST_SPLITS), 1))
    parts, stage_bytes = pl.cdiv(total, steps), depth * (panels * ROWS * bits // 8 + 2 * height)
    wanted = max(1024 * tile["ring_kb"] // (blocks * parts * stage_bytes), _LEAST_STAGES)
    return _Plan(panels, depth, parts, steps, min(wanted, steps, (_MOST_BYTES - 4 * height * ROWS) // stage_bytes))


def _multiply(
    x: Array,
    weight: Weight,
    experts: Array | None,
    rows: int,
    gate: Gate | None,
    tile: Mapping[str, int],
    *,
    routed_earlier: bool,
) -> Array:
    """Each tile of `rows` takes its expert's weights. A lone row of `x` serves every tile."""
    n = weight.shape[-2]
    tiles, height, gated = 1 if experts is None else len(experts), max(rows, 8), gate is not None
    panels, depth, splits, steps, stages = _plan(tiles, height, weight, gated, tile)
    width, packed = ROWS if gated else panels * ROWS, isinstance(weight, Quantized)
    count, dtype, lone = len(weight), x.dtype, len(x) == 1

    def body(x: Any, matrix: Any, experts: Any, out: Any, ring: _Ring, staging: Any) -> None:
        part, row_tile, column = map(jax.lax.axis_index, ("part", "tile", "column"))
        if experts is not None and not routed_earlier:
            hopper.wait_for_earlier_kernels()
        expert = 0 if experts is None else experts[row_tile]
        first = expert * (n << gated) + column * width
        outputs = [pl.ds(first + panel * (n if gated else ROWS), ROWS) for panel in range(panels)]

        def copy_weights(step: Any, stage: Any) -> None:
            values, size = (matrix.values, unpack.STAGE_BYTES) if packed else (matrix, depth)
            for panel, own in enumerate(outputs):
                source = values.at[own, pl.ds((part * steps + step) * size, size)]
                plgpu.copy_gmem_to_smem(source, ring.weights.at[stage, panel], ring.filled.at[stage])

        def copy_rows(step: Any, stage: Any) -> None:
            own = pl.ds(row_tile * (0 if lone else height), height), pl.ds((part * steps + step) * depth, depth)
            plgpu.copy_gmem_to_smem(x.at[own], ring.rows.at[stage], ring.filled.at[stage])

        def factors_of(step: Any) -> Any:
            """Read a step ahead, since they come straight from global memory."""
            return [unpack.factors(matrix, own, (part * steps + step) * depth) if packed else () for own in outputs]

        def add_up(*sums: Any) -> list[Array]:
            def one_step(step: Array, factors: Any) -> Any:
                stage, following = jax.lax.rem(step, stages), factors_of(step + 1)
                pl.when(step == steps - stages)(hopper.start_next_kernel)
                plgpu.barrier_wait(ring.filled.at[stage])
                for panel, own in enumerate(sums):
                    held = ring.weights.at[stage, panel]
                    for inputs, left in unpack.runs(matrix, held, factors[panel], dtype) if packed else [(..., held)]:
                        plgpu.wgmma(own, left, ring.rows.at[stage, :, inputs].transpose((1, 0)))
                        plgpu.wgmma_wait(1)
                plgpu.wgmma_wait(0)

                @pl.when(step < steps - stages)
                def _() -> None:
                    plgpu.commit_smem()  # All four warps are then done with the stage.
                    copy_weights(step + stages, stage)
                    copy_rows(step + stages, stage)

                return following

            pl.loop(0, stages)(lambda step: copy_weights(step, step))
            factors = factors_of(0)
            hopper.wait_for_earlier_kernels()
            pl.loop(0, stages)(lambda step: copy_rows(step, step))
            jax.lax.fori_loop(0, steps, one_step, factors)
            return [own[...] for own in sums]

        def multiply() -> None:
            results = pl.run_scoped(add_up, *[plgpu.ACC((ROWS, height), jnp.float32)] * panels)
            for panel, result in enumerate(results if gate is None else [gate(results[0], results[1], hopper.sigmoid)]):
                turned = plgpu.layout_cast(result.astype(dtype), plgpu.Layout.WGMMA_TRANSPOSED)
                staging.at[panel].transpose((1, 0))[...] = turned
                plgpu.commit_smem()
                place = pl.ds(row_tile * height, height), pl.ds(column * width + panel * ROWS, ROWS)
                plgpu.copy_smem_to_gmem(staging.at[panel], out.at[part, *place])
            plgpu.wait_smem_to_gmem(0)

        if experts is None:
            multiply()
        else:
            jax.lax.cond((expert >= 0) & (expert < count), multiply, hopper.wait_for_earlier_kernels)

    held = unpack.stages((stages, panels)) if packed else hopper.shared((stages, panels, ROWS, depth), dtype)
    filled = plgpu.Barrier(num_arrivals=panels + 1, num_barriers=stages)
    ring = _Ring(filled, held, hopper.shared((stages, height, depth), dtype))
    scratch = ring, hopper.shared((width // ROWS, height, ROWS), dtype)
    grid = {"part": splits, "tile": tiles, "column": n // width}
    run = hopper.kernel(body, jax.ShapeDtypeStruct((splits, tiles * rows, n), dtype), scratch, grid, warpgroups=1)
    return run(x, jax.tree.map(lambda array: array.reshape(math.prod(array.shape[:-1]), -1), weight), experts)

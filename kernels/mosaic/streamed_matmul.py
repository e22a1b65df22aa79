"""Products of a few rows, whose time is that of reading the weights. See `jaxserve.kernels.matmul` and `experts`.

The weights are the tensor cores' left operand, in panels of 64 outputs, so the right one can be as narrow as the batch.
A block streams one or two panels through a ring of stages, over all inputs or over a split of them. Splits fill the GPU
when the outputs are few, and leave *parts* for the reader to add up.

A warpgroup takes about a microsecond to unpack a stage of quantized weights, most of it waiting. So a block may share
its inputs among several, each with a ring of its own, and the first adds up their sums.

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

_MOST_SPLITS, _MOST_WARPGROUPS, _MOST_BYTES = 8, 4, 200 * 1024
_SHARED_BYTES, _BYTES_PER_BLOCK = 228 * 1024, 2 * 1024
"""A multiprocessor's shared memory, and what a block takes of it for the driver, its barriers and their alignment."""


class _Plan(NamedTuple):
    panels: int
    depth: int
    """The inputs in a stage."""
    splits: int
    warpgroups: int
    steps: int
    stages: int
    """Both of one warpgroup."""


class _Ring(NamedTuple):
    filled: Any
    weights: Any
    rows: Any


class _Handover(NamedTuple):
    stored: Any
    sums: Any


def declines(architecture: str, x: Array, weight: Weight) -> str | None:
    *_, n, k = weight.shape
    if n % ROWS or k % 64:
        return f"weights of {n} x {k} are not whole panels"
    return (isinstance(weight, Quantized) and unpack.declines(weight)) or hopper.declines(architecture, x.dtype)


def dense(
    x: Float[Array, "rows inputs"],
    weight: Weight,
    *,
    gate: Gate | None,
    in_parts: bool,
    tile: Mapping[str, int],
    waits_first: bool = False,
) -> Float[Array, "parts rows outputs"]:
    """`weight` is a matrix, or with a `gate` two. It takes up to 8 rows, or a multiple of 8.

    Unless `in_parts`, which a gate cannot be, there is one part. `waits_first` is for a `weight` that an earlier kernel
    may have written.
    """
    tile = tile if in_parts else {**tile, "blocks": 0}
    return _multiply(x, weight, None, None, len(x), gate, tile, waits_first=waits_first)


def grouped_matmul(
    x: Array,
    weights: Weight,
    groups: Groups,
    *,
    gather: bool,
    gate: Gate = SILU,
    bias: Array | None = None,
    tile: Mapping[str, int],
) -> Array:
    """A product that does not `gather` must follow one that does, which has then waited for the routing."""
    rows = x.at[groups.rows].get(mode="clip") if gather and len(x) > 1 else x
    height, own = len(groups.rows) // len(groups.tile_experts), gate if weights.ndim == 4 else None
    return _multiply(rows, weights, bias, groups.tile_experts, height, own, tile, waits_first=gather)[0]


def _plan(tiles: int, height: int, weight: Weight, gated: bool, tile: Mapping[str, int]) -> _Plan:
    """About `blocks` blocks and up to `warpgroups` warpgroups, whose rings together take `ring_kb` of shared memory.

    The next kernel gets the rest of it.
    """
    *_, n, k = weight.shape
    panels = 2 if gated or (tile["panels"] > 1 and n % (2 * ROWS) == 0) else 1
    bits = weight.format.bits if isinstance(weight, Quantized) else 16
    depth = 8 * unpack.STAGE_BYTES // bits if bits < 16 else tile["depth"]
    blocks, total = tiles * n // (ROWS if gated else panels * ROWS), pl.cdiv(k, depth)
    span = pl.cdiv(total, max(min(tile.get("blocks", 0) // blocks, _MOST_SPLITS), 1))
    parts, stage_bytes = pl.cdiv(total, span), depth * (panels * ROWS * bits // 8 + 2 * height)
    sum_bytes = 4 * panels * ROWS * height
    fitting = _MOST_BYTES // pl.cdiv(blocks * parts, hopper.MULTIPROCESSORS) // (2 * stage_bytes + sum_bytes)
    most = min(tile.get("warpgroups", 0) // (blocks * parts), _MOST_WARPGROUPS, fitting)
    warpgroups = max((count for count in range(1, most + 1) if span % count == 0 or parts == 1), default=1)
    steps = pl.cdiv(span, warpgroups)
    wanted = max(1024 * tile["ring_kb"] // (blocks * parts * warpgroups * stage_bytes), tile.get("stages", 3))
    stages = min(wanted, steps, (_MOST_BYTES // warpgroups - sum_bytes) // stage_bytes)
    plan = _Plan(panels, depth, parts, min(warpgroups, pl.cdiv(span, steps)), steps, stages)
    if not tile.get("one_wave", False) or bits < 16 or warpgroups > 1:
        return plan
    return _in_one_wave(plan, blocks * parts, stage_bytes, sum_bytes // (4 if gated else 2) + _BYTES_PER_BLOCK)


def _in_one_wave(plan: _Plan, blocks: int, stage_bytes: int, other_bytes: int) -> _Plan:
    """With rings so small that all blocks run at once, if a few would otherwise be left to read by themselves."""
    at_once = hopper.MULTIPROCESSORS * (_SHARED_BYTES // (plan.stages * stage_bytes + other_bytes))
    room = _SHARED_BYTES // pl.cdiv(blocks, hopper.MULTIPROCESSORS) - other_bytes
    if blocks < at_once or not 0 < blocks % at_once < hopper.MULTIPROCESSORS // 2:
        return plan
    if room >= 3 * stage_bytes:
        return plan._replace(stages=room // stage_bytes)
    if room >= stage_bytes and plan.depth >= 128:
        return plan._replace(depth=plan.depth // 2, steps=2 * plan.steps, stages=2 * room // stage_bytes)
    return plan


def _multiply(
    x: Array,
    weight: Weight,
    bias: Array | None,
    experts: Array | None,
    rows: int,
    gate: Gate | None,
    tile: Mapping[str, int],
    *,
    waits_first: bool,
) -> Array:
    """Each tile of `rows` takes its expert's weights. A lone row of `x` serves every tile."""
    n = weight.shape[-2]
    tiles, height, gated = 1 if experts is None else len(experts), max(rows, 8), gate is not None
    panels, depth, splits, warpgroups, steps, stages = _plan(tiles, height, weight, gated, tile)
    width, packed = ROWS if gated else panels * ROWS, isinstance(weight, Quantized)
    count, dtype, lone = len(weight), x.dtype, len(x) == 1

    def body(x: Any, matrix: Any, bias: Any, experts: Any, out: Any, ring: _Ring, handover: Any, staging: Any) -> None:
        part, row_tile, column = map(jax.lax.axis_index, ("part", "tile", "column"))
        group = jax.lax.axis_index("warpgroup") if warpgroups > 1 else 0
        if waits_first:
            hopper.wait_for_earlier_kernels()
        expert = 0 if experts is None else experts[row_tile]
        first, done = expert * (n << gated) + column * width, (part * warpgroups + group) * steps
        outputs = [pl.ds(first + panel * (n if gated else ROWS), ROWS) for panel in range(panels)]

        def stage_of(step: Any) -> Any:
            return group * stages + jax.lax.rem(step, stages)

        def copy_weights(step: Any, stage: Any) -> None:
            values, size = (matrix.values, unpack.STAGE_BYTES) if packed else (matrix, depth)
            for panel, own in enumerate(outputs):
                source = values.at[own, pl.ds((done + step) * size, size)]
                plgpu.copy_gmem_to_smem(source, ring.weights.at[stage, panel], ring.filled.at[stage])

        def copy_rows(step: Any, stage: Any) -> None:
            own = pl.ds(row_tile * (0 if lone else height), height), pl.ds((done + step) * depth, depth)
            plgpu.copy_gmem_to_smem(x.at[own], ring.rows.at[stage], ring.filled.at[stage])

        def add_up(*sums: Any) -> list[Array]:
            pl.loop(0, stages)(lambda step: copy_weights(step, group * stages + step))
            hopper.wait_for_earlier_kernels()
            pl.loop(0, stages)(lambda step: copy_rows(step, group * stages + step))

            @pl.loop(0, steps)
            def _(step: Array) -> None:
                factors = [unpack.factors(matrix, own, (done + step) * depth) if packed else [] for own in outputs]
                pl.when(step == steps - stages)(hopper.start_next_kernel)
                plgpu.barrier_wait(ring.filled.at[stage := stage_of(step)])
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

            return [unpack.finished(matrix, own[...], dtype) if packed else own[...] for own in sums]

        def store(sums: list[Array]) -> None:
            if bias is not None:
                columns = (hopper.load_by_row(bias.at[own]).astype(jnp.float32) for own in outputs)
                sums = [own + hopper.per_row(column, height) for own, column in zip(sums, columns, strict=True)]
            for panel, result in enumerate(sums if gate is None else [gate(sums[0], sums[1], hopper.sigmoid)]):
                turned = plgpu.layout_cast(result.astype(dtype), plgpu.Layout.WGMMA_TRANSPOSED)
                staging.at[panel].transpose((1, 0))[...] = turned
                plgpu.commit_smem()
                place = pl.ds(row_tile * height, height), pl.ds(column * width + panel * ROWS, ROWS)
                plgpu.copy_smem_to_gmem(staging.at[panel], out.at[part, *place])
            plgpu.wait_smem_to_gmem(0)

        def multiply() -> None:
            sums = pl.run_scoped(add_up, *[plgpu.ACC((ROWS, height), jnp.float32)] * panels)
            if warpgroups == 1:
                store(sums)
            else:
                pl.when(group > 0)(lambda: _hand_over(handover, group - 1, sums))
                pl.when(group == 0)(lambda: store(_with_the_others(handover, sums)))

        if experts is None:
            multiply()
        else:
            jax.lax.cond((expert >= 0) & (expert < count), multiply, hopper.wait_for_earlier_kernels)

    slots = warpgroups * stages
    held = unpack.stages((slots, panels)) if packed else hopper.shared((slots, panels, ROWS, depth), dtype)
    filled = plgpu.Barrier(num_arrivals=panels + 1, num_barriers=slots)
    ring, handover = _Ring(filled, held, hopper.shared((slots, height, depth), dtype)), None
    if others := warpgroups - 1:
        handover = _Handover(
            plgpu.Barrier(num_arrivals=others), plgpu.SMEM((others, panels, ROWS, height), jnp.float32)
        )
    scratch = ring, handover, hopper.shared((width // ROWS, height, ROWS), dtype)
    grid, result = {"part": splits, "tile": tiles, "column": n // width}, (splits, tiles * rows, n)
    run = hopper.kernel(body, jax.ShapeDtypeStruct(result, dtype), scratch, grid, warpgroups=warpgroups)
    matrix = jax.tree.map(lambda array: array.reshape(math.prod(array.shape[:-1]), -1), weight)
    return run(x, matrix, None if bias is None else bias.ravel(), experts)


def _hand_over(handover: _Handover, index: Array | int, sums: list[Array]) -> None:
    for panel, own in enumerate(sums):
        plgpu.store(handover.sums.at[index, panel], own, optimized=False)
    plgpu.barrier_arrive(handover.stored)


def _with_the_others(handover: _Handover, sums: list[Array]) -> list[Array]:
    plgpu.barrier_wait(handover.stored)
    for index in range(handover.sums.shape[0]):
        theirs = (handover.sums.at[index, panel] for panel in range(len(sums)))
        sums = [
            own + plgpu.load(other, layout=plgpu.Layout.WGMMA, optimized=False)
            for own, other in zip(sums, theirs, strict=True)
        ]
    return sums

"""The grouped matmul for tall tiles. See `jaxserve.kernels.experts`.

One block on each multiprocessor takes (tile, columns) jobs in turn. A job is 128 rows against two panels of 128 weight
rows: a gate's and its values', or two neighbours. The copies of the next job run while this one's result is stored.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from jaxserve.kernels.experts import SILU, Gate
from jaxserve.kernels.mosaic import hopper
from jaxserve.kernels.mosaic.hopper import ROWS
from jaxserve.kernels.mosaic.ring import (
    PANEL,
    TILE_ROWS,
    Ring,
    by_output,
    place_of,
    product,
    product_by_block,
    product_by_row,
)
from jaxserve.kernels.quantized import Quantized, Weight, from_pool, when_needed
from jaxserve.kernels.triton.conversions import quantize_rows

_STEP_BYTES, STAGES, _STORED = 128, 4, 64


def declines(architecture: str, weights: Weight) -> str | None:
    *_, n, k = weights.shape
    if n % _STORED or k % (_STEP_BYTES // 2):
        return f"weights of {n} x {k} are not whole panels"
    if not isinstance(weights, Quantized):
        return hopper.declines(architecture, weights.dtype)
    if not weights.format.native_fp8 or weights.group % _STEP_BYTES:
        return f"its quantized weights are not FP8 in groups of a multiple of {_STEP_BYTES}"
    return hopper.declines(architecture, jnp.bfloat16)


def quantized_dense(x: Array, weight: Quantized, *, gate: Gate | None, tile: Mapping[str, int]) -> Array:
    """One expert, which takes every row. `weight` is a matrix, or with a `gate` two."""
    rows = jnp.pad(x, ((0, -len(x) % TILE_ROWS), (0, 0)))
    experts = jnp.zeros(len(rows) // TILE_ROWS, jnp.int32)
    return _multiply(rows, weight[None], None, experts, _as_they_are, tile, band=8, gate=gate or SILU)[: len(x)]


def grouped_matmul(
    x: Array,
    weights: Weight,
    experts: Array,
    in_order: Callable[[Array], Array] | None,
    *,
    gate: Gate = SILU,
    bias: Array | None = None,
    tile: Mapping[str, int],
) -> Array:
    """`experts` has each tile's. `in_order` gathers the rows of `x`, or of their FP8 form, unless they are sorted."""
    return _multiply(x, weights, bias, experts, in_order or _as_they_are, tile, band=1, gate=gate)


def _as_they_are(rows: Array) -> Array:
    return rows


def _multiply(
    x: Array,
    weights: Weight,
    bias: Array | None,
    experts: Array,
    in_order: Callable[[Array], Array],
    tile: Mapping[str, int],
    band: int,
    gate: Gate,
) -> Array:
    """Jobs go through `band` tiles at a time, column by column, so that both operands stay in L2.

    The last column may reach into weights that are not its own. What they give lies outside the result.
    """
    *_, n, k = weights.shape
    gated, programs, fp8 = weights.ndim == 4, tile["programs"], isinstance(weights, Quantized)
    width, depth = PANEL if gated else 2 * PANEL, _STEP_BYTES // (1 if fp8 else 2)
    columns, steps, group = pl.cdiv(n, width), k // depth, getattr(weights, "group", k)
    by_block, by_row = group < k, fp8 and group == k
    stages_each = steps + by_row

    def body(operands: Any, bias: Any, experts: Any, used: Any, out: Any, ring: Ring, staging: Any) -> None:
        program, tiles = jax.lax.axis_index("program"), used[0]
        turns = jax.lax.div(tiles * columns - program + programs - 1, programs)

        def job(turn: Array) -> tuple[Array, Array]:
            number = program + turn * programs
            top, place = jax.lax.div(number, band * columns) * band, jax.lax.rem(number, band * columns)
            height = jnp.minimum(tiles - top, band)
            return top + jax.lax.rem(place, height), jax.lax.div(place, height)

        def stage_of(turn: Array, step: Array | int) -> Array:
            return jax.lax.rem(turn * stages_each + step, STAGES)

        def copy() -> None:
            @pl.loop(0, turns)
            def _(turn: Array) -> None:
                row_tile, column = job(turn)
                first = experts[row_tile] * (2 * n if gated else n) + column * width

                def fill(step: Array | int, values: bool, scales: Array | int | None) -> None:
                    """`scales` is the step whose scales go with it."""
                    stage, inputs = stage_of(turn, step), pl.ds(step * depth, depth)
                    pl.when(turn * stages_each + step >= STAGES)(lambda: plgpu.barrier_wait(ring.drained.at[stage]))
                    send = functools.partial(plgpu.copy_gmem_to_smem, barrier=ring.filled.at[stage])
                    tokens = pl.ds(row_tile * TILE_ROWS, TILE_ROWS)
                    if values:
                        send(operands[0].at[tokens, inputs], ring.a.at[stage])
                    if scales is not None:
                        send(operands[2].at[scales, tokens], ring.a_scales.at[stage])
                    for panel in range(2):
                        own, place = pl.ds(first + panel * (n if gated else PANEL), PANEL), place_of(stage, panel)
                        if values:
                            send(operands[1].at[own, inputs], ring.b.at[place])
                        if scales is not None:
                            send(operands[3].at[jax.lax.div(scales * depth, group), own], ring.b_scales.at[place])

                pl.loop(0, steps)(lambda step: fill(step, True, step if by_block else None))
                if by_row:
                    fill(steps, False, 0)

            hopper.drain(ring.drained, turns * stages_each, STAGES)

        def multiply(half: Array) -> None:
            panels_share = operands[4][0] if len(operands) > 4 else None

            @pl.loop(0, turns)
            def _(turn: Array) -> None:
                given = ring, pl.ds(half * ROWS, ROWS), steps, lambda step: stage_of(turn, step)
                if panels_share is None:
                    left, right = (product_by_block if by_block else product_by_row if by_row else product)(*given)
                else:
                    scaled = (functools.partial(product_by_block, *given, shared=shared) for shared in (True, False))
                    left, right = jax.lax.cond(panels_share > 0, *scaled)
                row_tile, column = job(turn)
                if bias is not None:
                    own = (bias.at[experts[row_tile], part, pl.ds(column * width, PANEL)] for part in range(2))
                    left, right = (y + by_output(each) for y, each in zip((left, right), own, strict=True))
                tokens = pl.ds(row_tile * TILE_ROWS + half * ROWS, ROWS)
                for index, panel in enumerate([gate(left, right, hopper.sigmoid)] if gated else [left, right]):
                    for done in range(0, PANEL, stored := staging.shape[-1]):
                        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                        staging.at[half][...] = panel[:, done : done + stored].astype(out.dtype)
                        plgpu.commit_smem()
                        place = pl.ds(column * width + index * PANEL + done, stored)
                        plgpu.copy_smem_to_gmem(staging.at[half], out.at[tokens, place])

            plgpu.wait_smem_to_gmem(0)

        hopper.specialize(multiply, copy)

    operands = _operands(x, weights, in_order)
    ring = Ring(
        plgpu.Barrier(num_arrivals=6 if by_block else 3, num_barriers=STAGES),
        plgpu.Barrier(num_arrivals=2, num_barriers=STAGES),
        *(hopper.shared((STAGES, size, depth), operands[0].dtype) for size in (TILE_ROWS, 2 * PANEL)),
        *(plgpu.SMEM((STAGES, size), jnp.float32) for size in (TILE_ROWS, 2 * PANEL) if fp8),
    )
    scratch = (ring, hopper.shared((2, ROWS, _STORED if fp8 else PANEL), x.dtype))
    run = hopper.kernel(body, jax.ShapeDtypeStruct((len(operands[0]), n), x.dtype), scratch, {"program": programs})
    bias = None if bias is None else jnp.pad(bias, ((0, 0), (0, 0), (0, -n % width)))
    return run(operands, bias, experts, jnp.sum(experts >= 0, dtype=jnp.int32)[None])


def _operands(x: Array, weights: Weight, in_order: Callable[[Array], Array]) -> tuple[Array, ...]:
    """TMA copies whole boxes, so the rows are gathered first, and each step's scales are put side by side."""
    if not isinstance(weights, Quantized):
        return in_order(x), weights.reshape(-1, x.shape[1])
    x, weights = when_needed(x, weights)
    by_block = weights.group < weights.shape[-1]
    pair = jax.tree.map(in_order, quantize_rows(x, _STEP_BYTES if by_block else weights.group)), weights.as_matrix()
    scales = [each.scales.astype(jnp.float32).T for each in pair]
    may_share = by_block and weights.shape[-2] % PANEL == 0
    flags = [panels_share_scales(weights).astype(jnp.int32)[None]] if may_share else []
    return *(from_pool(each.values) for each in pair), *scales, *flags


def panels_share_scales(weights: Quantized) -> Array:
    """Only the values tell, since a checkpoint's blocks may have been cut, joined or reordered."""
    panels = weights.scales.reshape(-1, PANEL, weights.scales.shape[-1])
    return jnp.all(panels == panels[:, :1])

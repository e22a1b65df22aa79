"""From a panel of quantized weights in shared memory to 16-bit ones in registers, laid out for the tensor cores."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxserve.kernels.mosaic import hopper
from jaxserve.kernels.mosaic.hopper import ROWS
from jaxserve.kernels.quantized import Quantized

STAGE_BYTES = 128
"""Of each of a panel's rows."""
_RUN = 128
"""The inputs that are unpacked at once. They share a scale."""


def declines(weight: Quantized) -> str | None:
    if weight.format.name not in ("fp8", "uint4") or (weight.group % _RUN and weight.scales.shape[-1] > 1):
        return f"its weights are not FP8 or 4-bit integers in groups of a multiple of {_RUN}"
    return None


def stages(shape: tuple[int, ...]) -> Any:
    return plgpu.SMEM((*shape, ROWS, STAGE_BYTES), jnp.uint8, transforms=(plgpu.SwizzleTransform(STAGE_BYTES),))  # type: ignore[abstract]


def factors(matrix: Quantized, outputs: Any, start: Array) -> list[list[Array]]:
    """For each run of the stage that begins at this input, its scales and any zeros. Past the end, the last ones."""
    arrays: list[Any] = [matrix.scales] if matrix.extra is None else [matrix.scales, matrix.extra]
    runs = range(0, 8 * STAGE_BYTES // matrix.format.bits, _RUN)
    groups = (jnp.minimum(jax.lax.div(start + run, matrix.group), matrix.scales.shape[-1] - 1) for run in runs)
    by_row = plgpu.Layout.WGMMA.reduce(1)
    return [
        [plgpu.load(each.at[outputs, group], layout=by_row, optimized=False) for each in arrays] for group in groups
    ]


def runs(matrix: Quantized, stage: Any, factors: list[list[Array]], dtype: DTypeLike) -> Iterator[tuple[Any, Array]]:
    """Each run's place among the stage's inputs, and its weights."""
    if matrix.format.name == "fp8":
        [[scales]], codes = factors, plgpu.load(stage, layout=plgpu.Layout.WGMMA, optimized=False)
        numbers = jax.lax.bitcast_convert_type(codes, jnp.float8_e4m3fn).astype(jnp.float32)
        yield ..., (numbers * hopper.per_row(scales.astype(jnp.float32), _RUN)).astype(dtype)
        return
    # Among the floats from `base` on, the lowest bits count whole numbers. So a code needs no conversion.
    info = jnp.finfo(dtype)
    base, exponent = 1 << info.nmant, (info.maxexp - 1 + info.nmant) << info.nmant
    pairs = plgpu.load(stage, layout=hopper.PAIRS, optimized=False)
    for run, (scales, zeros) in enumerate(factors):
        both = pairs[:, run * _RUN // 2 : (run + 1) * _RUN // 2].astype(jnp.int32) * 0x1001 & 0x000F000F
        numbers = hopper.as_halves(both | exponent * 0x10001, dtype)
        offsets = hopper.per_row((zeros.astype(jnp.float32) + base).astype(dtype), _RUN)
        yield (
            pl.ds(run * _RUN, _RUN),
            (numbers - offsets) * hopper.per_row(scales.astype(jnp.float32).astype(dtype), _RUN),
        )

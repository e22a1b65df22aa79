"""From a panel of quantized weights in shared memory to 16-bit ones in registers, laid out for the tensor cores.

A 4-bit code is not converted. Its bits are moved into a float that is below the normal range, which is then scaled up.
"""

from collections.abc import Callable, Iterator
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
_LATER = 2.0**48
_TWICE = 0x1001
"""Times a byte, this has the lower code at bit 0 and the upper one at bit 16."""


def _fp8(codes: Array, dtype: DTypeLike, scales: Array) -> Array:
    numbers = jax.lax.bitcast_convert_type(codes, jnp.float8_e4m3fn).astype(jnp.float32)
    return (numbers * hopper.per_row(scales.astype(jnp.float32), numbers.shape[1])).astype(dtype)


def _uint4(pairs: Array, dtype: DTypeLike, scales: Array, zeros: Array) -> Array:
    info, tiny = jnp.finfo(dtype), hopper.as_halves(pairs.astype(jnp.int32) * _TWICE & 0x000F000F, dtype)
    unit, columns = 2.0 ** (1 - info.nmant), tiny.shape[1]
    offsets = hopper.per_row((zeros.astype(jnp.float32) * -unit).astype(dtype), columns)
    numbers = hopper.multiply_add(tiny, 2.0 ** (info.maxexp - 1), offsets)
    return numbers * hopper.per_row((scales.astype(jnp.float32) / unit).astype(dtype), columns)


def _mxfp4(pairs: Array, dtype: DTypeLike, exponents: Array) -> Array:
    info, words = jnp.finfo(dtype), pairs.astype(jnp.int32)
    signs = words * (_TWICE << 12) & -0x7FFF8000
    tiny = hopper.as_halves(words * (_TWICE << info.nmant - 1) & 0x00070007 << info.nmant - 1 | signs, dtype)
    scales = jax.lax.bitcast_convert_type(exponents.astype(jnp.int32) * (1 << 23), jnp.float32)
    if dtype == jnp.bfloat16:  # Its range is wide enough to share the factor between the scales and the sums.
        return tiny * hopper.per_row((scales * (2.0**126 / _LATER)).astype(dtype), tiny.shape[1])
    return tiny * 2.0 ** (info.maxexp - 2) * hopper.per_row(scales.astype(dtype), tiny.shape[1])


def finished(matrix: Quantized, sums: Array, dtype: DTypeLike) -> Array:
    """With any factor that unpacking has left out."""
    return sums * _LATER if (matrix.format.name, dtype) == ("mxfp4", jnp.bfloat16) else sums


_FORMATS: dict[str, tuple[Callable[..., Array], int]] = {
    "fp8": (_fp8, 128),
    "uint4": (_uint4, 128),
    "mxfp4": (_mxfp4, 32),
}
"""Each one's function, and its *run*: the inputs that it unpacks at once, which share a scale."""


def declines(weight: Quantized) -> str | None:
    if weight.format.name not in _FORMATS:
        return f"its weights are not one of {', '.join(_FORMATS)}"
    if weight.group % (run := _FORMATS[weight.format.name][1]) and weight.scales.shape[-1] > 1:
        return f"its groups are not a multiple of {run}"
    return None


def stages(shape: tuple[int, ...]) -> Any:
    return plgpu.SMEM((*shape, ROWS, STAGE_BYTES), jnp.uint8, transforms=(plgpu.SwizzleTransform(STAGE_BYTES),))  # type: ignore[abstract]


def factors(matrix: Quantized, outputs: Any, start: Array) -> list[list[Array]]:
    """For each run of the stage that begins at this input, its scales and any zeros. Past the end, the last ones."""
    arrays: list[Any] = [matrix.scales] if matrix.extra is None else [matrix.scales, matrix.extra]
    runs = range(0, 8 * STAGE_BYTES // matrix.format.bits, _FORMATS[matrix.format.name][1])
    groups = (jnp.minimum(jax.lax.div(start + run, matrix.group), matrix.scales.shape[-1] - 1) for run in runs)
    return [[hopper.load_by_row(each.at[outputs, group]) for each in arrays] for group in groups]


def runs(matrix: Quantized, stage: Any, factors: list[list[Array]], dtype: DTypeLike) -> Iterator[tuple[Any, Array]]:
    """Each stretch of the stage's inputs, and its weights. The tensor cores take at least 64 inputs at once."""
    (function, run), bits = _FORMATS[matrix.format.name], matrix.format.bits
    codes = plgpu.load(stage, layout=plgpu.Layout.WGMMA if bits == 8 else hopper.PAIRS, optimized=False)
    size, together = run * bits // 8, max(64 // run, 1)
    for first in range(0, len(factors), together):
        own = range(first, first + together)
        weights = [function(codes[:, index * size : (index + 1) * size], dtype, *factors[index]) for index in own]
        yield pl.ds(first * run, together * run), jnp.concatenate(weights, 1)

"""Into a quantized form and out of one, each in one pass over memory. See `jaxserve.kernels.quantized`."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxserve.kernels.quantized import Quantized
from jaxserve.kernels.triton import launch, unpack
from jaxserve.kernels.triton.unpack import load_weights, widened
from jaxserve.kernels.weight_formats import FP8_MAX, Fp8

_LARGEST, _VALUES_AT_ONCE = tl.constexpr(FP8_MAX), 4096


@triton.jit
def quantize_kernel(
    x, values, scales, GROUPS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr, WIDTH: tl.constexpr
):
    groups = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    places, live = groups * GROUP + columns, (groups < GROUPS) & (columns < GROUP)
    wide = tl.load(x + places, live, 0).to(tl.float32)
    top = tl.maximum(tl.max(tl.abs(wide), 1, keep_dims=True), 1e-30)
    tl.store(values + places, (wide * (_LARGEST / top)).to(tl.float8e4nv).to(tl.uint8, bitcast=True), live)
    tl.store(scales + groups, top / _LARGEST, groups < GROUPS)


def quantize_rows(x: Float[Array, "rows inputs"], group: int) -> Quantized:
    """Needs a GPU that has FP8."""
    width = triton.next_power_of_2(group)
    block = max(_VALUES_AT_ONCE // width, 1)
    values, scales = launch.launch(
        quantize_kernel,
        (x,),
        outputs=(
            jax.ShapeDtypeStruct(x.shape, jnp.uint8),
            jax.ShapeDtypeStruct((len(x), x.shape[1] // group), jnp.float32),
        ),
        grid=(triton.cdiv(x.size // group, block),),
        warps=min(4 * block * width // _VALUES_AT_ONCE, 16),
        GROUPS=x.size // group,
        GROUP=group,
        BLOCK=block,
        WIDTH=width,
    )
    return Quantized(values, scales, Fp8())


@triton.jit
def expand_kernel(
    values,
    scales,
    extra,
    outer,
    out,
    N: tl.constexpr,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    STEP: tl.constexpr,
    UNPACK: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    tile, column = tl.program_id(0) // tl.cdiv(K, BLOCK_K), tl.program_id(0) % tl.cdiv(K, BLOCK_K)
    rows = tl.minimum(tile * BLOCK_N + tl.arange(0, BLOCK_N), N - 1).to(tl.int64)
    done = tl.multiple_of(column * BLOCK_K, BLOCK_K)
    numbers, scale, offset = load_weights(
        values, scales, extra, outer, rows, done, K, GROUP, RUN, UNPACK, STEP, BLOCK_K
    )
    weights, k = numbers * widened(scale, BLOCK_K) - widened(offset, BLOCK_K), done + tl.arange(0, BLOCK_K)[None, :]
    tl.store(out + rows[:, None] * K + k, weights.to(out.dtype.element_ty), k < K)


def expand(weights: Quantized, dtype: DTypeLike, *, tile: Mapping[str, Any]) -> Float[Array, "*outputs inputs"]:
    n, k = weights.as_matrix().shape
    block_n, block_k = tile["block_n"], tile["block_k"]
    return launch.launch(
        expand_kernel,
        unpack.arrays(weights),
        outputs=(jax.ShapeDtypeStruct(weights.shape, dtype),),
        grid=(triton.cdiv(n, block_n) * triton.cdiv(k, block_k),),
        warps=tile["warps"],
        N=n,
        **unpack.constants(weights, block_k, native=False),
        BLOCK_N=block_n,
    )[0]

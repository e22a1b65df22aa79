"""Turning stored bytes into the numbers that a kernel multiplies: one function for each class of `weight_formats.py`.

Each takes the format's four arrays, the `rows` to read, the places in `scales` (`group`) and in `outer` (`run`) of each
step of the block, and the inputs that are `done` before it. It returns `numbers` for each input, and `scale` and
`offset` for each step, all in float32: a weight is `number * scale - offset`.
"""

import math
from typing import Any

import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from jaxserve.kernels.quantized import Quantized


def arrays(weights: Quantized) -> list[Array]:
    """The four that `load_weights` takes. The scales stand in for any that the format lacks."""
    table = weights.format.triton_table
    extra = weights.extra if table is None else jnp.array(table, jnp.float32)
    return [weights.scales if part is None else part for part in (weights.values, weights.scales, extra, weights.outer)]


def constants(weights: Quantized, block_k: int, *, native: bool) -> dict[str, Any]:
    """Those of `load_weights`. `native` is for FP8 on a GPU that has the type."""
    k, name = weights.shape[-1], weights.format.triton_unpack
    assert name is not None, "The op declines a format that has no function."
    return {
        "K": k,
        "GROUP": weights.group,
        "RUN": weights.run,
        "STEP": block_k if weights.group == k else math.gcd(block_k, weights.group),
        "UNPACK": native_fp8 if native else globals()[name],
        "BLOCK_K": block_k,
    }


@triton.jit
def _e4m3(bits, FACTOR: tl.constexpr):
    """Exact, as float16. With the sign and the other seven bits in a float16's places, only the exponent's bias
    differs, which `FACTOR` makes up for.
    """
    half = (bits.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000).to(tl.int16).to(tl.float16, bitcast=True)
    return half * FACTOR


@triton.jit
def from_pool(entries, DTYPE: tl.constexpr):
    if entries.dtype == tl.uint8:
        entries = _e4m3(entries, 256.0).to(DTYPE)
    return entries


@triton.jit
def _tiny(codes):
    """`codes` over 2**24. They are read as float16s below the normal range, which is faster than converting them."""
    return codes.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _load(array, TYPE: tl.constexpr, EACH: tl.constexpr, rows, done, K: tl.constexpr, BLOCK_K: tl.constexpr):
    """For a block of the inputs, entries of this type that serve `EACH` of them."""
    k = tl.arange(0, BLOCK_K // EACH)[None, :] + tl.multiple_of(done // EACH, BLOCK_K // EACH)
    place = array.to(tl.pointer_type(TYPE)) + rows[:, None] * (K // EACH) + k
    return tl.load(place, k < K // EACH, 0) if K % BLOCK_K else tl.load(place)


@triton.jit
def _eight_of_each(words, other, TWO: tl.constexpr):
    """The numbers of the eight 4-bit codes in each word, in order.

    `TWO(words, other, FIRST)` gives numbers `FIRST` and `FIRST + 4`. They lie 16 bits apart, so one instruction serves
    both.
    """
    even = tl.interleave(TWO(words, other, 0), TWO(words, other, 2))
    odd = tl.interleave(TWO(words, other, 1), TWO(words, other, 3))
    return tl.interleave(even, odd)


@triton.jit
def _two_codes(words, FIRST: tl.constexpr):
    return words >> 4 * FIRST & 0xF000F


@triton.jit
def _both_tiny(codes):
    return tl.interleave(_tiny(codes), _tiny(codes >> 16))


@triton.jit
def _two_integers(words, unused, FIRST: tl.constexpr):
    return _both_tiny(_two_codes(words, FIRST))


@triton.jit
def _two_with_top_bit(words, tops, FIRST: tl.constexpr):
    return _both_tiny(_two_codes(words, FIRST) | (tops >> FIRST & 0x10001) << 4)


@triton.jit
def _five_bit_codes(values, extra, rows, done, K: tl.constexpr, BLOCK_K: tl.constexpr):
    """Over 2**24."""
    words = _load(values, tl.uint32, 8, rows, done, K, BLOCK_K)
    tops = _load(extra, tl.uint8, 8, rows, done, K, BLOCK_K).to(tl.uint32)
    return _eight_of_each(words, tops & 15 | tops >> 4 << 16, _two_with_top_bit)


@triton.jit
def _two_with_top_bits(words, tops, FIRST: tl.constexpr):
    return _both_tiny(_two_codes(words, FIRST) | (tops >> 2 * FIRST & 0x30003) << 4)


@triton.jit
def _two_e2m1(words, unused, FIRST: tl.constexpr):
    """Over 2**14: the sign, then the other three bits across the end of a float16's exponent."""
    codes = _two_codes(words, FIRST)
    return _both_tiny((codes << 12 | codes << 9) & 0x8E008E00)


@triton.jit
def _two_looked_up(words, levels, FIRST: tl.constexpr):
    codes = _two_codes(words, FIRST)
    return tl.interleave(tl.load(levels + (codes & 15)), tl.load(levels + (codes >> 16)))


@triton.jit
def widened(each_step, BLOCK_K: tl.constexpr):
    """From a value for each step of a block to one for each of its columns."""
    ROWS: tl.constexpr = each_step.shape[0]
    STEPS: tl.constexpr = each_step.shape[1]
    if STEPS > 1 and STEPS < BLOCK_K:
        each_step = tl.broadcast_to(each_step[:, :, None], (ROWS, STEPS, BLOCK_K // STEPS)).reshape(ROWS, BLOCK_K)
    return each_step


@triton.jit
def load_weights(
    values,
    scales,
    extra,
    outer,
    rows,
    done,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    RUN: tl.constexpr,
    UNPACK: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """A block of the inputs of these rows: what `UNPACK` returns, with a scale and an offset for every `STEP`."""
    first = tl.minimum(done + tl.arange(0, BLOCK_K // STEP)[None, :] * STEP, K - 1)
    group = rows[:, None] * (K // GROUP) + (first // GROUP if GROUP < K else 0)
    run = rows[:, None] * (K // RUN) + (first // RUN if RUN < K else 0)
    return UNPACK(values, scales, extra, outer, rows, group, run, done, K, BLOCK_K)


@triton.jit
def native_fp8(values, scales, extra, outer, rows, group, run, done, K: tl.constexpr, BLOCK_K: tl.constexpr):
    """In place of `fp8`, on a GPU that has the type."""
    scale = tl.load(scales + group).to(tl.float32)
    bits = _load(values, tl.uint8, 1, rows, done, K, BLOCK_K)
    return bits.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32), scale, tl.zeros_like(scale)


@triton.jit
def fp8(values, scales, extra, outer, rows, group, run, done, K: tl.constexpr, BLOCK_K: tl.constexpr):
    scale = tl.load(scales + group).to(tl.float32)
    bits = _load(values, tl.uint8, 1, rows, done, K, BLOCK_K)
    return _e4m3(bits, 256.0).to(tl.float32), scale, tl.zeros_like(scale)


@triton.jit
def fp8_fnuz(values, scales, extra, outer, rows, group, run, done, K: tl.constexpr, BLOCK_K: tl.constexpr):
    scale = tl.load(scales + group).to(tl.float32)
    bits = _load(values, tl.uint8, 1, rows, done, K, BLOCK_K)
    return _e4m3(bits, 128.0).to(tl.float32), scale, tl.zeros_like(scale)


@triton.jit
def int8(values, scales, extra, outer, rows, group, run, done, K: tl.constexpr, BLOCK_K: tl.constexpr):
    scale = tl.load(scales + group).to(tl.float32)
    numbers, offset = _tiny(_load(values, tl.uint8, 1, rows, done, K, BLOCK_K) ^ 128), scale * 128
    return numbers, scale * 2.0**24, offset


@triton.jit
def uint4(values, scales, extra, outer, rows, group, run, done, K: tl.constexpr, BLOCK_K: tl.constexpr):
    scale = tl.load(scales + group).to(tl.float32)
    words = _load(values, tl.uint32, 8, rows, done, K, BLOCK_K)
    offset = tl.load(extra + group).to(tl.float32) * scale
    return _eight_of_each(words, extra, _two_integers), scale * 2.0**24, offset


@triton.jit
def nf4(values, scales, extra, outer, rows, group, run, done, K: tl.constexpr, BLOCK_K: tl.constexpr):
    """`extra` is the table of levels."""
    scale = tl.load(scales + group).to(tl.float32)
    words = _load(values, tl.uint32, 8, rows, done, K, BLOCK_K)
    return _eight_of_each(words, extra, _two_looked_up), scale, tl.zeros_like(scale)


@triton.jit
def fp4(values, scales, extra, outer, rows, group, run, done, K: tl.constexpr, BLOCK_K: tl.constexpr):
    scale = _e4m3(tl.load(scales + group), 256.0).to(tl.float32) * tl.load(outer + run).to(tl.float32)
    words = _load(values, tl.uint32, 8, rows, done, K, BLOCK_K)
    return _eight_of_each(words, extra, _two_e2m1), scale * 2.0**14, tl.zeros_like(scale)


@triton.jit
def mxfp4(values, scales, extra, outer, rows, group, run, done, K: tl.constexpr, BLOCK_K: tl.constexpr):
    scale = (tl.load(scales + group).to(tl.uint32) << 23).to(tl.float32, bitcast=True)
    words = _load(values, tl.uint32, 8, rows, done, K, BLOCK_K)
    return _eight_of_each(words, extra, _two_e2m1), scale * 2.0**14, tl.zeros_like(scale)


@triton.jit
def q4_k(values, scales, extra, outer, rows, group, run, done, K: tl.constexpr, BLOCK_K: tl.constexpr):
    scale = tl.load(scales + group).to(tl.float32) * tl.load(outer + 2 * run).to(tl.float32)
    words = _load(values, tl.uint32, 8, rows, done, K, BLOCK_K)
    offset = tl.load(extra + group).to(tl.float32) * tl.load(outer + 2 * run + 1).to(tl.float32)
    return _eight_of_each(words, extra, _two_integers), scale * 2.0**24, offset


@triton.jit
def uint5(values, scales, extra, outer, rows, group, run, done, K: tl.constexpr, BLOCK_K: tl.constexpr):
    scale = tl.load(scales + group).to(tl.float32)
    return _five_bit_codes(values, extra, rows, done, K, BLOCK_K), scale * 2.0**24, scale * 16


@triton.jit
def q5_k(values, scales, extra, outer, rows, group, run, done, K: tl.constexpr, BLOCK_K: tl.constexpr):
    both = tl.load(scales + group)
    scale = (both & 255).to(tl.float32) * tl.load(outer + 2 * run).to(tl.float32)
    offset = (both >> 8).to(tl.float32) * tl.load(outer + 2 * run + 1).to(tl.float32)
    return _five_bit_codes(values, extra, rows, done, K, BLOCK_K), scale * 2.0**24, offset


@triton.jit
def q6_k(values, scales, extra, outer, rows, group, run, done, K: tl.constexpr, BLOCK_K: tl.constexpr):
    scale = tl.load(scales + group).to(tl.float32) * tl.load(outer + run).to(tl.float32)
    words = _load(values, tl.uint32, 8, rows, done, K, BLOCK_K)
    tops, offset = _load(extra, tl.uint16, 8, rows, done, K, BLOCK_K).to(tl.uint32), scale * 32
    tops = tops & 255 | tops >> 8 << 16
    return _eight_of_each(words, tops, _two_with_top_bits), scale * 2.0**24, offset

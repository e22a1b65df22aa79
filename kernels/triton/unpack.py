"""Turning stored bytes into the numbers that a kernel multiplies. `jaxserve.kernels.quantized` has the formats."""

import triton
import triton.language as tl


@triton.jit
def _fp8(bits, KIND: tl.constexpr):
    """Exact, as float16. `native` is FP8 on a GPU that has the type."""
    if KIND == "native":
        numbers = bits.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:  # With the sign and the other seven bits in a float16's places, only the exponent's bias differs.
        half = (bits.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000).to(tl.int16).to(tl.float16, bitcast=True)
        numbers = half * (256.0 if KIND == "fp8" else 128.0)
    return numbers


@triton.jit
def from_pool(entries, DTYPE: tl.constexpr):
    if entries.dtype == tl.uint8:
        entries = _fp8(entries, "fp8").to(DTYPE)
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
def _two_of_eight(words, tops, levels, FIRST: tl.constexpr, KIND: tl.constexpr):
    """Numbers `FIRST` and `FIRST + 4` of each word. They lie 16 bits apart, so one instruction serves both."""
    codes = words >> 4 * FIRST & 0xF000F
    if KIND == "q6_k":
        codes |= (tops >> 2 * FIRST & 0x30003) << 4
    elif KIND == "fp4":  # The sign, then the other three bits across the end of a float16's exponent.
        codes = (codes << 12 | codes << 9) & 0x8E008E00
    if KIND == "nf4":
        numbers = tl.interleave(tl.load(levels + (codes & 15)), tl.load(levels + (codes >> 16)))
    else:
        numbers = tl.interleave(_tiny(codes), _tiny(codes >> 16))
    return numbers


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
    KIND: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """A block of the inputs of these rows: a weight is `number * scale - offset`, with those two for every `STEP`."""
    first = tl.minimum(done + tl.arange(0, BLOCK_K // STEP)[None, :] * STEP, K - 1)
    group = rows[:, None] * (K // GROUP) + (first // GROUP if GROUP < K else 0)
    run = rows[:, None] * (K // RUN) + (first // RUN if RUN < K else 0)
    scale = tl.load(scales + group)
    scale = (_fp8(scale, "fp8") if KIND == "fp4" else scale).to(tl.float32)
    if KIND == "fp4" or KIND == "q4_k" or KIND == "q6_k":
        scale *= tl.load(outer + (2 * run if KIND == "q4_k" else run)).to(tl.float32)
    offset = tl.zeros_like(scale)
    if KIND == "native" or KIND == "fp8" or KIND == "fp8_fnuz":
        numbers = _fp8(_load(values, tl.uint8, 1, rows, done, K, BLOCK_K), KIND).to(tl.float32)
    elif KIND == "int8":
        numbers, offset = _tiny(_load(values, tl.uint8, 1, rows, done, K, BLOCK_K) ^ 128), scale * 128
    else:
        words = _load(values, tl.uint32, 8, rows, done, K, BLOCK_K)
        tops = words
        if KIND == "uint4":
            offset = tl.load(extra + group).to(tl.float32) * scale
        elif KIND == "q4_k":
            offset = tl.load(extra + group).to(tl.float32) * tl.load(outer + 2 * run + 1).to(tl.float32)
        elif KIND == "q6_k":
            tops, offset = _load(extra, tl.uint16, 8, rows, done, K, BLOCK_K).to(tl.uint32), scale * 32
            tops = tops & 255 | tops >> 8 << 16
        even = tl.interleave(_two_of_eight(words, tops, extra, 0, KIND), _two_of_eight(words, tops, extra, 2, KIND))
        odd = tl.interleave(_two_of_eight(words, tops, extra, 1, KIND), _two_of_eight(words, tops, extra, 3, KIND))
        numbers = tl.interleave(even, odd)
    if KIND == "int8" or KIND == "uint4" or KIND == "q4_k" or KIND == "q6_k" or KIND == "fp4":
        scale *= 2.0**14 if KIND == "fp4" else 2.0**24
    return numbers, scale, offset

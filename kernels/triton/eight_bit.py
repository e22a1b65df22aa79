"""Turning stored bytes into the numbers that a kernel multiplies."""

import triton
import triton.language as tl


@triton.jit
def widen(bits, DTYPE: tl.constexpr, KIND: tl.constexpr):
    """Exact. `native` is FP8 on a GPU that has the type."""
    if KIND == "int8":
        numbers = bits.to(tl.int8, bitcast=True).to(tl.float32)
    elif KIND == "native":
        numbers = bits.to(tl.float8e4nv, bitcast=True)
    else:
        # With the sign and the other seven bits in a float16's places, only the exponent's bias differs.
        wide = bits.to(tl.uint16)
        half = (((wide & 0x80) << 8) | ((wide & 0x7F) << 7)).to(tl.uint16).to(tl.float16, bitcast=True)
        numbers = half * (256.0 if KIND == "fp8" else 128.0)
    return numbers.to(DTYPE)


@triton.jit
def from_pool(entries, DTYPE: tl.constexpr):
    if entries.dtype == tl.uint8:
        entries = widen(entries, DTYPE, "fp8")
    return entries

"""Each token's own adapter, by reference and by kernel, against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from jaxserve.kernels import low_rank, tuned
from jaxserve.kernels.experts import SILU
from jaxserve.kernels.tuning import Tuning
from tests.kernels.harness import relative_error

SLOTS, IDLE = 5, 3
CASES = pytest.mark.parametrize(
    ("tokens", "rank", "parts", "gate"), [(1, 8, 1, None), (70, 24, 3, SILU), (9, 72, 2, None), (300, 16, 1, None)]
)


def error_of(op, dtype, tokens, rank, parts, gate, idle):
    """`idle` fills a slot that no token names."""
    random = np.random.default_rng(0)
    shapes = (parts, 1, tokens, 2, 40), (1, tokens, 3, 100), (SLOTS, rank, 3, 100), (2, 40, SLOTS, rank)
    y, x, a, b = (
        random.normal(0, std, shape).astype(dtype) for shape, std in zip(shapes, (1, 1, 0.1, 0.2), strict=True)
    )
    a[IDLE], b[:, :, IDLE] = idle, idle
    slots = np.append(2, random.choice([-1, 0, 1, 2, 4], tokens - 1)).astype(np.int32)
    want = y[:, 0].astype(float).sum(0)
    for token in np.flatnonzero(slots >= 0):
        shrunk = a[slots[token]].reshape(rank, -1).astype(float) @ x[0, token].ravel().astype(float)
        want[token] += b[:, :, slots[token]].astype(float) @ shrunk
    want = want[:, 0] * scipy.special.expit(want[:, 0]) * want[:, 1] if gate else want
    got = jax.jit(functools.partial(op, gate=gate))(y, x, a, b, slots[None])
    assert got.shape == (1, *want.shape)
    return relative_error(got[0], want)


@CASES
def test_the_reference(tokens, rank, parts, gate):
    assert error_of(low_rank.add_low_rank, np.float32, tokens, rank, parts, gate, idle=9) < 1e-5


@CASES
def test_the_kernels_read_no_idle_slot(kernel_dtype, tuning, tokens, rank, parts, gate):
    (dtype, tolerance), op = kernel_dtype, functools.partial(tuned.add_low_rank, tuning=tuning)
    assert error_of(op, dtype, tokens, rank, parts, gate, idle=np.nan) < tolerance


@pytest.mark.parametrize(("capability", "dtype"), [(90, jnp.bfloat16), (80, jnp.bfloat16), (80, jnp.float32)])
@pytest.mark.slow
def test_the_kernels_compile_at_llamas_sizes(capability, dtype, compile_for):
    op = functools.partial(tuned.add_low_rank, gate=SILU, tuning=Tuning.for_architecture(f"sm_{capability}"))
    shapes = (1, 1, 64, 2, 14_336), (1, 64, 4096), (8, 128, 4096), (2, 14_336, 8, 128)
    types = (jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    assert len(compile_for(capability, op, *types, jax.ShapeDtypeStruct((1, 64), jnp.int32))) == 2

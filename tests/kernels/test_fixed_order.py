"""Products and sums whose order is fixed, and the rewriting that puts them into a function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve import InvalidArgumentError
from jaxserve.kernels.ops import Ops
from jaxserve.kernels.tuning import Tuning
from tests.kernels.harness import relative_error

OPS = ("fixed_product", "fixed_sum")
RANDOM = np.random.default_rng(0)


def normal(*shape, dtype=jnp.float32):
    return jnp.asarray(RANDOM.standard_normal(shape, np.float32), dtype)


@pytest.mark.parametrize("tuned", [(), OPS], ids=["reference", "kernel"])
@pytest.mark.parametrize(("batch", "rows", "inputs", "outputs"), [(1, 1, 40, 33), (3, 70, 136, 24), (1, 600, 8, 70)])
def test_products_and_sums_match_numpy(tuned, batch, rows, inputs, outputs, kernel_dtype, tuning):
    (dtype, tolerance), ops = kernel_dtype, Ops(tuned, tuning)
    x, matrices = normal(batch, rows, inputs, dtype=dtype), normal(batch, outputs, inputs, dtype=dtype)
    got = jax.jit(ops["fixed_product"], static_argnums=2)(x, matrices, dtype)
    want = np.asarray(x, np.float64) @ np.asarray(matrices, np.float64).mT
    assert got.dtype == dtype and relative_error(got.reshape(-1, outputs), want.reshape(-1, outputs)) < tolerance
    values = normal(batch, rows * inputs)
    np.testing.assert_allclose(jax.jit(ops["fixed_sum"])(values), np.asarray(values, np.float64).sum(1), atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("outputs", [1024, 28_672])
def test_every_tile_of_a_product_gives_a_row_the_same_bits(outputs, tuning):
    x, matrices = normal(1, 2048, 4096, dtype=jnp.bfloat16), normal(1, outputs, 4096, dtype=jnp.bfloat16)
    product = jax.jit(Ops(OPS, tuning)["fixed_product"], static_argnums=2)
    whole = product(x, matrices, jnp.float32)
    for rows in (1, 30, 64, 128, 200, 1024):
        for dtype in (jnp.float32, jnp.bfloat16):  # Only the second has Mosaic's kernels.
            got = product(x[:, 5 : 5 + rows], matrices, dtype)
            np.testing.assert_array_equal(got, whole[:, 5 : 5 + rows].astype(dtype))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "rows", "outputs"), [(90, 1, 4096), (90, 8, 28_672), (90, 8192, 4096), (80, 1, 64)]
)
def test_kernels_compile_and_on_hopper_all_take_one_instruction(compile_for, capability, rows, outputs):
    ops = Ops(OPS, Tuning.for_architecture(f"sm_{capability}"))
    types = [jax.ShapeDtypeStruct((1, count, 4096), jnp.bfloat16) for count in (rows, outputs)]
    [kernel] = compile_for(capability, lambda *both: ops["fixed_product"](*both, jnp.float32), *types)
    assert ("wgmma.mma_async" in kernel.asm["ptx"]) == (capability == 90)
    assert compile_for(capability, ops["fixed_sum"], jax.ShapeDtypeStruct((rows, outputs), jnp.float32))


@pytest.mark.optimized
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_every_operation_rounds_as_it_does_alone_in_numpy(dtype):
    """Left to itself, XLA fuses the multiplication into the addition, or keeps its result in float32."""

    def in_a_loop(a, b, c):
        return jax.lax.map(jax.checkpoint(lambda row: jax.jit(jnp.multiply)(*row[:2]) + row[2]), (a, b, c))

    a, b, c = (np.asarray(normal(3, 1000, dtype=dtype)) for _ in range(3))
    np.testing.assert_array_equal(jax.jit(Ops(deterministic=True).pinned(in_a_loop))(a, b, c), a * b + c)


@pytest.mark.optimized
@pytest.mark.parametrize("function", [jax.nn.softmax, jax.nn.sigmoid, jax.lax.erfc], ids=["softmax", "sigmoid", "erfc"])
def test_a_function_of_a_few_columns_has_the_same_bits_for_any_rows(function):
    """A router's scores are such columns, which XLA vectorizes across rows, and for some counts of them only."""
    pinned = jax.jit(Ops(deterministic=True).pinned(function))
    for columns in (3, 8):
        x = 2 * np.asarray(normal(480, columns))
        one, *others = (np.concatenate(list(map(pinned, x.reshape(-1, rows, columns)))) for rows in (1, 8, 480))
        np.testing.assert_array_equal(others, [one, one])
        np.testing.assert_allclose(one, function(x), rtol=1e-5)


def test_an_operation_with_no_fixed_order_is_refused():
    with pytest.raises(InvalidArgumentError, match="no fixed order for cumsum"):
        Ops(deterministic=True).pinned(jnp.cumsum)(normal(4))

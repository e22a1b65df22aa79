"""A weight format is one class: a new one runs in a `Linear` with no other change."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.checkpoint.mapping.weights import randomize_weights
from jaxserve.kernels.ops import OPS
from jaxserve.kernels.triton import unpack
from jaxserve.kernels.weight_formats import FORMATS, RowArray, WeightFormat, any_bytes, in_groups, unpack_codes
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.linear import Linear
from jaxserve.sharding.mesh import Layout, Sizes


@pytest.fixture
def two_bit():
    class TwoBit(WeightFormat):
        """A weight is `(code - 1.5) * scale`."""

        name = "toy"
        bits = 2

        def arrays(self, row):
            scale = row.dummy_scale(deviation=1.25**0.5)
            return {"weight": any_bytes(row.inputs // 4), "scales": RowArray(row.groups, jnp.float32, scale, scale / 9)}

        def dequantize(self, weight, scales, extra, outer):
            return in_groups(unpack_codes(weight, 2) - 1.5, scales) * scales[..., None]

    yield FORMATS["toy"]
    del FORMATS["toy"]


def dummy_linear(format, group):
    linear = Linear({"_inputs": 256}, {"_outputs": 24}, jnp.float32)
    linear.store_as(format, group)
    randomize_weights(linear, Layout.of(Sizes(1, 1), jax.devices("cpu")[:1]))
    return linear


def test_a_new_format_runs_in_a_linear(two_bit):
    linear, x = dummy_linear(two_bit, 16), np.random.default_rng(0).normal(size=(1, 5, 256)).astype(np.float32)
    assert (linear.kind, linear.weight.shape, linear.matrix.shape) == ("toy", (24, 64), (24, 256))
    packed = np.asarray(linear.weight[...])
    codes = np.stack([packed // 4**place % 4 for place in range(4)], -1).reshape(24, 256)
    weights = (codes - 1.5) * np.asarray(linear.scales[...]).repeat(16, 1)
    assert weights.std() == pytest.approx(256**-0.5, rel=0.1)

    def run(linear, x):
        positions = jnp.arange(5)[None]
        return linear(x, Context(positions, positions, positions >= 0))

    np.testing.assert_allclose(jax.jit(run)(linear, x), x @ weights.T, atol=1e-5)
    gradient = jax.grad(lambda x: run(linear, x).sum())(x)
    np.testing.assert_allclose(gradient[0, 0], weights.sum(0), atol=1e-5)


def test_the_kernels_decline_only_a_format_without_a_triton_function(two_bit):
    for format in FORMATS.values():
        linear = Linear({"_inputs": 256}, {"_outputs": 24}, jnp.float32)
        linear.store_as(format, 32)
        [need] = linear.needs
        reason = OPS[need.op].declines(**dict(need.shape))
        if format == two_bit:
            assert "no Triton function" in reason
        else:
            assert reason is None and hasattr(unpack, format.triton_unpack)

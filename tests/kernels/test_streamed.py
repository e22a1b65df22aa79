"""The products of a few rows, which start before the kernel ahead of them has ended. PyTorch is the oracle."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxserve.kernels.experts import TANH_GELU
from jaxserve.kernels.mosaic import hopper, streamed_matmul
from jaxserve.kernels.ops import Ops
from jaxserve.kernels.store import Norm
from jaxserve.kernels.tuning import Tuning
from tests.kernels.harness import lower_for_hopper, relative_error
from tests.kernels.test_experts import check_experts
from tests.kernels.test_quantized import random_weight

OPS = ("add_norm", "dense", "quantized_dense", "experts")
TILE = {"kernel": "mosaic", "panels": 1, "depth": 64, "ring_kb": 1}


def weight_of(kind, dtype, random, *shape):
    if kind == "floats":
        weight = (random.normal(size=shape) * shape[-1] ** -0.5).astype(dtype)
        return weight, weight.astype(np.float64)
    return random_weight(random, kind.split()[0], {"fp8 by row": shape[-1], "mxfp4": 32}.get(kind, 128), *shape)


def op_for(kind, ops):
    return ops["dense" if kind == "floats" else "quantized_dense"]


@pytest.mark.parametrize(
    ("kind", "rows", "inputs", "tile", "parts"),
    [
        ("floats", 1, 320, {}, 1),
        ("floats", 16, 448, {"blocks": 2, "panels": 2, "depth": 128}, 2),
        ("fp8", 8, 640, {"blocks": 4}, 2),
        ("fp8 by row", 3, 192, {}, 1),
        ("uint4", 1, 1152, {}, 1),
        ("uint4", 64, 512, {"blocks": 4}, 2),
        ("mxfp4", 8, 320, {}, 1),
        ("uint4", 2, 1280, {"warpgroups": 8, "stages": 2}, 1),
        ("fp8", 24, 896, {"blocks": 4, "warpgroups": 8, "stages": 2}, 2),
    ],
    ids=[
        *("a ring that wraps", "a last stage cut short", "uneven splits", "a scale a row", "half a stage", "many rows"),
        *("mxfp4", "three warpgroups", "warpgroups in splits"),
    ],
)
@pytest.mark.quick_for(rows=[16, 2])
def test_a_product_in_parts(kind, rows, inputs, tile, parts, kernel_dtype, tuning):
    (dtype, tolerance), random = kernel_dtype, np.random.default_rng(0)
    x, (weight, floats) = (
        random.normal(size=(1, rows, inputs)).astype(dtype),
        weight_of(kind, dtype, random, 128, inputs),
    )
    op = op_for(kind, Ops(OPS, tuning.with_tile("dense.few", **TILE | tile)))
    got = jax.jit(functools.partial(op, in_parts=True))(x, weight)
    assert got.shape == (parts, 1, rows, 128)
    assert relative_error(np.asarray(got, np.float64).sum(0)[0], x[0].astype(np.float64) @ floats.T) < tolerance


@pytest.mark.parametrize("kind", ["floats", "uint4"])
@pytest.mark.quick_for(kind=["floats"])
def test_a_gated_product(kind, kernel_dtype, tuning):
    (dtype, tolerance), random = kernel_dtype, np.random.default_rng(0)
    x, (weight, floats) = random.normal(size=(1, 8, 512)).astype(dtype), weight_of(kind, dtype, random, 2, 128, 512)
    op = op_for(kind, Ops(OPS, tuning.with_tile("dense.few", **TILE, blocks=8, warpgroups=4)))
    gate, up = torch.tensor(x.astype(np.float64) @ floats.mT)
    want = torch.nn.functional.gelu(gate, approximate="tanh") * up
    assert relative_error(jax.jit(functools.partial(op, gate=TANH_GELU))(x, weight)[0], want) < tolerance


@pytest.mark.parametrize(("rows", "outputs", "depth"), [(16, 512, 128), (16, 576, 64), (64, 576, 64)])
@pytest.mark.quick_for(rows=[64])
def test_rings_shrink_where_one_block_would_run_alone(rows, outputs, depth, kernel_dtype, tuning, monkeypatch):
    monkeypatch.setattr(hopper, "MULTIPROCESSORS", 4)
    (dtype, tolerance), random = kernel_dtype, np.random.default_rng(0)
    x = random.normal(size=(1, rows, 448)).astype(dtype)
    (weight, floats), tile = (
        weight_of("floats", dtype, random, 2, outputs, 448),
        TILE | {"depth": 128, "one_wave": True},
    )
    assert streamed_matmul._plan(1, rows, weight, True, tile).depth == depth
    op = functools.partial(Ops(OPS, tuning.with_tile("dense.few", **tile))["dense"], gate=TANH_GELU)
    gate, up = torch.tensor(x.astype(np.float64) @ floats.mT)
    assert (
        relative_error(jax.jit(op)(x, weight)[0], torch.nn.functional.gelu(gate, approximate="tanh") * up) < tolerance
    )


@pytest.mark.parametrize(("routing", "tokens"), [("spread", 1), ("empty and absent experts", 5), ("one expert", 11)])
@pytest.mark.quick_for(tokens=[5])
def test_experts(routing, tokens, kernel_dtype, tuning):
    op = Ops(OPS, tuning.with_tile("experts.few", **TILE, rows=8))["experts"]
    check_experts(op, routing, tokens, 128, 64, *kernel_dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["floats", "fp8", "uint4"])
@pytest.mark.parametrize("rows", [8, 32])
def test_a_chain_of_kernels_that_overlap_gives_what_each_does_alone(kind, rows, tuning):
    """A kernel that read or wrote too early would change some run's bits."""
    ops, random = Ops(OPS, tuning), np.random.default_rng(0)
    up, down = (weight_of(kind, jnp.bfloat16, random, *shape)[0] for shape in ((2, 1536, 1024), (1024, 1536)))
    x, gain = (jnp.asarray(random.normal(size=shape), jnp.bfloat16) for shape in ((rows, 1024), (1024,)))
    stages = (
        lambda x, h, up, _: (x, op_for(kind, ops)(h[None], up, gate=TANH_GELU)),
        lambda x, h, _, down: (x, op_for(kind, ops)(h, down, in_parts=True)[:, 0]),
        lambda x, h, *_: ops["add_norm"](x, h, Norm(gain, 1e-5)),
    )

    def chain(stages, *weights):
        return functools.reduce(lambda pair, stage: stage(*pair, *weights), stages * 12, (x, x))[1]

    weights = jax.device_put((up, down))
    want, joined = chain(tuple(map(jax.jit, stages)), *weights), jax.jit(functools.partial(chain, stages))
    assert np.isfinite(want).all()
    for _ in range(50):
        np.testing.assert_array_equal(joined(*weights), want)


@pytest.mark.parametrize(
    ("architecture", "rows", "outputs", "dtype", "kernels"),
    [
        ("sm_90", 4, 4096, jnp.bfloat16, 1),
        ("sm_90", 1, 4096, jnp.bfloat16, 0),
        ("sm_90", 12, 4096, jnp.bfloat16, 0),
        ("sm_90", 96, 4096, jnp.bfloat16, 0),
        ("sm_90", 4, 4100, jnp.bfloat16, 0),
        ("sm_90", 4, 4096, jnp.float32, 0),
        ("sm_80", 4, 4096, jnp.bfloat16, 0),
    ],
)
def test_where_the_kernel_is_chosen(architecture, rows, outputs, dtype, kernels, monkeypatch):
    op = Ops(OPS, Tuning.for_architecture(architecture))["dense"]
    types = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((1, rows, 2880), (outputs, 2880)))
    assert lower_for_hopper(monkeypatch, op, *types).count("@mosaic_gpu") == kernels

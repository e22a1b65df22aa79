"""The dense product, with and without a fused SiLU, against PyTorch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxserve.kernels.experts import SILU
from jaxserve.kernels.mosaic import dense_matmul
from jaxserve.kernels.ops import Need, Ops
from jaxserve.kernels.tuning import Tuning
from tests.kernels.harness import lower_for_hopper, relative_error


def check(op, rows, inputs, width, dtype, tolerance, gate=SILU):
    random = np.random.default_rng(rows)
    x = jnp.asarray(random.standard_normal((1, rows, inputs), np.float32), dtype)
    weight = jnp.asarray(2 * inputs**-0.5 * random.standard_normal((2, width, inputs), np.float32), dtype)
    wide, halves = (torch.tensor(np.asarray(array, np.float32)) for array in (x[0], weight))
    want = torch.nn.functional.silu(wide @ halves[0].T) * (wide @ halves[1].T)
    if gate is None:
        want, weight = wide @ halves.flatten(0, 1).T, weight.reshape(-1, inputs)
    got = jax.jit(functools.partial(op, gate=gate))(x, weight)
    assert (got.shape, got.dtype) == ((1, *want.shape), dtype)
    assert relative_error(got[0], want.numpy()) < tolerance


def test_reference():
    check(Ops()["dense"], 5, 24, 40, jnp.float32, 1e-5)


@pytest.mark.parametrize(
    ("rows", "inputs", "width", "programs"),
    [(8, 64, 96, 1), (72, 192, 512, 2), (136, 320, 224, 2), (256, 128, 11 * 112, 4), (1096, 64, 96, 8)],
    ids=["one step", "two turns", "a team with few rows in its second block", "teams with unequal turns", "two bands"],
)
@pytest.mark.parametrize("gate", [SILU, None], ids=["gated", "plain"])
@pytest.mark.quick_for(rows=[8, 136])
def test_kernel(rows, inputs, width, programs, gate, kernel_dtype):
    dtype, tile = kernel_dtype[0], {"programs": programs}
    assert not dense_matmul.declines("sm_90", jnp.zeros((rows, inputs), dtype), np.zeros((2, width, inputs)), tile)
    check(
        lambda x, weight, gate: dense_matmul.dense(x[0], weight, gate=gate, tile=tile)[None],
        rows,
        inputs,
        width,
        *kernel_dtype,
        gate,
    )


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [96, 128, 224, 256, 1536])
def test_at_llamas_size(rows, tuning):
    check(Ops(("dense",), tuning)["dense"], rows, 4096, 14_336, jnp.bfloat16, 1e-2)


@pytest.mark.parametrize(
    ("architecture", "rows", "inputs", "width", "dtype", "kernels"),
    [
        ("sm_90", 256, 4096, 14_336, jnp.bfloat16, 1),
        ("sm_90", 96, 8192, 28_672, jnp.float16, 1),
        ("sm_90", 224, 3072, 8192, jnp.bfloat16, 1),
        ("sm_90", 128, 3072, 8192, jnp.bfloat16, 0),  # Half of the GPU would have no job.
        ("sm_90", 8192, 4096, 14_336, jnp.bfloat16, 1),
        ("sm_90", 250, 4096, 14_336, jnp.bfloat16, 0),
        ("sm_90", 384, 4096, 14_336, jnp.bfloat16, 0),
        ("sm_90", 256, 4000, 14_336, jnp.bfloat16, 0),
        ("sm_90", 256, 4096, 14_344, jnp.bfloat16, 0),
        ("sm_90", 256, 4096, 14_336, jnp.float32, 0),
        ("sm_80", 256, 4096, 14_336, jnp.bfloat16, 0),
    ],
)
def test_where_the_kernel_is_chosen(architecture, rows, inputs, width, dtype, kernels, monkeypatch):
    ops = Ops(("dense",), Tuning.for_architecture(architecture))
    types = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((1, rows, inputs), (2, width, inputs)))
    assert (
        lower_for_hopper(monkeypatch, functools.partial(ops["dense"], gate=SILU), *types).count("@mosaic_gpu")
        == kernels
    )
    assert ops.report([Need.of("dense")]) == {"dense": "xla+mosaic" if architecture == "sm_90" else "xla"}

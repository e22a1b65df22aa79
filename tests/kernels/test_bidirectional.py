import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxserve.kernels import bidirectional, tuned
from jaxserve.kernels.ops import Need, Ops
from jaxserve.kernels.tuning import Tuning
from tests.kernels.harness import relative_error

SCALE = 0.17
CASES = [  # lengths, tokens, heads, head size
    ((1, 64, 65, 0, 2, 150, 1, 0), 384, 2, 64),
    ((130, 7, 23), 160, 3, 32),
    ((5,), 32, 1, 72),
    ((0, 0), 32, 1, 32),
]


def problem(lengths, tokens, heads, dim, dtype):
    """The op's arguments, with NaN in the padding, and PyTorch's answer in float64."""
    arrays = np.random.default_rng(0).normal(size=(3, tokens, heads, dim)).astype(dtype)
    arrays[:, sum(lengths) :] = np.nan
    want = np.zeros(arrays.shape[1:])
    for end, length in zip(np.cumsum(lengths), lengths, strict=True):
        q, k, v = torch.tensor(arrays[:, end - length : end].astype(np.float64)).transpose(1, 2)
        want[end - length : end] = torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=SCALE).transpose(
            0, 1
        )
    return (*arrays, np.array(lengths, np.int32)), want


def full_error(op, batch, tokens, heads, dim, dtype):
    (*arrays, _), want = problem((tokens,) * batch, batch * tokens, heads, dim, dtype)
    got = jax.jit(functools.partial(op, scale=SCALE))(*(array.reshape(batch, tokens, heads, dim) for array in arrays))
    return relative_error(got.reshape(want.shape), want)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_packed_reference_matches_pytorch(case):
    arguments, want = problem(*case, jnp.float32)
    assert (
        relative_error(jax.jit(functools.partial(bidirectional.packed_attention, scale=SCALE))(*arguments), want) < 1e-5
    )


@pytest.mark.parametrize("case", CASES, ids=str)
def test_packed_kernel_matches_pytorch(case, kernel_dtype, tuning):
    dtype, tolerance = kernel_dtype
    arguments, want = problem(*case, dtype)
    got = jax.jit(functools.partial(tuned.packed_attention, scale=SCALE, tuning=tuning))(*arguments)
    assert relative_error(got, want) < tolerance


@pytest.mark.parametrize(
    ("capability", "dim", "dtype"),
    [
        (90, 32, jnp.bfloat16),
        (90, 64, jnp.bfloat16),
        (80, 32, jnp.bfloat16),
        (80, 64, jnp.bfloat16),
        (80, 72, jnp.float32),
    ],
)
def test_packed_kernel_compiles(compile_for, capability, dim, dtype):
    op = functools.partial(tuned.packed_attention, scale=SCALE, tuning=Tuning.for_architecture(f"sm_{capability}"))
    q = jax.ShapeDtypeStruct((2048, 12, dim), dtype)
    [built] = compile_for(capability, op, q, q, q, jax.ShapeDtypeStruct((256,), jnp.int32))
    assert ("mma" in built.asm["ptx"]) == (dtype == jnp.bfloat16)  # Tensor cores, but never TF32.


def test_full_reference_matches_pytorch_a_few_heads_at_a_time(monkeypatch):
    monkeypatch.setattr(bidirectional, "_MOST_SCORES", 4 * 20**2)
    assert full_error(bidirectional.full_attention, 2, 20, 3, 8, jnp.float32) < 1e-5


def test_full_reference_and_its_gradient_fit_in_2_gb_at_gemmas_size():
    def value_and_gradients(q, k, v):
        out, pull_back = jax.vjp(functools.partial(bidirectional.full_attention, scale=SCALE), q, k, v)
        return out, pull_back(out)

    q = jax.ShapeDtypeStruct((2, 4096, 16, 72), jnp.float32)
    assert jax.jit(value_and_gradients).lower(q, q, q).compile().memory_analysis().temp_size_in_bytes < 2e9


def test_tuned_full_attention_keeps_float32_precision(kernel_dtype, tuning):
    assert full_error(functools.partial(tuned.full_attention, tuning=tuning), 2, 40, 2, 72, jnp.float32) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [729, 4096])
def test_cudnn_matches_pytorch(tokens, tuning):
    assert full_error(functools.partial(tuned.full_attention, tuning=tuning), 2, tokens, 2, 72, jnp.bfloat16) < 1e-2


@pytest.mark.parametrize(("value_bytes", "version"), [(2, "cudnn"), (4, "triton")])
def test_the_report_names_what_runs(value_bytes, version):
    needs = [Need.of("full_attention", head_dim=72, value_bytes=value_bytes)]
    assert Ops(("full_attention",)).report(needs) == {"full_attention": version}
    assert Ops().report(needs) == {"full_attention": "xla"}

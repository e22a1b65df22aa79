import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxserve.kernels import tuned
from jaxserve.kernels.attention import bidirectional
from jaxserve.kernels.ops import Need, Ops
from jaxserve.kernels.tuning import Tuning
from tests.kernels.harness import relative_error

SCALE = 0.17
CASES = [  # lengths, tokens, heads, head size, and then the reach and the bias's farthest offset
    ((1, 64, 65, 0, 2, 150, 1, 0), 384, 2, 64),
    ((130, 7, 23), 160, 3, 32),
    ((3, 290, 1), 320, 2, 32, 70, 9),
    ((5,), 32, 1, 72),
    ((0, 0), 32, 1, 32),
    ((5, 20), 32, 1, 32, 0),
    ((5, 140), 160, 2, 32, None, 91),
]


def problem(dtype, lengths, tokens, heads, dim, reach=None, farthest=0):
    """The op's arguments, with NaN in the padding, its keywords, and PyTorch's answer in float64."""
    random = np.random.default_rng(0)
    arrays = random.normal(size=(3, tokens, heads, dim)).astype(dtype)
    arrays[:, sum(lengths) :] = np.nan
    bias, want = random.normal(size=(heads, 2 * farthest + 1)).astype(np.float32), np.zeros(arrays.shape[1:])
    for end, length in zip(np.cumsum(lengths), lengths, strict=True):
        q, k, v = torch.tensor(arrays[:, end - length : end].astype(np.float64)).transpose(1, 2)
        offsets = np.arange(length) - np.arange(length)[:, None]
        added = bias[:, offsets.clip(-farthest, farthest) + farthest].astype(np.float64)
        mask = torch.tensor(np.where(abs(offsets) <= (tokens if reach is None else reach), added, -np.inf))
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=SCALE)
        want[end - length : end] = out.transpose(0, 1)
    keywords = {"scale": SCALE, "reach": reach, "bias": bias if farthest else None}
    return (*arrays, np.array(lengths, np.int32)), keywords, want


def full_error(op, batch, tokens, heads, dim, dtype):
    (*arrays, _), _, want = problem(dtype, (tokens,) * batch, batch * tokens, heads, dim)
    got = jax.jit(functools.partial(op, scale=SCALE))(*(array.reshape(batch, tokens, heads, dim) for array in arrays))
    return relative_error(got.reshape(want.shape), want)


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.quick_for(case=CASES[:3])
def test_packed_reference_matches_pytorch(case):
    arguments, keywords, want = problem(jnp.float32, *case)
    assert (
        relative_error(jax.jit(functools.partial(bidirectional.packed_attention, **keywords))(*arguments), want) < 1e-5
    )


@pytest.mark.parametrize("case", CASES, ids=str)
def test_packed_kernel_matches_pytorch(case, kernel_dtype, tuning):
    dtype, tolerance = kernel_dtype
    arguments, keywords, want = problem(dtype, *case)
    got = jax.jit(functools.partial(tuned.packed_attention, **keywords, tuning=tuning))(*arguments)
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
@pytest.mark.quick_for(capability=[90])
def test_packed_kernel_compiles(compile_for, capability, dim, dtype):
    op = functools.partial(tuned.packed_attention, scale=SCALE, tuning=Tuning.for_architecture(f"sm_{capability}"))
    q = jax.ShapeDtypeStruct((2048, 12, dim), dtype)
    [built] = compile_for(capability, op, q, q, q, jax.ShapeDtypeStruct((256,), jnp.int32))
    assert ("mma" in built.asm["ptx"]) == (dtype == jnp.bfloat16)  # Tensor cores, but never TF32.


@pytest.mark.slow
def test_packed_kernel_compiles_with_a_reach_and_a_bias(compile_for):
    def op(q, lengths, bias):
        tuning = Tuning.for_architecture("sm_90")
        return tuned.packed_attention(q, q, q, lengths, scale=SCALE, reach=64, bias=bias, tuning=tuning)

    types = ((2048, 12, 64), jnp.bfloat16), ((256,), jnp.int32), ((12, 183), jnp.float32)
    [built] = compile_for(90, op, *(jax.ShapeDtypeStruct(*each) for each in types))
    assert "mma" in built.asm["ptx"]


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

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxserve.kernels.attention.causal import Partial
from jaxserve.kernels.ops import Ops
from jaxserve.kernels.tuning import Tuning
from tests.kernels.batches import BATCHES, abstract_batch, paged_batch
from tests.kernels.harness import lower_for_hopper, relative_error

SCALE = 0.07
OPS = ("by_head", "absorbed_attention", "expanded_attention")
MOSAIC = {"kernel": "mosaic", "programs": 8}


def attend(q, k, v, first_position, end=None):
    """PyTorch in float64, for `[heads, tokens, dim]`: the result and log2 of the softmax's denominator."""
    q, k, v = (torch.tensor(np.asarray(array, np.float64)) for array in (q, k[:, :end], v[:, :end]))
    mask = torch.arange(k.shape[1]) <= first_position + torch.arange(q.shape[1])[:, None]
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, scale=SCALE)
    log_sum = (q @ k.mT * SCALE).masked_fill(~mask, -torch.inf).logsumexp(-1) / np.log(2)
    return out.transpose(0, 1).numpy(), log_sum.T.numpy()


@pytest.mark.parametrize("tuned", [(), OPS], ids=["reference", "kernel"])
@pytest.mark.parametrize(("tokens", "rank"), [(3, 512), (300, 40)])
def test_products_by_head(tokens, rank, tuned, kernel_dtype, tuning):
    (dtype, tolerance), random, op = kernel_dtype, np.random.default_rng(0), Ops(tuned, tuning)["by_head"]
    shapes = ((tokens, 3, 40), (tokens, 3, rank), (3, 72, rank))
    q, latents, weight = arrays = [random.normal(size=shape).astype(dtype) for shape in shapes]
    needed = np.isin(np.arange(tokens), [0, 2, 299])
    to_latent = jax.jit(functools.partial(op, rows=range(24), backwards=True))(q, weight, None)
    back = jax.jit(functools.partial(op, rows=range(24, 72), backwards=False))(latents, weight, needed)
    q, latents, weight = (array.astype(np.float64) for array in arrays)
    assert relative_error(to_latent, np.einsum("thd,hdr->thr", q[..., :24], weight[:, :24])) < tolerance
    assert relative_error(back[needed], np.einsum("thr,hdr->thd", latents[needed], weight[:, 24:])) < tolerance


def check_absorbed(ops, name, heads, rank, page_size, prefix_only, dtype, tolerance):
    random = np.random.default_rng(0)
    pool, batch, contexts = paged_batch(random, name, page_size, (rank + 64,), dtype)
    q = random.normal(size=(len(batch.addresses), heads, rank + 64)).astype(dtype)
    run = jax.jit(functools.partial(ops["absorbed_attention"], scale=SCALE, prefix_only=prefix_only))
    got = run(q[..., :rank], q[..., rank:], pool, batch)

    want, log_sums = np.zeros(got.out.shape), np.full(q.shape[:2], -1e4)
    for start, new, entries in contexts:
        if end := len(entries) - new * prefix_only:
            rows = slice(start, start + new)
            want[rows], log_sums[rows] = attend(
                q[rows].swapaxes(0, 1), entries[None], entries[None, :, :rank], len(entries) - new, end
            )
    undefined = prefix_only & (log_sums[..., None] == -1e4)
    assert relative_error(np.where(undefined, 0, got.out), want) < tolerance
    if prefix_only:
        np.testing.assert_allclose(np.maximum(got.log_sum, -1e4), log_sums, atol=1e-3)


ABSORBED = [  # batch, heads, rank, page size, prefix only
    ("one long decode", 16, 512, 64, False),
    ("uneven decodes", 128, 128, 16, False),
    ("short runs among decodes", 16, 128, 64, False),
    ("short runs among decodes", 5, 32, 1, False),
    ("mixed", 16, 64, 64, False),
    ("mixed", 16, 64, 24, True),
    ("prefill", 3, 32, 64, True),
    ("uneven decodes", 20, 128, 64, False),
]


@pytest.mark.parametrize("case", ABSORBED, ids=str)
@pytest.mark.quick_for(case=ABSORBED[3::2])
def test_absorbed_reference(case):
    check_absorbed(Ops(), *case, jnp.float32, 1e-5)


@pytest.mark.parametrize("case", ABSORBED, ids=str)
@pytest.mark.quick_for(case=ABSORBED[3::3])
def test_absorbed_triton(case, kernel_dtype, tuning):
    check_absorbed(Ops(OPS, replace(tuning, architecture="no Mosaic")), *case, *kernel_dtype)


@pytest.mark.parametrize(
    "case",
    [
        ("one long decode", 64, 512, 128, False),
        ("uneven decodes", 128, 128, 64, False),
        ("short runs among decodes", 64, 128, 64, True),
        ("uneven decodes", 16, 512, 64, False),
        ("short runs among decodes", 24, 128, 64, True),
    ],
    ids=str,
)
@pytest.mark.slow
def test_absorbed_mosaic(case, kernel_dtype, tuning):
    check_absorbed(Ops(OPS, tuning.with_tile("absorbed_attention.decode", **MOSAIC)), *case, *kernel_dtype)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "prefix_only"), [("short runs among decodes", False), ("mixed", True)])
def test_absorbed_at_deepseek_v3s_size(name, prefix_only, tuning):
    check_absorbed(Ops(OPS, tuning), name, 128, 512, 64, prefix_only, jnp.bfloat16, 1e-2)


def check_expanded(ops, name, dtype, tolerance, plain=128, value=128):
    """The prefix's part comes from the oracle, and the whole must match it."""
    random, heads, both = np.random.default_rng(0), 3, plain + value
    _, batch, contexts = paged_batch(random, name, 16, (heads * both + 64,), dtype)
    tokens = len(batch.addresses)
    q = random.normal(size=(tokens, heads, plain + 64)).astype(dtype)
    new_entries = np.full((tokens, heads * both + 64), np.nan)
    want, log_sums = np.zeros((tokens, heads, value)), np.full((tokens, heads), -1e30)
    prefix = np.full(want.shape, np.nan)
    for start, new, entries in contexts:
        rows, cached = slice(start, start + new), len(entries) - new
        kv = entries[:, :-64].reshape(-1, heads, both).swapaxes(0, 1)
        k, v = np.dstack((kv[..., :plain], np.tile(entries[:, -64:], (heads, 1, 1)))), kv[..., plain:]
        new_entries[rows], want[rows] = entries[cached:], attend(q[rows].swapaxes(0, 1), k, v, cached)[0]
        if cached:
            prefix[rows], log_sums[rows] = attend(q[rows].swapaxes(0, 1), k, v, cached, cached)
    kv, k_rope = new_entries[:, :-64].reshape(tokens, heads, both).astype(dtype), new_entries[:, -64:].astype(dtype)
    run = jax.jit(functools.partial(ops["expanded_attention"], scale=SCALE))
    so_far = Partial(prefix.astype(dtype), log_sums.astype(np.float32))
    assert relative_error(run(q[..., :plain], q[..., plain:], kv, k_rope, so_far, batch), want) < tolerance


@pytest.mark.parametrize("name", list(BATCHES)[2:5])
@pytest.mark.quick_for(name=["mixed"])
def test_expanded_reference(name):
    check_expanded(Ops(), name, jnp.float32, 1e-5)


@pytest.mark.parametrize("name", list(BATCHES)[2:5])
@pytest.mark.quick_for(name=["mixed"])
def test_expanded_triton(name, kernel_dtype, tuning):
    check_expanded(Ops(OPS, tuning), name, *kernel_dtype)


@pytest.mark.slow
def test_expanded_triton_at_glms_head_sizes(kernel_dtype, tuning):
    check_expanded(Ops(OPS, tuning), "mixed", *kernel_dtype, plain=192, value=256)


def absorbed_types(tokens, heads, page_size):
    shapes = ((tokens, heads, 512), (tokens, heads, 64), (100, page_size, 576))
    return *(jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes), abstract_batch(tokens)


@pytest.mark.parametrize(
    ("capability", "heads", "tokens"), [(90, 16, 8), (90, 16, 512), (90, 128, 8), (80, 16, 8), (80, 128, 512)]
)
@pytest.mark.slow
def test_absorbed_triton_compiles(compile_for, capability, heads, tokens):
    op = Ops(OPS, Tuning.for_architecture(f"sm_{capability}"))["absorbed_attention"]
    built = compile_for(
        capability, functools.partial(op, scale=SCALE, prefix_only=tokens > 8), *absorbed_types(tokens, heads, 16)
    )
    assert "mma" in built[0].asm["ptx"]


@pytest.mark.parametrize("capability", [90, 80])
@pytest.mark.parametrize(("plain", "value"), [(128, 128), (192, 256)])
@pytest.mark.quick_for(plain=[128])
def test_expanded_triton_compiles(compile_for, capability, plain, value):
    op = Ops(OPS, Tuning.for_architecture(f"sm_{capability}"))["expanded_attention"]
    *arrays, out = (
        jax.ShapeDtypeStruct((512, *shape), jnp.bfloat16)
        for shape in ((16, plain), (16, 64), (16, plain + value), (64,), (16, value))
    )
    prefix = Partial(out, jax.ShapeDtypeStruct((512, 16), jnp.float32))
    [built] = compile_for(capability, functools.partial(op, scale=SCALE), *arrays, prefix, abstract_batch(512))
    assert "mma" in built.asm["ptx"]


@pytest.mark.parametrize("prefix_only", [False, True])
@pytest.mark.parametrize("heads", [16, 128])
def test_absorbed_mosaic_lowers(heads, prefix_only, monkeypatch):
    op = Ops(OPS, Tuning.for_architecture("sm_90").with_tile("absorbed_attention.decode", **MOSAIC))[
        "absorbed_attention"
    ]
    assert "mosaic_gpu" in lower_for_hopper(
        monkeypatch, functools.partial(op, scale=SCALE, prefix_only=prefix_only), *absorbed_types(8, heads, 64)
    )

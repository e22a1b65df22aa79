import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from jaxserve.kernels.attention import causal
from jaxserve.kernels.attention.work_plan import plan_work
from jaxserve.kernels.ops import Ops
from jaxserve.kernels.tuned import paged_attention
from jaxserve.kernels.tuning import Tuning
from tests.kernels.batches import BATCHES, abstract_batch, paged_batch
from tests.kernels.harness import lower_for_hopper, relative_error

SCALE = 0.11
CASES = [  # batch, KV heads, group, head size, page size, window
    *((name, 2, 4, 128, 64, None) for name in BATCHES),
    ("uneven decodes", 3, 3, 64, 16, None),
    ("mixed", 1, 7, 64, 1, None),
    ("short runs among decodes", 2, 1, 96, 24, None),
    ("mixed", 1, 1, 96, 128, None),
    ("one long decode", 1, 2, 256, 64, 300),
    ("mixed", 1, 2, 256, 16, 40),
    ("short runs among decodes", 1, 20, 64, 64, 7),
    ("prefill", 1, 5, 128, 64, 1),
]


def problem(name, kv_heads, group, dim, page_size, window, dtype, image=1, sinks=None):
    """The kernel's arguments, and PyTorch's answer in float64. Each run of `image` new tokens sees all of itself."""
    random = np.random.default_rng(0)
    pool, batch, contexts = paged_batch(random, name, page_size, (kv_heads, 2, dim), dtype, window)
    q = jnp.asarray(random.normal(size=(len(batch.addresses), kv_heads, group, dim)), dtype)
    want, last_visible = np.zeros(q.shape), np.zeros(len(q), np.int32)
    for start, new, entries in contexts:
        last = np.minimum(np.arange(new) // image * image + image, new) - 1 + len(entries) - new
        last_visible[start : start + new] = last
        k, v = torch.tensor(entries).double().permute(2, 1, 0, 3)[:, :, None]
        queries = torch.tensor(np.asarray(q, np.float64)[start : start + new]).permute(1, 2, 0, 3)
        distance = torch.arange(len(entries) - new, len(entries))[:, None] - torch.arange(len(entries))
        mask = torch.tensor(np.arange(len(entries)) <= last[:, None]) & (distance < (window or len(entries)))
        if sinks is not None:  # One more key of zeros, whose score comes from the mask.
            k, v = (torch.nn.functional.pad(each, (0, 0, 0, 1)) for each in (k, v))
            scores = torch.where(mask, 0, -torch.inf).double().expand(kv_heads, group, -1, -1)
            mask = torch.cat((scores, torch.tensor(sinks)[..., None, None].expand(-1, -1, new, 1)), -1)
        out = torch.nn.functional.scaled_dot_product_attention(queries, k, v, mask, scale=SCALE)
        want[start : start + new] = out.permute(2, 0, 1, 3).numpy()
    return (q, pool, batch._replace(last_visible=last_visible if image > 1 else None)), want


@pytest.mark.parametrize("tuned", [(), ("paged_attention",)], ids=["reference", "kernel"])
@pytest.mark.parametrize(
    "case",
    [("mixed", 1, 2, 256, 64, 100), ("prefill", 2, 4, 64, 64, None), ("short runs among decodes", 1, 2, 64, 4, 9)],
    ids=str,
)
@pytest.mark.quick_for(case=[("short runs among decodes", 1, 2, 64, 4, 9)])
def test_attention_within_images(case, tuned, kernel_dtype, tuning):
    dtype, tolerance = kernel_dtype
    arguments, want = problem(*case, dtype, image=67)
    op = functools.partial(Ops(tuned, tuning)["paged_attention"], scale=SCALE, window=case[-1])
    assert relative_error(jax.jit(op)(*arguments), want) < tolerance


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.quick_for(case=CASES[len(BATCHES) :: 2])
def test_reference_matches_pytorch(case):
    arguments, want = problem(*case, jnp.float32)
    got = jax.jit(functools.partial(causal.paged_attention, scale=SCALE, window=case[-1]))(*arguments)
    assert relative_error(got, want) < 1e-5


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.quick_for(case=CASES[len(BATCHES) :: 2])
def test_kernel_matches_pytorch(case, kernel_dtype, tuning):
    dtype, tolerance = kernel_dtype
    arguments, want = problem(*case, dtype)
    got = jax.jit(functools.partial(paged_attention, scale=SCALE, window=case[-1], tuning=tuning))(*arguments)
    assert relative_error(got, want) < tolerance


@pytest.mark.parametrize("name", ["uneven decodes", "mixed"])
def test_kernel_keeps_float32_precision(name, kernel_dtype, tuning):
    arguments, want = problem(name, 1, 3, 64, 16, None, jnp.float32)
    assert (
        relative_error(jax.jit(functools.partial(paged_attention, scale=SCALE, tuning=tuning))(*arguments), want) < 1e-5
    )


@pytest.mark.parametrize("long_rows", [(), (11,), (0, 4, 11)], ids=str)
@pytest.mark.slow
def test_only_split_rows_are_merged(long_rows, kernel_dtype, tuning, monkeypatch):
    """The merge has four places for twelve rows."""
    dtype, tolerance = kernel_dtype
    monkeypatch.setitem(BATCHES, "skewed", ([(1, 640 if row in long_rows else 5) for row in range(12)], 12, 12))
    arguments, want = problem("skewed", 1, 16, 16, 16, None, dtype)
    plan = plan_work(arguments[2], 12, 1, 16, 8)
    assert len(plan.tiles) == 4 and tuple(plan.tiles[plan.tiles[:, 3] > 1, 0]) == long_rows
    own = tuning.with_tile("paged_attention.decode", block_m=16, block_n=16, warps=4, stages=2, programs=8)
    got = jax.jit(functools.partial(paged_attention, scale=SCALE, tuning=own))(*arguments)
    assert relative_error(got, want) < tolerance


def on_mosaic(tuning):
    own = tuning.with_tile("paged_attention.prefill", kernel="mosaic", programs=3)
    return functools.partial(paged_attention, scale=SCALE, tuning=own)


@pytest.mark.parametrize("case", [("chunks across tiles", 1, 2, 128, 64), ("mixed", 2, 2, 64, 128)], ids=str)
@pytest.mark.slow
def test_mosaic_prefill_matches_pytorch(case, kernel_dtype, tuning):
    dtype, tolerance = kernel_dtype
    arguments, want = problem(*case, None, dtype)
    assert relative_error(jax.jit(on_mosaic(tuning))(*arguments), want) < tolerance


@pytest.mark.parametrize(
    ("kernel", "case"),
    [
        ("xla", ("mixed", 2, 3, 64, 16, 40)),
        ("triton", ("uneven decodes", 2, 3, 64, 16, None)),
        ("triton", ("mixed", 2, 2, 64, 64, 40)),
        ("mosaic", ("mixed", 2, 2, 64, 64, None)),
    ],
    ids=str,
)
@pytest.mark.quick_for(kernel=["xla", "triton"])
def test_a_sink_counts_once_however_the_keys_are_split(kernel, case, kernel_dtype, tuning):
    (dtype, tolerance), sinks = kernel_dtype, np.random.default_rng(1).normal(5, 2, case[1:3]).astype(np.float32)
    arguments, want = problem(*case, dtype, sinks=sinks)
    ops = Ops(("paged_attention",) * (kernel == "triton"), tuning)
    op = on_mosaic(tuning) if kernel == "mosaic" else functools.partial(ops["paged_attention"], scale=SCALE)
    assert relative_error(jax.jit(functools.partial(op, window=case[-1]))(*arguments, sinks=sinks), want) < tolerance


@pytest.mark.slow
def test_mosaic_prefill_keeps_nan_within_its_request(kernel_dtype, tuning):
    dtype, tolerance = kernel_dtype
    (q, pool, batch), want = problem("mixed", 1, 1, 64, 64, None, dtype)
    pool = pool.at[batch.page_table[batch.table_rows[1], 0]].set(np.nan)
    got = np.asarray(jax.jit(on_mosaic(tuning))(q, pool, batch), np.float32)
    assert np.isnan(got[1:71]).all() and relative_error(got[71:], want[71:]) < tolerance


@pytest.mark.parametrize(("dim", "sinks"), [(64, np.ones((8, 4), np.float32)), (128, None)], ids=["64", "128"])
def test_mosaic_prefill_lowers(dim, sinks, monkeypatch):
    types = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((512, 8, 4, dim), (6000, 64, 8, 2, dim)))
    op = functools.partial(on_mosaic(Tuning.for_architecture("sm_90")), sinks=sinks)
    assert "mosaic_gpu" in lower_for_hopper(monkeypatch, op, *types, abstract_batch(512))


@pytest.mark.gpu
def test_kernel_reaches_past_2_to_the_31_values(tuning):
    (q, pool, batch), want = problem("mixed", 2, 4, 128, 64, None, jnp.bfloat16)
    skipped = 2**31 // pool[0].size + 1
    big = jnp.concatenate((jnp.zeros((skipped, *pool.shape[1:]), pool.dtype), pool))
    got = jax.jit(functools.partial(paged_attention, scale=SCALE, tuning=tuning))(
        q, big, batch._replace(page_table=batch.page_table + skipped)
    )
    assert relative_error(got, want) < 1e-2


@pytest.mark.parametrize("tokens", [8, 512], ids=["decode", "prefill"])
@pytest.mark.parametrize(
    ("capability", "dim", "window", "dtype"),
    [
        (90, 64, None, jnp.bfloat16),
        (90, 96, None, jnp.bfloat16),
        (90, 128, None, jnp.bfloat16),
        (90, 256, 1024, jnp.bfloat16),
        (90, 128, None, jnp.float32),
        (90, 512, None, jnp.bfloat16),
        (80, 128, None, jnp.bfloat16),
        (80, 512, None, jnp.bfloat16),
    ],
)
@pytest.mark.slow
def test_kernel_compiles(compile_for, capability, dim, window, dtype, tokens):
    tuning = Tuning.for_architecture(f"sm_{capability}")
    sinks = np.ones((8, 4), np.float32) if dim == 96 else None
    built = compile_for(
        capability,
        functools.partial(paged_attention, scale=SCALE, window=window, sinks=sinks, tuning=tuning),
        jax.ShapeDtypeStruct((tokens, 8, 4, dim), dtype),
        jax.ShapeDtypeStruct((100, 64, 8, 2, dim), dtype),
        abstract_batch(tokens),
    )
    assert ("mma" in built[0].asm["ptx"]) == (dtype == jnp.bfloat16)  # Tensor cores, but never TF32.

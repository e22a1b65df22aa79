"""The choice of tokens and sparse MLA, by reference and by kernel, against NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from jaxserve.kernels import tuned
from jaxserve.kernels.attention import sparse
from jaxserve.kernels.paged import PagedBatch
from jaxserve.kernels.triton import sparse as triton_sparse
from jaxserve.kernels.tuning import Tuning
from tests.kernels.harness import relative_error

PAGE, TOP_K, TOKENS = 8, 70, 8
COUNTS, LENGTHS = np.array([3, 1, 2, 0]), np.array([72, 600, 2, 0])


def check(select, attend, dtype, tolerance):
    """Small whole numbers make the scores exact, with many ties and negative ones. Unused entries are NaN."""
    random = np.random.default_rng(0)
    table = random.permutation(np.arange(1, 301)).reshape(4, 75).astype(np.int32)
    keys, latents = np.full((301 * PAGE, 16), np.nan), np.full((301 * PAGE, 48), np.nan)
    places = [(table[row, :, None] * PAGE + np.arange(PAGE)).ravel()[:length] for row, length in enumerate(LENGTHS)]
    for own in places:
        keys[own], latents[own] = random.integers(-1, 2, (len(own), 16)), random.normal(size=(len(own), 48))
    q, gains = random.integers(-1, 2, (TOKENS, 3, 16)), random.integers(-3, 2, (TOKENS, 3)).astype(np.float32)
    gains[3] = (-1, -2, -1)  # Its best are all 0, of either sign.
    batch = PagedBatch(*(np.asarray(a, np.int32) for a in (COUNTS, LENGTHS, range(4), table, [0] * TOKENS)))
    got = np.asarray(select(q.astype(dtype), gains, keys.reshape(-1, PAGE, 16).astype(dtype), batch, top_k=TOP_K))

    queries, latents = random.normal(size=(TOKENS, 5, 48)).astype(dtype), latents.astype(dtype)
    want, visible = (
        np.zeros((TOKENS, 5, 32)),
        [places[r][: LENGTHS[r] - n] for r in range(4) for n in range(COUNTS[r])[::-1]],
    )
    for token, own in enumerate(visible):
        best = own[np.argsort(-gains[token] @ np.maximum(q[token] @ keys[own].T, 0), stable=True)[:TOP_K]]
        assert sorted(got[token, : len(best)]) == sorted(best) and (got[token, len(best) :] == sparse.NONE).all()
        entries = latents[best].astype(float)
        want[token] = scipy.special.softmax(queries[token].astype(float) @ entries.T * 0.2, 1) @ entries[:, :32]
    assert (got[len(visible) :] == sparse.NONE).all()
    mixed = attend(queries[..., :32], queries[..., 32:], latents.reshape(-1, PAGE, 48), got, scale=0.2)
    assert relative_error(mixed, want) < tolerance


def test_the_references():
    ops = jax.jit(sparse.select_tokens, static_argnames="top_k"), jax.jit(sparse.sparse_attention)
    check(*ops, np.float32, 1e-5)


@pytest.mark.parametrize(("programs", "block"), [(0, 64), (99, 128)], ids=["whole", "split"])
def test_the_kernels(kernel_dtype, tuning, monkeypatch, programs, block):
    tuning = tuning.with_tile("sparse_attention", block_m=16, block_n=16, warps=4, stages=2, programs=programs)
    monkeypatch.setattr(triton_sparse, "_SCORES_AT_ONCE", 3 * 75 * PAGE)
    blocks = {"select_block": block, "select_wide": 2 * block}
    tuning = tuning.with_tile("select_tokens", **tuning.tile("select_tokens", value_bytes=2) | blocks)
    ops = (functools.partial(op, tuning=tuning) for op in (tuned.select_tokens, tuned.sparse_attention))
    check(*ops, *kernel_dtype)


@pytest.mark.gpu
def test_the_kernels_match_the_references_at_deepseeks_sizes(tuning):
    random, lengths = np.random.default_rng(0), np.array([65_536, 40_001, 2050, 70], np.int32)
    table = random.permutation(4096).reshape(4, -1).astype(np.int32)
    batch = PagedBatch(np.ones(4, np.int32), lengths, np.arange(4, dtype=np.int32), table, 0 * lengths)
    q, keys = (random.integers(-2, 3, (size, 64, 128), np.int8).astype(jnp.bfloat16) for size in (4, 4096))
    index = q, random.integers(-3, 4, (4, 64)).astype(np.float32), keys, batch
    chosen = jax.jit(functools.partial(tuned.select_tokens, top_k=2048, tuning=tuning))(*index)
    want = jax.jit(functools.partial(sparse.select_tokens, top_k=2048))(*index)
    np.testing.assert_array_equal(np.sort(chosen), np.sort(want))
    shapes = (4, 128, 512), (4, 128, 64), (4096, 64, 576)
    arrays = [jax.random.normal(jax.random.key(shape[2]), shape, jnp.bfloat16) for shape in shapes]
    got = jax.jit(functools.partial(tuned.sparse_attention, scale=0.1, tuning=tuning))(*arrays, chosen)
    assert relative_error(got, jax.jit(functools.partial(sparse.sparse_attention, scale=0.1))(*arrays, chosen)) < 1e-2


@pytest.mark.parametrize(("capability", "dtype"), [(90, jnp.bfloat16), (80, jnp.bfloat16), (80, jnp.float32)])
@pytest.mark.slow
def test_the_kernels_compile_at_deepseeks_sizes(capability, dtype, compile_for):
    like, tuning = jax.ShapeDtypeStruct, Tuning.for_architecture(f"sm_{capability}")
    batch = PagedBatch(*[like((16,), jnp.int32)] * 3, like((17, 2560), jnp.int32), like((256,), jnp.int32))

    def both(q, gains, keys, batch, *arrays):
        addresses = tuned.select_tokens(q, gains, keys, batch, top_k=2048, tuning=tuning)
        return tuned.sparse_attention(*arrays, addresses, scale=0.1, tuning=tuning)

    index = like((256, 64, 128), dtype), like((256, 64), jnp.float32), like((99, 64, 128), dtype)
    arrays = like((256, 128, 512), dtype), like((256, 128, 64), dtype), like((99, 64, 576), dtype)
    assert len(compile_for(capability, both, *index, batch, *arrays)) == 3

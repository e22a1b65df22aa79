import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from transformers.models.llama.modeling_llama import rotate_half

from jaxserve.kernels.ops import Ops
from jaxserve.kernels.paged import PagedBatch
from jaxserve.kernels.store import Norm, Rotation
from tests.kernels.harness import relative_error

TOKENS, PAGES, PAGE_SIZE = 5, 4, 3
VERSIONS = pytest.mark.parametrize(
    "tuned", [(), ("store_heads", "store_latents", "add_norm")], ids=["reference", "kernel"]
)


def problem(dtype, pairs, entry, *shapes):
    """The arrays of these shapes, the rotation, a pool of other values, and a batch that scatters the tokens."""
    random = np.random.default_rng(0)
    *arrays, pool = (random.normal(size=shape).astype(dtype) for shape in (*shapes, (PAGES, PAGE_SIZE, *entry)))
    addresses = random.permutation(PAGES * PAGE_SIZE)[:TOKENS].astype(np.int32)
    rotation = Rotation(*random.normal(size=(2, TOKENS, pairs)).astype(np.float32))
    return *arrays, rotation, pool, PagedBatch(None, None, None, None, addresses)


def rotated(x, rotation, interleaved):
    """As transformers does it, for `[tokens, ..., dim]`."""
    x, size = torch.tensor(x.astype(np.float64)), 2 * rotation.cos.shape[1]
    cos, sin = (torch.tensor(np.tile(table, 2)).reshape(TOKENS, *[1] * (x.ndim - 2), size) for table in rotation)
    turned = x[..., :size].unflatten(-1, (-1, 2)).mT.flatten(-2) if interleaved else x[..., :size]
    return torch.cat((turned * cos + rotate_half(turned) * sin, x[..., size:]), -1).numpy()


def assert_stored(got, before, entries, batch, tolerance):
    got, before = (np.array(pool, np.float32).reshape(-1, *entries.shape[1:]) for pool in (got, before))
    assert relative_error(got[batch.addresses], entries) < tolerance
    np.testing.assert_array_equal(*(np.delete(pool, batch.addresses, 0) for pool in (got, before)))


@VERSIONS
@pytest.mark.parametrize(
    ("kv_heads", "group", "dim", "pairs", "interleaved"),
    [(8, 4, 128, 64, False), (7, 1, 96, 48, False), (1, 3, 128, 48, False), (2, 9, 24, 5, True)],
)
def test_heads_are_rotated_and_stored(kv_heads, group, dim, pairs, interleaved, tuned, kernel_dtype, tuning):
    dtype, tolerance = kernel_dtype
    qkv, rotation, pool, batch = problem(dtype, pairs, (kv_heads, 2, dim), (TOKENS, kv_heads, group + 2, dim))
    op = functools.partial(Ops(tuned, tuning)["store_heads"], interleaved=interleaved)
    q, stored = jax.jit(op)(qkv, rotation, pool, batch)
    want = rotated(qkv, rotation, interleaved)
    assert relative_error(q, want[:, :, :group]) < tolerance
    assert_stored(stored, pool, np.stack((want[:, :, group], qkv[:, :, -1].astype(np.float64)), 2), batch, tolerance)


@VERSIONS
@pytest.mark.parametrize(("dim", "pairs", "interleaved", "offset"), [(128, 64, False, 0.0), (24, 5, True, 1.0)])
def test_heads_are_normalised_before_the_rotation(dim, pairs, interleaved, offset, tuned, kernel_dtype, tuning):
    dtype, tolerance = kernel_dtype
    qkv, gains, rotation, pool, batch = problem(dtype, pairs, (3, 2, dim), (TOKENS, 3, 4, dim), (2, dim))
    op = functools.partial(Ops(tuned, tuning)["store_heads"], interleaved=interleaved)
    q, stored = jax.jit(op)(qkv, rotation, pool, batch, norms=tuple(Norm(gain, 0.3, offset) for gain in gains))
    wide = qkv.astype(np.float64)
    normed = torch.rms_norm(torch.tensor(wide), [dim], None, 0.3).numpy() * (gains[[0, 0, 1, 1]].astype(float) + offset)
    want = rotated(normed, rotation, interleaved)
    assert relative_error(q, want[:, :, :2]) < tolerance
    assert_stored(stored, pool, np.stack((want[:, :, 2], wide[:, :, 3]), 2), batch, tolerance)


@VERSIONS
@pytest.mark.parametrize(("heads", "rank", "pairs", "interleaved"), [(16, 512, 32, True), (21, 32, 8, False)])
def test_latents_are_normalised_rotated_and_stored(heads, rank, pairs, interleaved, tuned, kernel_dtype, tuning):
    (dtype, tolerance), size = kernel_dtype, rank + 2 * pairs
    arguments = problem(dtype, pairs, (size,), (TOKENS, heads, 48 + 2 * pairs), (TOKENS, size), (rank,))
    q, entry, weight, rotation, pool, batch = arguments
    op = functools.partial(Ops(tuned, tuning)["store_latents"], eps=0.3, interleaved=interleaved)
    *parts, stored = jax.jit(op)(*arguments)
    latent, gain = (torch.tensor(array.astype(np.float64)) for array in (entry[:, :rank], weight))
    q_rope, k_rope = (rotated(x[..., -2 * pairs :], rotation, interleaved) for x in (q, entry))
    want = q_rope, torch.rms_norm(latent, [rank], gain, 0.3).numpy(), k_rope
    assert max(map(relative_error, parts, want)) < tolerance
    assert_stored(stored, pool, np.hstack(want[1:]), batch, tolerance)


@VERSIONS
@pytest.mark.parametrize(("parts", "size", "offset"), [(1, 128, 0.0), (3, 1536, 1.0), (2, 200, 0.0)])
def test_parts_join_the_stream_which_is_normalised(parts, size, offset, tuned, kernel_dtype, tuning):
    (dtype, tolerance), random = kernel_dtype, np.random.default_rng(0)
    rows, gain = (random.normal(size=shape).astype(dtype) for shape in ((1 + parts, 3, size), (size,)))
    joined, normed = jax.jit(Ops(tuned, tuning)["add_norm"])(rows[0], rows[1:], Norm(gain, 0.3, offset))
    want = torch.tensor(rows.astype(np.float64)).sum(0)
    assert relative_error(joined, want) < tolerance
    assert (
        relative_error(normed, torch.rms_norm(want, [size], torch.tensor(gain.astype(float) + offset), 0.3)) < tolerance
    )


@pytest.mark.gpu
def test_a_store_reaches_past_2_to_the_31_values(tuning):
    qkv, rotation, pool, batch = problem(jnp.bfloat16, 64, (8, 2, 128), (TOKENS, 8, 6, 128))
    skipped = 2**31 // pool[0].size + 1
    op = jax.jit(functools.partial(Ops(("store_heads",), tuning)["store_heads"], interleaved=False), donate_argnums=2)
    big = jnp.pad(pool, ((skipped, 0), *[(0, 0)] * 4))
    far = op(qkv, rotation, big, batch._replace(addresses=batch.addresses + skipped * PAGE_SIZE))[1]
    np.testing.assert_array_equal(far[skipped:], op(qkv, rotation, jnp.asarray(pool), batch)[1])

"""Rotation and the cache write in one launch. See `jaxserve.kernels.store`. A program takes some heads of one token."""

import jax
import triton
import triton.language as tl
from jaxtyping import Array

from jaxserve.kernels.paged import PagedBatch
from jaxserve.kernels.store import Norm, Rotation
from jaxserve.kernels.triton import launch

_ROWS = 16


@triton.jit
def _load_pairs(heads, live, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr):
    """The first and the second of each pair. `heads` is a column of pointers."""
    if INTERLEAVED:
        dims = tl.arange(0, 2 * BLOCK)[None, :]
        a, b = tl.split(tl.load(heads + dims, live & (dims < 2 * PAIRS), 0.0).reshape(heads.shape[0], BLOCK, 2))
    else:
        pairs = tl.arange(0, BLOCK)[None, :]
        a = tl.load(heads + pairs, live & (pairs < PAIRS), 0.0)
        b = tl.load(heads + PAIRS + pairs, live & (pairs < PAIRS), 0.0)
    return a, b


@triton.jit
def _rotated(a, b, cos, sin, PAIRS: tl.constexpr):
    pairs = tl.arange(0, a.shape[1])[None, :]
    place = tl.program_id(0) * PAIRS + pairs
    cos, sin = tl.load(cos + place, pairs < PAIRS, 0.0), tl.load(sin + place, pairs < PAIRS, 0.0)
    return (a * cos - b * sin).to(a.dtype), (b * cos + a * sin).to(a.dtype)


@triton.jit
def _squares(x):
    return tl.sum(x.to(tl.float32) * x.to(tl.float32), 1)[:, None]


@triton.jit
def _scaled(x, scale, weight, OFFSET: tl.constexpr):
    return (x.to(tl.float32) * scale * (weight.to(tl.float32) + OFFSET)).to(x.dtype)


@triton.jit
def _store_halves(heads, live, a, b, PAIRS: tl.constexpr):
    pairs = tl.arange(0, a.shape[1])[None, :]
    tl.store(heads + pairs, a, live & (pairs < PAIRS))
    tl.store(heads + PAIRS + pairs, b, live & (pairs < PAIRS))


@triton.jit
def store_heads_kernel(
    qkv,
    cos,
    sin,
    addresses,
    query_norm,
    key_norm,
    pool,
    q,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    PAIRS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    NORMS: tl.constexpr,
    EPS: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):
    token, rows = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    head, role = rows // (GROUP + 2), rows % (GROUP + 2)
    source = qkv + (token * (KV_HEADS * (GROUP + 2)) + rows) * DIM
    stored = pool + ((tl.load(addresses + token).to(tl.int64) * KV_HEADS + head) * 2 + role - GROUP) * DIM
    asked = q + ((token * KV_HEADS + head) * GROUP + role) * DIM
    is_query, is_entry = (head < KV_HEADS) & (role < GROUP), (head < KV_HEADS) & (role >= GROUP)

    turns, dims = (head < KV_HEADS) & (role <= GROUP), tl.arange(0, BLOCK_DIM)[None, :]
    copied = (dims < DIM) & ((role > GROUP) | (dims >= 2 * PAIRS))
    plain = tl.load(source + dims, copied & (head < KV_HEADS), 0.0)
    a, b = _load_pairs(source, turns, PAIRS, INTERLEAVED, BLOCK_PAIRS)
    if NORMS:
        weight = tl.where(role < GROUP, query_norm + 0 * role, key_norm + 0 * role)
        first, second = _load_pairs(weight, turns, PAIRS, INTERLEAVED, BLOCK_PAIRS)
        squares = _squares(a) + _squares(b)
        if DIM > 2 * PAIRS:
            squares += _squares(plain)
        scale = tl.rsqrt(squares / DIM + EPS)
        a, b = _scaled(a, scale, first, OFFSET), _scaled(b, scale, second, OFFSET)
        if DIM > 2 * PAIRS:
            plain = tl.where(turns, _scaled(plain, scale, tl.load(weight + dims, dims < DIM, 0.0), OFFSET), plain)
    a, b = _rotated(a, b, cos, sin, PAIRS)
    _store_halves(asked, is_query, a, b, PAIRS)
    _store_halves(stored, is_entry & turns, a, b, PAIRS)
    tl.store(stored + dims, plain, copied & is_entry)
    if DIM > 2 * PAIRS:
        tl.store(asked + dims, plain, copied & is_query)


def store_heads(
    qkv: Array,
    rotation: Rotation,
    pool: Array,
    batch: PagedBatch,
    *,
    norms: tuple[Norm, Norm] | None = None,
    interleaved: bool,
) -> tuple[Array, Array]:
    tokens, kv_heads, roles, dim = qkv.shape
    pairs, rows = rotation.cos.shape[1], min(_ROWS, triton.next_power_of_2(kv_heads * roles))
    query_norm, key_norm = norms or (Norm(qkv, 0.0),) * 2
    pool, q = launch.launch(
        store_heads_kernel,
        (qkv, *rotation, batch.addresses, query_norm.weight, key_norm.weight),
        updated=(pool,),
        outputs=(jax.ShapeDtypeStruct((tokens, kv_heads, roles - 2, dim), qkv.dtype),),
        grid=(tokens, triton.cdiv(kv_heads * roles, rows)),
        KV_HEADS=kv_heads,
        GROUP=roles - 2,
        DIM=dim,
        PAIRS=pairs,
        INTERLEAVED=interleaved,
        NORMS=norms is not None,
        EPS=query_norm.eps,
        OFFSET=query_norm.offset,
        BLOCK_ROWS=rows,
        BLOCK_PAIRS=triton.next_power_of_2(pairs),
        BLOCK_DIM=triton.next_power_of_2(dim),
    )
    return q, pool


@triton.jit
def store_latents_kernel(
    q,
    entry,
    weight,
    cos,
    sin,
    addresses,
    pool,
    q_rope,
    latents,
    k_rope,
    HEADS: tl.constexpr,
    PLAIN: tl.constexpr,
    RANK: tl.constexpr,
    PAIRS: tl.constexpr,
    EPS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
):
    """The first program of a token takes its entry, and the others its queries."""
    token = tl.program_id(0).to(tl.int64)
    if tl.program_id(1) == 0:
        source, ranks = entry + token * (RANK + 2 * PAIRS), tl.arange(0, RANK)
        stored, one = pool + tl.load(addresses + token).to(tl.int64) * (RANK + 2 * PAIRS), tl.zeros([1, 1], tl.int32)
        wide, gain = tl.load(source + ranks).to(tl.float32), tl.load(weight + ranks).to(tl.float32)
        first, second = _load_pairs(source + RANK + one, one == 0, PAIRS, INTERLEAVED, PAIRS)
        first, second = _rotated(first, second, cos, sin, PAIRS)
        latent = (wide * tl.rsqrt(tl.sum(wide * wide) / RANK + EPS) * gain).to(first.dtype)
        tl.store(latents + token * RANK + ranks, latent)
        tl.store(stored + ranks, latent)
        _store_halves(k_rope + token * (2 * PAIRS) + one, one == 0, first, second, PAIRS)
        _store_halves(stored + RANK + one, one == 0, first, second, PAIRS)
    else:
        heads = (tl.program_id(1) - 1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
        rows = token * HEADS + heads
        a, b = _load_pairs(q + rows * (PLAIN + 2 * PAIRS) + PLAIN, heads < HEADS, PAIRS, INTERLEAVED, PAIRS)
        a, b = _rotated(a, b, cos, sin, PAIRS)
        _store_halves(q_rope + rows * (2 * PAIRS), heads < HEADS, a, b, PAIRS)


def store_latents(
    q: Array,
    entry: Array,
    weight: Array,
    rotation: Rotation,
    pool: Array,
    batch: PagedBatch,
    *,
    eps: float,
    interleaved: bool,
) -> tuple[Array, Array, Array, Array]:
    (tokens, heads, dim), rank, pairs = q.shape, len(weight), rotation.cos.shape[1]
    rows, shapes = min(_ROWS, triton.next_power_of_2(heads)), ((heads, 2 * pairs), (rank,), (2 * pairs,))
    pool, q_rope, latents, k_rope = launch.launch(
        store_latents_kernel,
        (q, entry, weight, *rotation, batch.addresses),
        updated=(pool,),
        outputs=[jax.ShapeDtypeStruct((tokens, *shape), q.dtype) for shape in shapes],
        grid=(tokens, 1 + triton.cdiv(heads, rows)),
        warps=2,
        HEADS=heads,
        PLAIN=dim - 2 * pairs,
        RANK=rank,
        PAIRS=pairs,
        EPS=eps,
        INTERLEAVED=interleaved,
        BLOCK_ROWS=rows,
    )
    return q_rope, latents, k_rope, pool

"""Causal attention within whole sequences, whose weights are never stored. See `causal.sequence_attention`.

The gradient computes them again from each softmax's denominator, once for the queries and once for the keys and values.
The kernels take `[batch, tokens, heads, dim]`, with all padding at the end and whole blocks on every axis.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jaxtyping import Array

from jaxserve.kernels.triton import launch
from jaxserve.kernels.triton.splits import NO_SCORE, accumulate

_LOG2_E = math.log2(math.e)


class _Settings(NamedTuple):
    scale: float
    window: int
    """The sequence's length, if it has none."""
    long: int
    short: int
    """A program holds a long block of tokens, and goes through short ones."""
    warps: int
    stages: int


@triton.jit
def _rows(tokens, head, TOKENS: tl.constexpr, HEADS: tl.constexpr):
    return (tl.program_id(2).to(tl.int64) * TOKENS + tokens) * HEADS + head


@triton.jit
def _cells(array, rows, DIM: tl.constexpr):
    return array + rows[:, None] * DIM + tl.arange(0, DIM)[None, :]


@triton.jit
def _masked(scores, queries, keys, WINDOW: tl.constexpr):
    return tl.where((keys <= queries) & (keys > queries - WINDOW), scores, float("-inf"))


@triton.jit
def sequence_attention_kernel(
    q,
    k,
    v,
    sinks,
    out,
    log_sums,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    VALUE: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    LONG: tl.constexpr,
    SHORT: tl.constexpr,
):
    head, first = tl.program_id(0), TOKENS - (1 + tl.program_id(1)) * LONG  # The last have the most keys.
    tokens = first + tl.arange(0, LONG)
    rows = _rows(tokens, head, TOKENS, HEADS)
    queries = tl.load(_cells(q, rows, DIM))
    top = tl.maximum(tl.zeros([LONG], tl.float32) + tl.load(sinks + head), NO_SCORE)
    total, acc = tl.full([LONG], 1.0, tl.float32), tl.zeros([LONG, VALUE], tl.float32)
    for key in range(tl.maximum(first + 1 - WINDOW, 0) // SHORT * SHORT, first + LONG, SHORT):
        keys = key + tl.arange(0, SHORT)
        theirs = _rows(keys, head // GROUP, TOKENS, HEADS // GROUP)
        scores = tl.dot(queries, tl.trans(tl.load(_cells(k, theirs, DIM))))
        scores = _masked(scores, tokens[:, None], keys[None, :], WINDOW)
        top, total, acc = accumulate(scores, tl.load(_cells(v, theirs, VALUE)), top, total, acc, SCALE, "tf32")
    tl.store(_cells(out, rows, VALUE), acc / total[:, None])
    tl.store(log_sums + rows, top + tl.log2(total))


@triton.jit
def query_gradient_kernel(
    q,
    k,
    v,
    d_out,
    log_sums,
    means,
    d_q,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    VALUE: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    LONG: tl.constexpr,
    SHORT: tl.constexpr,
):
    head, first = tl.program_id(0), TOKENS - (1 + tl.program_id(1)) * LONG
    tokens = first + tl.arange(0, LONG)
    rows = _rows(tokens, head, TOKENS, HEADS)
    queries, given = tl.load(_cells(q, rows, DIM)), tl.load(_cells(d_out, rows, VALUE))
    log_sum, mean = tl.load(log_sums + rows)[:, None], tl.load(means + rows)[:, None]
    acc = tl.zeros([LONG, DIM], tl.float32)
    for key in range(tl.maximum(first + 1 - WINDOW, 0) // SHORT * SHORT, first + LONG, SHORT):
        keys = key + tl.arange(0, SHORT)
        theirs = _rows(keys, head // GROUP, TOKENS, HEADS // GROUP)
        block = tl.load(_cells(k, theirs, DIM))
        scores = _masked(tl.dot(queries, tl.trans(block)), tokens[:, None], keys[None, :], WINDOW)
        d_weights = tl.dot(given, tl.trans(tl.load(_cells(v, theirs, VALUE))))
        acc = tl.dot((tl.exp2(scores * SCALE - log_sum) * (d_weights - mean)).to(block.dtype), block, acc)
    tl.store(_cells(d_q, rows, DIM), acc * (SCALE * 0.6931471805599453))


@triton.jit
def key_gradient_kernel(
    q,
    k,
    v,
    d_out,
    log_sums,
    means,
    d_k,
    d_v,
    TOKENS: tl.constexpr,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    VALUE: tl.constexpr,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    LONG: tl.constexpr,
    SHORT: tl.constexpr,
):
    first = tl.program_id(1) * LONG
    keys = first + tl.arange(0, LONG)
    rows = _rows(keys, tl.program_id(0), TOKENS, HEADS // GROUP)
    own_keys, own_values = tl.load(_cells(k, rows, DIM)), tl.load(_cells(v, rows, VALUE))
    of_keys, of_values = tl.zeros([LONG, DIM], tl.float32), tl.zeros([LONG, VALUE], tl.float32)
    for member in range(GROUP):
        for token in range(first, tl.minimum(first + LONG + WINDOW - 1, TOKENS), SHORT):
            tokens = token + tl.arange(0, SHORT)
            theirs = _rows(tokens, tl.program_id(0) * GROUP + member, TOKENS, HEADS)
            queries, given = tl.load(_cells(q, theirs, DIM)), tl.load(_cells(d_out, theirs, VALUE))
            scores = _masked(tl.dot(own_keys, tl.trans(queries)), tokens[None, :], keys[:, None], WINDOW)
            weights = tl.exp2(scores * SCALE - tl.load(log_sums + theirs)[None, :])
            of_values = tl.dot(weights.to(given.dtype), given, of_values)
            d_scores = weights * (tl.dot(own_values, tl.trans(given)) - tl.load(means + theirs)[None, :])
            of_keys = tl.dot(d_scores.to(queries.dtype), queries, of_keys)
    tl.store(_cells(d_k, rows, DIM), of_keys * (SCALE * 0.6931471805599453))
    tl.store(_cells(d_v, rows, VALUE), of_values)


def _run(kernel: Any, settings: _Settings, inputs: tuple[Array, ...], *like: Any) -> list[Array]:
    """A program takes one head, and one long block, of the first result."""
    (batch, tokens, heads, dim), v = inputs[0].shape, inputs[2]
    return launch.launch(
        kernel,
        inputs,
        outputs=[jax.ShapeDtypeStruct(each.shape, each.dtype) for each in like],
        grid=(like[0].shape[2], tokens // settings.long, batch),
        warps=settings.warps,
        stages=settings.stages,
        TOKENS=tokens,
        HEADS=heads,
        GROUP=heads // v.shape[2],
        DIM=dim,
        VALUE=v.shape[3],
        SCALE=settings.scale * _LOG2_E,
        WINDOW=settings.window,
        LONG=settings.long,
        SHORT=settings.short,
    )


def _forward(settings: _Settings, q: Array, k: Array, v: Array, sinks: Array) -> tuple[Array, Any]:
    like = jax.ShapeDtypeStruct((*q.shape[:3], v.shape[3]), q.dtype), jax.ShapeDtypeStruct(q.shape[:3], jnp.float32)
    out, log_sums = _run(sequence_attention_kernel, settings, (q, k, v, sinks * _LOG2_E), *like)
    return out, (q, k, v, sinks, out, log_sums)


def _backward(settings: _Settings, saved: Any, d_out: Array) -> tuple[Array, ...]:
    q, k, v, sinks, out, log_sums = saved
    means = (d_out.astype(jnp.float32) * out.astype(jnp.float32)).sum(-1)
    inputs = (q, k, v, d_out, log_sums, means)
    d_sinks = -(jnp.exp2(sinks * _LOG2_E - log_sums) * means).sum((0, 1))
    return (
        *_run(query_gradient_kernel, settings, inputs, q),
        *_run(key_gradient_kernel, settings, inputs, k, v),
        d_sinks,
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(settings: _Settings, q: Array, k: Array, v: Array, sinks: Array) -> Array:
    return _forward(settings, q, k, v, sinks)[0]


_attend.defvjp(_forward, _backward)


def sequence_attention(
    q: Array,
    k: Array,
    v: Array,
    present: Array,
    *,
    scale: float,
    window: int | None = None,
    sinks: Array | None = None,
    tile: Mapping[str, int],
) -> Array:
    batch, tokens, kv_heads, group, _ = q.shape
    order, sequences = jnp.argsort(~present, axis=1, stable=True), jnp.arange(batch)[:, None]

    def moved(array: Array, places: Array) -> Array:
        return array.at[sequences, places].get(unique_indices=True, mode="promise_in_bounds")

    def packed(array: Array) -> Array:
        dim = array.shape[-1]
        array = moved(jnp.where(present[:, :, None, None], array.reshape(batch, tokens, -1, dim), 0), order)
        return jnp.pad(
            array, ((0, 0), (0, -tokens % tile["long"]), (0, 0), (0, max(triton.next_power_of_2(dim), 16) - dim))
        )

    settings = _Settings(scale, window or tokens + tile["long"], *(tile[name] for name in _Settings._fields[2:]))
    sinks = jnp.full(kv_heads * group, -jnp.inf) if sinks is None else sinks.ravel()
    out = _attend(settings, *map(packed, (q, k, v)), sinks.astype(jnp.float32))
    return moved(out[:, :tokens, :, : v.shape[-1]], jnp.argsort(order, axis=1)).reshape(*q.shape[:-1], -1)

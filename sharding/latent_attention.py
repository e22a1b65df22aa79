"""MLA on each device's own group and heads. Every device of a group holds the group's whole latent cache."""

import functools
from typing import Any

from jaxtyping import Array

from jaxserve.kernels.attention.causal import Partial
from jaxserve.kernels.ops import Ops
from jaxserve.kernels.paged import PagedBatch, spread, write_pool
from jaxserve.kernels.store import Rotation
from jaxserve.sharding.mesh import Layout, for_one_group

_WHOLE, _BY_HEADS = ("groups",), ("groups", None, "heads")


def store(
    layout: Layout,
    ops: Ops,
    q: Array,
    pool: Array,
    by_group: tuple[Array, Rotation, PagedBatch],
    parameters: tuple[Array, Array | None],
    **options: Any,
) -> tuple[Array, ...]:
    """`store_latents`. `by_group` is its entry, rotation and batch, and `parameters` its norm's weight and scales."""

    def on_device(q: Array, pool: Array, by_group: Any, parameters: Any) -> tuple[Array, ...]:
        (q, (entry, rotation, batch)), (weight, scales) = for_one_group(q, by_group), parameters
        *parts, pool = ops["store_latents"](q, entry, weight, rotation, pool, batch, scales=scales, **options)
        return *(part[None] for part in parts), pool

    run = layout.map(on_device, (_BY_HEADS, _WHOLE, _WHOLE, ()), [_BY_HEADS, *[_WHOLE] * 3])
    return run(q, pool, by_group, parameters)


def by_head(layout: Layout, ops: Ops, x: Array, weight: Array, prefixes: PagedBatch | None, **options: Any) -> Array:
    """With `prefixes`, only for the tokens of those rows that have one."""

    def on_device(x: Array, weight: Array, prefixes: PagedBatch | None) -> Array:
        x, batch = for_one_group(x, prefixes)
        needed = None if batch is None else (batch.lengths > batch.counts)[spread(batch.counts, len(x))[0]]
        return ops["by_head"](x, weight, needed, **options)[None]

    return layout.map(on_device, (_BY_HEADS, ("heads",), _WHOLE), _BY_HEADS)(x, weight, prefixes)


def absorbed(
    layout: Layout, ops: Ops, q_latent: Array, q_rope: Array, pool: Array, batch: PagedBatch, **options: Any
) -> Partial:
    """`log_sum` is there only with `prefix_only`."""

    def on_device(q_latent: Array, q_rope: Array, pool: Array, batch: PagedBatch) -> tuple[Array, Array | None]:
        out, log_sum = ops["absorbed_attention"](
            *for_one_group(q_latent, q_rope), pool, *for_one_group(batch), **options
        )
        return out[None], log_sum[None] if options["prefix_only"] else None

    run: Any = layout.map(on_device, (_BY_HEADS, _BY_HEADS, _WHOLE, _WHOLE), _BY_HEADS)
    return Partial(*run(q_latent, q_rope, pool, batch))


def expanded(layout: Layout, ops: Ops, *arguments: Any, scale: float) -> Array:
    """Takes the arguments of `expanded_attention`, each with a leading axis of groups."""
    op = functools.partial(ops["expanded_attention"], scale=scale)
    inputs = (_BY_HEADS, _BY_HEADS, _BY_HEADS, _WHOLE, _BY_HEADS, _WHOLE)
    return layout.map(lambda *local: op(*for_one_group(*local))[None], inputs, _BY_HEADS)(*arguments)


def store_and_select(
    layout: Layout, ops: Ops, q: Array, gains: Array, keys: Array, pool: Array, batch: PagedBatch, *, top_k: int
) -> tuple[Array, Array]:
    """Writes the indexer's keys, and chooses. Every device of a group makes the same choice. Also returns the pool."""

    def on_device(pool: Array, *by_group: Any) -> tuple[Array, Array]:
        q, gains, keys, batch = for_one_group(*by_group)
        pool, most = write_pool(pool, keys, batch), min(top_k, batch.page_table.shape[1] * pool.shape[1])
        return ops["select_tokens"](q, gains, pool, batch, top_k=most)[None], pool

    return layout.map(on_device, [_WHOLE] * 5, _WHOLE)(pool, q, gains, keys, batch)


def sparse(
    layout: Layout, ops: Ops, q_latent: Array, q_rope: Array, pool: Array, addresses: Array, scale: float
) -> Array:
    def on_device(q_latent: Array, q_rope: Array, pool: Array, addresses: Array) -> Array:
        return ops["sparse_attention"](q_latent[0], q_rope[0], pool, addresses[0], scale=scale)[None]

    return layout.map(on_device, (_BY_HEADS, _BY_HEADS, _WHOLE, _WHOLE), _BY_HEADS)(q_latent, q_rope, pool, addresses)

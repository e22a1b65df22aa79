"""Drafts that are copied from earlier in the request's own text. They need no weights."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxserve.engine.speculation.drafter import Chain, Drafter
from jaxserve.kernels.paged import PagedBatch, write_pool
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.contracts import CacheArrays, CacheViews, PagedSpec, paged_specs
from jaxserve.models.layers.decoder import Decoder
from jaxserve.sharding.mesh import Layout, for_one_group

LONGEST_MATCH = 8


@dataclasses.dataclass(frozen=True)
class _TokenSpec(PagedSpec):
    def dtype(self, model_dtype: DTypeLike) -> np.dtype:
        return np.dtype(np.int32)


class NGramDrafter(Drafter):
    """Finds the longest earlier match for the end of the request's text, and guesses what came after it there.

    The text is in a pool too, so a prefix from the cache is there without being uploaded.
    """

    copies = True

    def __init__(self, target: Decoder) -> None:
        windows = [spec.window for spec in paged_specs(target.cache_specs)]
        self.cache_specs = [_TokenSpec((), (), None if None in windows else max(filter(None, windows)))]

    def remember(
        self, target: Decoder, ids: Array, next_ids: Array, features: Array, ctx: Context, caches: list[CacheViews]
    ) -> tuple[list[CacheArrays], Array]:
        def store(pool: Array, *step: Any) -> Array:
            return write_pool(pool, *for_one_group(*step))

        [(pool, batch)] = caches
        return [_on_each_group(ctx.layout, store, pool, ids, batch)], features

    def propose(self, target: Decoder, pools: list[CacheArrays], chain: Chain) -> tuple[list[CacheArrays], Array]:
        ctx, [(pool, batch)] = chain.place(0, pools)

        def search(pool: Array, *rows: Any) -> Array:
            batch, last_tokens = for_one_group(*rows)
            return _continuation(pool, batch, last_tokens, chain.steps, self.cache_specs[0].window)[None]

        return pools, _on_each_group(ctx.layout, search, pool, batch, chain.last_tokens)


def _on_each_group(layout: Layout | None, function: Callable[..., Array], *arguments: Any) -> Array:
    assert layout is not None
    return layout.map(function, [("groups",)] * len(arguments), ("groups",))(*arguments)


def _continuation(pool: Array, batch: PagedBatch, last_tokens: Array, steps: int, window: int | None) -> Array:
    text = pool[batch.page_table[batch.table_rows]].reshape(len(last_tokens), -1)
    places, last = jnp.arange(text.shape[1]), jnp.maximum(batch.lengths[:, None] - 1, 0)
    text = jnp.where(places == last, last_tokens[:, None], text)
    first = 0 if window is None else jnp.maximum(last - window + 1, 0)  # Earlier pages may be another request's by now.
    matches, length = places < last, jnp.zeros(text.shape, jnp.int32)
    for back in range(LONGEST_MATCH):
        wanted = jnp.take_along_axis(text, jnp.maximum(last - back, 0), 1)
        matches &= (jnp.roll(text, back, 1) == wanted) & (places - back >= first)
        length += matches
    # The latest of the longest. With no match at all, that is the token before the last.
    found = jnp.where(places < last, length * text.shape[1] + places, 0).max(1, keepdims=True) % text.shape[1]
    # A match that is near the end repeats itself.
    drafts = jnp.take_along_axis(text, found + 1 + jnp.arange(steps) % jnp.maximum(last - found, 1), 1, mode="clip")
    return jnp.maximum(drafts, 0)  # An image's tokens are negative.

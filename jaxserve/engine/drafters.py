"""The parts that plug into the draft-and-verify loop: what each remembers of a step, and how it guesses.

A drafter's pools share the target's page ids, so they are cached, evicted and preempted with the target's.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxserve.kernels.ops import Need
from jaxserve.kernels.paged import PagedBatch, write_pool
from jaxserve.models.layers.context import CacheSpec, Context, LayerCache
from jaxserve.models.layers.decoder import Decoder, LayerOutput
from jaxserve.models.layers.draft import Draft
from jaxserve.sharding.mesh import Layout, for_one_group

LONGEST_MATCH = 8


class Chain(NamedTuple):
    """The rows to draft for. Every array is `[groups, rows, ...]`."""

    steps: int
    last_tokens: Int[Array, "groups rows"]
    states: Float[Array, "groups rows state"]
    """What `remember` gave for the token before the last."""
    place: Callable[[int, Sequence[Array]], tuple[Context, list[LayerCache]]]
    """Where each row is so many positions after its last token, in these pools."""
    choose: Callable[[int, Array, Array], Array]
    """The draft with this number, from logits and the ids that they are for."""


class Drafter(nnx.Module):
    cache_specs: list[CacheSpec]
    kernel_needs: frozenset[Need] = frozenset()
    feature_size = state_size = 0
    looks_ahead = False
    """What it stores at a position depends on the next token too."""

    def values_per_token(self, groups: int) -> int:
        return 0

    def features(self, hidden: Array, outputs: Sequence[LayerOutput]) -> Float[Array, "groups tokens features"]:
        """What it reads of the target's results."""
        return hidden[..., :0]

    def remember(
        self, target: Decoder, ids: Array, next_ids: Array, features: Array, ctx: Context, caches: list[LayerCache]
    ) -> tuple[list[Array], Float[Array, "groups tokens state"]]:
        """Stores a step's tokens. Returns the pools, and a state for each token."""
        raise NotImplementedError

    def propose(
        self, target: Decoder, pools: list[Array], chain: Chain
    ) -> tuple[list[Array], Int[Array, "groups rows steps"]]:
        """The pools, in which it may write from the last token's position on, and the drafts."""
        raise NotImplementedError


class ModelDrafter(Drafter):
    """NextN and EAGLE: a small model that continues from the target's hidden states."""

    looks_ahead = True

    def __init__(self, draft: Draft) -> None:
        self.draft, self.cache_specs = draft, draft.cache_specs
        self.feature_size, self.state_size = draft.feature_size, draft.state_size

    @property
    def kernel_needs(self) -> frozenset[Need]:  # type: ignore[override]
        return frozenset(self.draft.kernel_needs)

    def values_per_token(self, groups: int) -> int:
        return self.draft.values_per_token(groups)

    def features(self, hidden: Array, outputs: Sequence[LayerOutput]) -> Array:
        return self.draft.features(hidden, outputs)

    def remember(
        self, target: Decoder, ids: Array, next_ids: Array, features: Array, ctx: Context, caches: list[LayerCache]
    ) -> tuple[list[Array], Array]:
        states, outputs = self.draft(target, next_ids, self.draft.begin(features, ctx), ctx, caches)
        return _pools(outputs), states

    def propose(self, target: Decoder, pools: list[Array], chain: Chain) -> tuple[list[Array], Array]:
        states, drafts = chain.states, list[Array]()
        for step in range(chain.steps):
            if drafts:
                states, outputs = self.draft(target, drafts[-1], states, *chain.place(step - 1, pools))
                pools = _pools(outputs)
            logits = self.draft.logits(target, states)
            drafts.append(chain.choose(step, logits, self.draft.target_ids(jnp.arange(logits.shape[-1]))))
        return pools, jnp.stack(drafts, -1)


def _pools(outputs: Sequence[LayerOutput]) -> list[Any]:
    return [output.pool for output in outputs]


@dataclasses.dataclass(frozen=True)
class _TokenSpec(CacheSpec):
    def dtype(self, model_dtype: DTypeLike) -> np.dtype:
        return np.dtype(np.int32)


class NGramDrafter(Drafter):
    """Finds the longest earlier match for the end of the request's text, and guesses what came after it there.

    The text is in a pool too, so a prefix from the cache is there without being uploaded.
    """

    def __init__(self, target: Decoder) -> None:
        windows = [spec.window for spec in target.cache_specs]
        self.cache_specs = [_TokenSpec((), (), None if None in windows else max(filter(None, windows)))]

    def remember(
        self, target: Decoder, ids: Array, next_ids: Array, features: Array, ctx: Context, caches: list[LayerCache]
    ) -> tuple[list[Array], Array]:
        def store(pool: Array, *step: Any) -> Array:
            return write_pool(pool, *for_one_group(*step))

        [(pool, batch)] = caches
        return [_on_each_group(ctx.layout, store, pool, ids, batch)], features

    def propose(self, target: Decoder, pools: list[Array], chain: Chain) -> tuple[list[Array], Array]:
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

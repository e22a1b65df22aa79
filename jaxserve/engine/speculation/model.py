"""Drafts from a small model: token by token as with NextN and EAGLE, or a block at once as with DFlash."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxserve.api import checks
from jaxserve.engine.speculation.drafter import Chain, Drafter
from jaxserve.kernels.ops import Need
from jaxserve.kernels.paged import spread
from jaxserve.models.drafts.base import Draft
from jaxserve.models.drafts.dflash import DFlash
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.contracts import CacheArrays, CacheViews
from jaxserve.models.layers.decoder import Decoder, StackOutput


class ModelDrafter[D: Draft](Drafter):
    """It continues from the target's hidden states."""

    def __init__(self, draft: D) -> None:
        self.draft, self.looks_back = draft, draft.looks_back
        # A layer with a window keeps all its pages too, since the target's windows are not the draft's.
        self.cache_specs = jax.tree.map(lambda spec: dataclasses.replace(spec, window=None), draft.cache_specs)
        self.feature_size, self.state_size = draft.feature_size, draft.state_size

    @staticmethod
    def of(draft: Draft) -> "ModelDrafter":
        if isinstance(draft, DFlash):
            return BlockDrafter(draft)
        return CachelessDrafter(draft) if draft.lenders else ChainDrafter(draft)

    @property
    def kernel_needs(self) -> frozenset[Need]:  # type: ignore[override]
        return frozenset(self.draft.kernel_needs)

    def values_per_token(self, groups: int) -> int:
        return self.draft.values_per_token(groups)

    def features(self, target_output: StackOutput) -> Array:
        return self.draft.features(target_output)

    def own(self, ctx: Context) -> Context:
        """A draft whose rope has one axis counts an image's tokens as it does any others."""
        return ctx if self.draft.config.rope.position_axes else dataclasses.replace(ctx, rope_positions=None)


class ChainDrafter(ModelDrafter[Draft]):
    """A step stores its tokens' keys and values and no more, so a paused draft costs little.

    A chain therefore begins by running the last of them again.
    """

    looks_ahead = True

    def remember(
        self, target: Decoder, ids: Array, next_ids: Array, features: Array, ctx: Context, caches: list[CacheViews]
    ) -> tuple[list[CacheArrays], Array]:
        states = self.draft.begin(features, ctx)
        return self.draft(target, next_ids, states, self.own(ctx), caches).caches, states

    def propose(self, target: Decoder, pools: list[CacheArrays], chain: Chain) -> tuple[list[CacheArrays], Array]:
        states, tokens = chain.states, [chain.last_tokens]
        for step in range(chain.steps):
            ctx, caches = self._place(chain, step, pools)
            hidden, pools, _ = self.draft(target, tokens[-1], states, self.own(ctx), caches)
            tokens.append(chain.choose(step, *self.draft.candidates(target, hidden)))
            states = self.draft.carried(hidden, ctx)
        return pools, jnp.stack(tokens[1:], -1)

    def _place(self, chain: Chain, step: int, pools: list[CacheArrays]) -> tuple[Context, list[CacheViews]]:
        return chain.place(step - 1, pools)


class CachelessDrafter(ChainDrafter):
    """It attends to the target's caches."""

    looks_ahead = False

    def remember(
        self, target: Decoder, ids: Array, next_ids: Array, features: Array, ctx: Context, caches: list[CacheViews]
    ) -> tuple[list[CacheArrays], Array]:
        return caches, features

    def _place(self, chain: Chain, step: int, pools: list[CacheArrays]) -> tuple[Context, list[CacheViews]]:
        return chain.in_target(dict(self.draft.lenders))


class BlockDrafter(ModelDrafter[DFlash]):
    """A block's keys and values go where its tokens will be, and `remember` writes over them."""

    def most_drafts(self, asked: int | None) -> int:
        if (asked or 0) > (most := self.draft.most_drafts):
            raise checks.refuse("speculative_num_steps", asked, f"at most {most}, one less than the draft's block_size")
        return asked or most

    def remember(
        self, target: Decoder, ids: Array, next_ids: Array, features: Array, ctx: Context, caches: list[CacheViews]
    ) -> tuple[list[CacheArrays], Array]:
        return self.draft.store(features, self.own(ctx), caches), features[..., :0]

    def propose(self, target: Decoder, pools: list[CacheArrays], chain: Chain) -> tuple[list[CacheArrays], Array]:
        ctx, caches = chain.place(0, pools, 1 + chain.steps)
        counts, tokens = jnp.minimum(chain.counts, 1 + chain.steps), ctx.positions.shape[1]
        rows, index = jax.vmap(lambda counts: spread(counts, tokens))(counts)
        ids = jnp.take_along_axis(chain.last_tokens, rows, 1)
        hidden, pools, _ = self.draft.run_blocks(target, ids, index, self.own(ctx), caches)
        masks = (jnp.cumsum(counts, 1) - counts)[..., None] + 1 + jnp.arange(chain.steps)
        at_masks = jax.vmap(lambda hidden, masks: hidden[masks])(hidden, masks)
        return pools, self.draft.guesses(target, at_masks, chain.last_tokens, chain.choose)

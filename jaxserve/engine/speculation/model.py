"""Drafts from a small model, such as NextN or EAGLE."""

import jax.numpy as jnp
from jaxtyping import Array

from jaxserve.engine.speculation.drafter import Chain, Drafter
from jaxserve.kernels.ops import Need
from jaxserve.models.drafts.base import Draft
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.contracts import CacheArrays, CacheViews
from jaxserve.models.layers.decoder import Decoder, StackOutput


class ModelDrafter(Drafter):
    """It continues from the target's hidden states."""

    looks_ahead = True

    def __init__(self, draft: Draft) -> None:
        self.draft, self.cache_specs = draft, draft.cache_specs
        self.feature_size, self.state_size = draft.feature_size, draft.state_size

    @property
    def kernel_needs(self) -> frozenset[Need]:  # type: ignore[override]
        return frozenset(self.draft.kernel_needs)

    def values_per_token(self, groups: int) -> int:
        return self.draft.values_per_token(groups)

    def features(self, target_output: StackOutput) -> Array:
        return self.draft.features(target_output)

    def remember(
        self, target: Decoder, ids: Array, next_ids: Array, features: Array, ctx: Context, caches: list[CacheViews]
    ) -> tuple[list[CacheArrays], Array]:
        output = self.draft(target, next_ids, self.draft.begin(features, ctx), ctx, caches)
        return output.caches, output.hidden

    def propose(self, target: Decoder, pools: list[CacheArrays], chain: Chain) -> tuple[list[CacheArrays], Array]:
        states, drafts = chain.states, list[Array]()
        for step in range(chain.steps):
            if drafts:
                states, pools, _ = self.draft(target, drafts[-1], states, *chain.place(step - 1, pools))
            logits = self.draft.logits(target, states)
            drafts.append(chain.choose(step, logits, self.draft.target_ids(jnp.arange(logits.shape[-1]))))
        return pools, jnp.stack(drafts, -1)

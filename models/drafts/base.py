"""A small model that guesses a decoder's next tokens from that decoder's hidden states."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxserve.errors import CheckpointError
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.contracts import CacheViews, PagedSpec
from jaxserve.models.layers.decoder import Decoder, DecoderConfig, DecoderLayer, LayerStack, StackOutput
from jaxserve.models.layers.linear import Embedding
from jaxserve.models.layers.model import TensorNames


def _bare(name: str) -> str:
    return name if name.endswith(".cache_scales") else name.removeprefix("model.")


BARE_NAMES: TensorNames = {
    path: _bare(names) if isinstance(names, str) else tuple(map(_bare, names))
    for path, names in Decoder.tensor_names.items()
} | {"fc": "fc"}
"""Llama's, without their prefix."""


class Draft(LayerStack):
    """The target is an argument, so that its embedding and its head are used where they lie."""

    lenders: tuple[tuple[int, PagedSpec], ...] = ()
    """The target's layers whose caches it reads, if it has none of its own."""
    looks_back = 0
    """How many positions before their windows it reads of those."""

    def __init__(
        self, config: DecoderConfig, layers: Sequence[DecoderLayer], target: DecoderConfig, captures: tuple[int, ...]
    ) -> None:
        super().__init__(config, layers)
        self.captures = captures
        """The target's hidden states: n enters layer n, and the number of layers is the final, normalised one."""
        self.feature_size = len(captures) * target.hidden_size
        self.state_size = config.hidden_size
        # Only for tables that are not the target's.
        self.embed: Embedding | None = nnx.data(None)
        self.head: Embedding | None = nnx.data(None)

    def table(self, rows: int) -> Embedding:
        """An embedding or a head of the draft's own."""
        width = self.config.hidden_size
        return Embedding(rows, width, self.dtype, std=width**-0.5, shares=self.config.shares)

    def fit_to(self, target: Decoder) -> None:
        """Whatever depends on more than the target's config."""

    def ignores(self, tensor: str) -> bool:
        return tensor.endswith("rotary_emb.inv_freq")

    @property
    def dtype(self) -> Any:
        return self.layers[0].mlp_norm.weight.dtype

    def values_per_token(self, groups: int) -> int:
        return super().values_per_token(groups) + self.feature_size + 2 * self.state_size

    def features(self, target_output: StackOutput) -> Float[Array, "batch tokens features"]:
        """What the draft reads of the target's results."""
        states = target_output.hidden_states()
        return jnp.concatenate([states[index] for index in self.captures], axis=-1)

    def begin(
        self, features: Float[Array, "batch tokens features"], ctx: Context
    ) -> Float[Array, "batch tokens state"]:
        """The state for a chain's first step. Each later step takes what the one before it has `carried` on."""
        return features

    def __call__(
        self,
        target: Decoder,
        ids: Int[Array, "batch tokens"],
        state: Float[Array, "batch tokens state"],
        ctx: Context,
        caches: Sequence[CacheViews] | None = None,
    ) -> StackOutput:
        """At position t, takes token t + 1 and the state of token t. The `hidden` returned predicts token t + 2."""
        return self.step(self.embedded(target, ids), state, ctx, caches)

    def embedded(self, target: Decoder, ids: Int[Array, "batch tokens"]) -> Float[Array, "batch tokens hidden"]:
        """A draft shares the target's table, but not a factor that the target applies to it."""
        return (target.embed if self.embed is None else self.embed).unscaled(ids)

    def carried(self, hidden: Float[Array, "batch tokens hidden"], ctx: Context) -> Float[Array, "batch tokens state"]:
        return hidden

    def step(self, embeds: Array, state: Array, ctx: Context, caches: Sequence[CacheViews] | None) -> StackOutput:
        raise NotImplementedError

    def logits(self, target: Decoder, state: Float[Array, "*any state"]) -> Float[Array, "*any draft_vocab"]:
        """In float32."""
        return target.unembed(state, norm=False) if self.head is None else self.head.logits(state)

    def candidates(self, target: Decoder, hidden: Array) -> tuple[Float[Array, "*any some"], Int[Array, "*#any some"]]:
        """The logits of the tokens that it may guess, and their ids in the target's vocabulary."""
        logits = self.logits(target, hidden)
        return logits, self.target_ids(jnp.arange(logits.shape[-1]))

    def target_ids(self, draft_ids: Int[Array, "*any"]) -> Int[Array, "*any"]:
        """From indices into `logits` to the target's vocabulary."""
        return draft_ids


def check_fit(draft: DecoderConfig, target: DecoderConfig, reads: int) -> None:
    """`reads` is the width of the hidden states that the draft was trained on."""
    sizes = {"hidden size": (reads, target.hidden_size), "vocabulary": (draft.vocab_size, target.vocab_size)}
    for name, (made_for, given) in sizes.items():
        if made_for != given:
            raise CheckpointError(
                f"It does not fit the target: it was made for a {name} of {made_for}, and the target's is {given}. "
                "Use a draft that was trained for this model."
            )

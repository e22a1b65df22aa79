"""NextN, the multi-token prediction layer that DeepSeek V3, Qwen3.5 and others are published with."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxserve.errors import CheckpointError
from jaxserve.models.config import Settings
from jaxserve.models.drafts.base import Draft, check_fit
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.contracts import CacheViews
from jaxserve.models.layers.decoder import DecoderConfig, DecoderWithNextN, StackOutput
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.model import TensorNames


class NextN(Draft):
    """One of the family's layers with experts, on a projection of the token and the target's final state."""

    def __init__(
        self, config: Settings, dtype: DTypeLike, target: DecoderConfig, family: type[DecoderWithNextN], *, alone: bool
    ) -> None:
        """A checkpoint that holds the layer `alone` numbers it 0. In a whole model it follows the model's own."""
        decoder, layer = family.blocks(config, dtype)
        if not decoder.draft_layers:
            raise CheckpointError(
                f"It has no NextN layer: {family.nextn_key} in config.json is 0 or missing. "
                "Pass a NextN checkpoint as speculative_draft_model_path, or use NGRAM."
            )
        check_fit(decoder, target, decoder.hidden_size)
        one_layer = replace(decoder, num_layers=1, draft_layers=0)
        super().__init__(one_layer, [layer(sparse=True)], target, (target.num_layers,))
        self.family, self.number = family, 0 if alone else decoder.num_layers
        self.embed_norm, self.state_norm, self.norm = (decoder.norm(dtype) for _ in range(3))
        self.join = Linear({"_both": 2 * self.state_size}, {"embed": self.state_size}, dtype, quantizable=False)

    @property
    def prefix(self) -> str:
        """Of all its tensors."""
        return str(self.tensor_names["join"]).rpartition(".")[0]

    @property
    def tensor_names(self) -> TensorNames:  # type: ignore[override]
        own = {path: name.replace("*", str(self.number)) for path, name in self.family.nextn_names.items()}
        layer = own.pop("layer")

        def numbered(name: str) -> str:
            return name if name.endswith(".cache_scales") else name.replace("model.layers.*", layer)

        return {
            path: numbered(names) if isinstance(names, str) else tuple(map(numbered, names))
            for path, names in self.family.tensor_names.items()
        } | own

    @property
    def other_spellings(self) -> Mapping[str, str]:  # type: ignore[override]
        norm = rf"^model\.(layers\.{self.number}\.)?shared_head\.norm\."
        return {**self.family.other_spellings, norm: f"{self.tensor_names['norm']}."}

    def step(self, embeds: Array, state: Array, ctx: Context, caches: Sequence[CacheViews] | None) -> StackOutput:
        both = jnp.concatenate((self.embed_norm(embeds), self.state_norm(state)), axis=-1)
        output = self.run_layers(self.join(both, ctx), ctx, caches)
        return output._replace(hidden=self.norm(output.hidden))

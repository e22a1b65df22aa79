"""EAGLE and EAGLE-3, the drafts that are trained for a Llama."""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxserve.errors import CheckpointError
from jaxserve.models.config import Settings
from jaxserve.models.decoders.llama import Llama
from jaxserve.models.drafts.base import Draft, check_fit
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.contracts import CacheViews
from jaxserve.models.layers.decoder import Decoder, DecoderConfig, StackOutput
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.model import TensorNames
from jaxserve.models.layers.norm import RMSNorm
from jaxserve.models.layers.params import NonTrainable, declare

EAGLE3_ARCHITECTURE = "LlamaForCausalLMEagle3"
EAGLE_ARCHITECTURES = {"LlamaForCausalLM": None, "LlamaForCausalLMEagle": "EAGLE", EAGLE3_ARCHITECTURE: "EAGLE3"}
"""What a draft's config may call it, and which algorithm that means. None where the name does not say."""

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_PLAIN_EAGLE3 = {
    "norm_before_fc": False,
    "norm_before_residual": False,
    "norm_output": False,  # Where it is true, SGLang and SpecForge take it to mean different things.
    "use_aux_hidden_state": True,
}


def _bare(name: str) -> str:
    return name if name.endswith(".cache_scales") else name.removeprefix("model.")


_NAMES: TensorNames = {
    path: _bare(names) if isinstance(names, str) else tuple(map(_bare, names))
    for path, names in Llama.tensor_names.items()
} | {"fc": "fc"}


class Eagle(Draft):
    """Llama layers on a projection of the token and the target's final state, with no norm at either end."""

    tensor_names = _NAMES
    other_spellings = {r"^model\.": "", r"^midlayer\.": "layers.0."}

    def __init__(self, config: Settings, dtype: DTypeLike, target: DecoderConfig) -> None:
        decoder, layers = Llama.stack(config, Llama.attention_config(config), dtype)
        check_fit(decoder, target, decoder.hidden_size)
        del layers[0].attention_norm
        super().__init__(decoder, layers, target, (target.num_layers,))
        width = decoder.hidden_size
        self.fc = Linear(
            {"_both": 2 * width}, {"embed": width}, dtype, bias=config.flag("bias", True), quantizable=False
        )

    def step(self, embeds: Array, state: Array, ctx: Context, caches: Sequence[CacheViews] | None) -> StackOutput:
        x = self.fc(jnp.concatenate((embeds, state), axis=-1), ctx)
        return self.run_layers(x, ctx, caches, first_mixer_input=x)


class Eagle3(Draft):
    """One Llama layer that attends to the token and the state side by side. Its head may cover fewer tokens."""

    tensor_names = {**_NAMES, "state_norm": "layers.0.hidden_norm", "fc_norms.*": "fc_norm.*", "d2t": "d2t"}
    other_spellings = Eagle.other_spellings

    def __init__(self, config: Settings, dtype: DTypeLike, target: DecoderConfig) -> None:
        config.expect(num_hidden_layers=1, **_PLAIN_EAGLE3)
        config.section("eagle_config").expect(**_PLAIN_EAGLE3)
        attention = Llama.attention_config(config)
        decoder, layers = Llama.stack(config, replace(attention, input_size=2 * attention.hidden_size), dtype)
        check_fit(decoder, target, config.integer("target_hidden_size", decoder.hidden_size))
        super().__init__(decoder, layers, target, _captures(config, target.num_layers))
        norms = len(self.captures) * config.flag("fc_norm", False)
        self.fc_norms = nnx.List([RMSNorm(target.hidden_size, decoder.norm_eps, dtype) for _ in range(norms)])
        self.fc = Linear({"_features": self.feature_size}, {"embed": decoder.hidden_size}, dtype, quantizable=False)
        self.state_norm, self.norm = decoder.norm(dtype), decoder.norm(dtype)

        if (tokens := config.integer("draft_vocab_size", decoder.vocab_size)) > decoder.vocab_size:
            raise config.refuse("draft_vocab_size", f"at most the target's vocabulary of {decoder.vocab_size}")
        self.d2t = declare((tokens,), jnp.int32, (None,), std=0.0, kind=NonTrainable)
        """What to add to each of the draft's ids to get the target's."""
        other_width = decoder.hidden_size != target.hidden_size
        if other_width:
            self.embed = self.table(decoder.vocab_size)
        if other_width or "draft_vocab_size" in config:
            self.head = self.table(tokens)

    def ignores(self, tensor: str) -> bool:
        return tensor == "t2d" or super().ignores(tensor)

    def begin(self, features: Array, ctx: Context) -> Array:
        if self.fc_norms:
            parts = zip(self.fc_norms, jnp.split(features, len(self.captures), axis=-1), strict=True)
            features = jnp.concatenate([norm(part) for norm, part in parts], axis=-1)
        return self.fc(features, ctx)

    def step(self, embeds: Array, state: Array, ctx: Context, caches: Sequence[CacheViews] | None) -> StackOutput:
        both = jnp.concatenate((self.layers[0].attention_norm(embeds), self.state_norm(state)), axis=-1)
        return self.run_layers(state, ctx, caches, first_mixer_input=both)

    def logits(self, target: Decoder, state: Array) -> Array:
        return super().logits(target, self.norm(state))

    def target_ids(self, draft_ids: Array) -> Array:
        return draft_ids + self.d2t[...][draft_ids]


def _captures(config: Settings, layers: int) -> tuple[int, ...]:
    """The config names layers by what leaves them, which is what enters the next."""
    section = config.section("eagle_config")
    if _LAYER_IDS not in section:
        if _LAYER_IDS in config:  # Engines disagree on whether these count inputs or outputs.
            raise config.refuse(_LAYER_IDS, "inside eagle_config, and name layers by their outputs")
        if layers < 7:
            raise CheckpointError(
                f"It does not fit the target: by default it reads what enters layers 2, L/2 and L-3, which needs 7 "
                f"layers, and the target has {layers}. Name three in eagle_config.{_LAYER_IDS}."
            )
        return 2, layers // 2, layers - 3
    match ids := section.get(_LAYER_IDS):
        case [int(low), int(middle), int(high)] if 0 <= low < middle < high < layers - 1:
            return tuple(layer + 1 for layer in ids)
    raise section.refuse(
        _LAYER_IDS, f"three rising layer numbers from 0 to {layers - 2}, for a target of {layers} layers"
    )

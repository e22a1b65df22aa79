"""EAGLE and EAGLE-3, the drafts that continue from a target's states token by token."""

from collections.abc import Sequence
from dataclasses import replace

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxserve.errors import CheckpointError
from jaxserve.models.config import Settings
from jaxserve.models.decoders.llama import Llama, LlamaLike
from jaxserve.models.decoders.qwen.plain import Qwen3
from jaxserve.models.drafts.base import BARE_NAMES, Draft, check_fit
from jaxserve.models.layers.attention import Attention, layer_windows
from jaxserve.models.layers.context import Context
from jaxserve.models.layers.contracts import CacheViews
from jaxserve.models.layers.decoder import Decoder, DecoderConfig, DecoderLayer, StackOutput
from jaxserve.models.layers.linear import Linear
from jaxserve.models.layers.norm import RMSNorm
from jaxserve.models.layers.params import NonTrainable, declare

EAGLE3_ARCHITECTURE = "LlamaForCausalLMEagle3"
_LAYER_IDS, _LAYER_CONFIG = "eagle_aux_hidden_state_layer_ids", "transformer_layer_config"
_LAYERS: dict[str, type[LlamaLike]] = {"llama": Llama, "qwen3": Qwen3}


class Eagle(Draft):
    """Llama layers on a projection of the token and the target's final state, with no norm at either end."""

    tensor_names = BARE_NAMES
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
    """Its first layer attends to the token and the state side by side. Its head may cover fewer tokens.

    A config is in the authors' layout, which SpecForge shares, or in that of `speculators`.
    """

    tensor_names = {
        **BARE_NAMES,
        "state_norm": "layers.0.hidden_norm",
        "fc_norms.*": "fc_norm.*",
        "features_norm": "input_norm",
        "d2t": "d2t",
    }
    other_spellings = Eagle.other_spellings

    def __init__(self, config: Settings, dtype: DTypeLike, target: DecoderConfig) -> None:
        nested, section = _LAYER_CONFIG in config, config.section("eagle_config")

        def flag(key: str) -> bool:
            return section.flag(key, config.flag(key, False))

        for each in (config, section):
            # SGLang and SpecForge take a `norm_output` that is true to mean different things.
            each.expect(use_aux_hidden_state=True, **{} if nested else {"norm_output": False})
        decoder, layers = _eagle3_layers(config.section(_LAYER_CONFIG) if nested else config, nested, dtype)
        check_fit(decoder, target, config.integer("target_hidden_size", decoder.hidden_size))
        super().__init__(decoder, layers, target, _captures(config, nested, target.num_layers))
        self.norms_residual, self.norms_carried = flag("norm_before_residual"), flag("norm_output")
        self.features_norm = RMSNorm(self.feature_size, decoder.norm_eps, dtype) if flag("norm_before_fc") else None
        norms = len(self.captures) * flag("fc_norm")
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
        if other_width or (tokens < decoder.vocab_size if nested else "draft_vocab_size" in config):
            self.head = self.table(tokens)

    def ignores(self, tensor: str) -> bool:
        return tensor == "t2d" or tensor.startswith("verifier_") or super().ignores(tensor)

    def begin(self, features: Array, ctx: Context) -> Array:
        features = features if self.features_norm is None else self.features_norm(features)
        if self.fc_norms:
            parts = zip(self.fc_norms, jnp.split(features, len(self.captures), axis=-1), strict=True)
            features = jnp.concatenate([norm(part) for norm, part in parts], axis=-1)
        return self.fc(features, ctx)

    def step(self, embeds: Array, state: Array, ctx: Context, caches: Sequence[CacheViews] | None) -> StackOutput:
        normed = self.state_norm(state)
        both = jnp.concatenate((self.layers[0].attention_norm(embeds), normed), axis=-1)
        return self.run_layers(normed if self.norms_residual else state, ctx, caches, first_mixer_input=both)

    def carried(self, hidden: Array, ctx: Context) -> Array:
        return self.norm(hidden) if self.norms_carried else hidden

    def logits(self, target: Decoder, state: Array) -> Array:
        return super().logits(target, self.norm(state))

    def target_ids(self, draft_ids: Array) -> Array:
        return draft_ids + self.d2t[...][draft_ids]


def _eagle3_layers(config: Settings, nested: bool, dtype: DTypeLike) -> tuple[DecoderConfig, list[DecoderLayer]]:
    """In the authors' layout they are Llama's, whatever the config calls them."""
    family = _LAYERS[config.choice("model_type", _LAYERS, "qwen3") if nested else "llama"]
    config = config.with_defaults(**family.defaults)
    config.expect(rope_interleaved=False)
    attention = family.attention_config(config)
    decoder, layers = family.decoder_config(config, attention.rope), []
    windows = family.windows(config, decoder.num_layers)
    if nested and family is Llama and "sliding_window" in config:
        windows = layer_windows(config, config.integer("sliding_window"), [False] * decoder.num_layers)
    for index, window in enumerate(windows):
        own = replace(attention, window=window, input_size=attention.hidden_size * (1 if index else 2))
        layers.append(DecoderLayer(decoder, Attention(own, dtype), family.feed_forward(config, index, dtype), dtype))
    return decoder, layers


def _captures(config: Settings, nested: bool, layers: int) -> tuple[int, ...]:
    """`speculators` names layers by what enters them, and `eagle_config` by what leaves them."""
    section, shift = (config, 0) if nested else (config.section("eagle_config"), 1)
    if _LAYER_IDS not in section:
        if _LAYER_IDS in config:  # Engines disagree on whether these count inputs or outputs.
            raise config.refuse(_LAYER_IDS, "inside eagle_config, and name layers by their outputs")
        if layers < 7:
            raise CheckpointError(
                f"It does not fit the target: by default it reads what enters layers 2, L/2 and L-3, which needs 7 "
                f"layers, and the target has {layers}. Name three in {'eagle_config.' * shift}{_LAYER_IDS}."
            )
        return 2, layers // 2, layers - 3
    ids = section.get(_LAYER_IDS)
    in_range = isinstance(ids, list) and all(type(each) is int and 0 <= each < layers - shift for each in ids)
    if not (in_range and ids and ids == sorted(set(ids))):
        raise section.refuse(
            _LAYER_IDS, f"rising layer numbers from 0 to {layers - 1 - shift}, for a target of {layers} layers"
        )
    return tuple(layer + shift for layer in ids)

"""Llama 1 to 3, and the layout that many other families vary."""

from dataclasses import replace
from typing import Any, ClassVar, Self

from jax.typing import DTypeLike

from jaxserve.models.config import Settings
from jaxserve.models.layers.attention import Attention, AttentionConfig
from jaxserve.models.layers.contracts import FeedForward
from jaxserve.models.layers.decoder import Decoder, DecoderConfig, DecoderLayer
from jaxserve.models.layers.mlp import ACTIVATIONS, GatedMLP
from jaxserve.models.layers.rope import Rope


class LlamaLike(Decoder):
    """Grouped-query attention and a gated MLP in every layer. A family overrides what differs."""

    defaults: ClassVar[dict[str, Any]] = {}
    """For the keys that a config leaves out."""

    @classmethod
    def from_config(cls, config: Settings, dtype: DTypeLike) -> Self:
        config = config.with_defaults(**cls.defaults)
        return cls(*cls.stack(config, cls.attention_config(config), dtype), dtype)

    @classmethod
    def stack(
        cls, config: Settings, attention: AttentionConfig, dtype: DTypeLike
    ) -> tuple[DecoderConfig, list[DecoderLayer]]:
        config.expect(rope_interleaved=False)
        decoder, layers = cls.decoder_config(config, attention.rope), []
        for index, window in enumerate(cls.windows(config, decoder.num_layers)):
            own = replace(attention, window=window) if window and window < attention.rope.max_length else attention
            layers.append(DecoderLayer(decoder, Attention(own, dtype), cls.feed_forward(config, index, dtype), dtype))
        return decoder, layers

    @classmethod
    def decoder_config(cls, config: Settings, rope: Rope) -> DecoderConfig:
        return DecoderConfig.from_config(config, rope)

    @classmethod
    def attention_config(cls, config: Settings) -> AttentionConfig:
        return AttentionConfig.from_config(config)

    @classmethod
    def windows(cls, config: Settings, layers: int) -> list[int | None]:
        """Each layer's sliding window."""
        return [None] * layers

    @classmethod
    def feed_forward(cls, config: Settings, layer: int, dtype: DTypeLike) -> FeedForward:
        sizes = config.integer("hidden_size"), config.integer("intermediate_size")
        bias = config.flag("mlp_bias", False)
        return GatedMLP(*sizes, dtype, activation=config.choice("hidden_act", ACTIVATIONS, "silu"), bias=bias)


class Llama(LlamaLike):
    drafts = ("EAGLE", *Decoder.drafts)

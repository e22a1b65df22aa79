"""Llama 1 to 3, and the models that use its layout."""

from typing import Self

from jax.typing import DTypeLike

from jaxserve.models.config import Settings
from jaxserve.models.layers.attention import Attention, AttentionConfig
from jaxserve.models.layers.decoder import Decoder, DecoderConfig, DecoderLayer
from jaxserve.models.layers.mlp import ACTIVATIONS, GatedMLP


class Llama(Decoder):
    @classmethod
    def from_config(cls, config: Settings, dtype: DTypeLike) -> Self:
        return cls(*cls.stack(config, cls.attention_config(config), dtype), dtype)

    @staticmethod
    def stack(
        config: Settings, attention: AttentionConfig, dtype: DTypeLike
    ) -> tuple[DecoderConfig, list[DecoderLayer]]:
        config.expect(rope_interleaved=False)
        decoder = DecoderConfig.from_config(config, attention.rope)
        width, bias = config.integer("intermediate_size"), config.flag("mlp_bias", False)
        activation = config.choice("hidden_act", ACTIVATIONS, "silu")

        def layer() -> DecoderLayer:
            mlp = GatedMLP(decoder.hidden_size, width, dtype, activation=activation, bias=bias)
            return DecoderLayer(decoder, Attention(attention, dtype), mlp, dtype)

        return decoder, [layer() for _ in range(decoder.num_layers)]

    @classmethod
    def attention_config(cls, config: Settings) -> AttentionConfig:
        return AttentionConfig.from_config(config)

"""Llama 1 to 3, and the models that use its layout."""

from jax.typing import DTypeLike

from jaxserve.models.config import Settings
from jaxserve.models.layers.attention import Attention, AttentionConfig
from jaxserve.models.layers.decoder import Decoder, DecoderConfig, DecoderLayer
from jaxserve.models.layers.mlp import ACTIVATIONS, GatedMLP


class Llama(Decoder):
    tensor_names = {
        **Decoder.tensor_names,
        "layers.*.attention.qkv": tuple(f"model.layers.*.self_attn.{part}_proj" for part in "qkv"),
        "layers.*.attention.out": "model.layers.*.self_attn.o_proj",
        "layers.*.mlp.gate_up": ("model.layers.*.mlp.gate_proj", "model.layers.*.mlp.up_proj"),
        "layers.*.mlp.down": "model.layers.*.mlp.down_proj",
    }

    @classmethod
    def from_config(cls, config: Settings, dtype: DTypeLike) -> "Llama":
        if config.flag("rope_interleaved", False):
            raise config.refuse("rope_interleaved", "false")
        attention = AttentionConfig.from_config(config)
        decoder = DecoderConfig.from_config(config, attention.rope)
        width, bias = config.integer("intermediate_size"), config.flag("mlp_bias", False)
        activation = config.choice("hidden_act", ACTIVATIONS, "silu")

        def layer() -> DecoderLayer:
            mlp = GatedMLP(decoder.hidden_size, width, dtype, activation=activation, bias=bias)
            return DecoderLayer(decoder, Attention(attention, dtype), mlp, dtype)

        return cls(decoder, [layer() for _ in range(decoder.num_layers)], dtype)

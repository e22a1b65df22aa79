"""Granite 3 and its mixtures: Llama with four scales."""

from dataclasses import replace

from jax.typing import DTypeLike

from jaxserve.models.config import Settings
from jaxserve.models.decoders.llama import LlamaLike
from jaxserve.models.decoders.mistral import normalized_routing
from jaxserve.models.layers.attention import AttentionConfig
from jaxserve.models.layers.contracts import FeedForward
from jaxserve.models.layers.decoder import DecoderConfig
from jaxserve.models.layers.moe import MoE, MoEConfig, expert_names
from jaxserve.models.layers.rope import Rope


class Granite(LlamaLike):
    @classmethod
    def decoder_config(cls, config: Settings, rope: Rope) -> DecoderConfig:
        return replace(
            super().decoder_config(config, rope),
            embed_scale=config.number("embedding_multiplier", 1.0),
            residual_scale=config.number("residual_multiplier", 1.0),
            logit_divisor=config.number("logits_scaling", 1.0),
        )

    @classmethod
    def attention_config(cls, config: Settings) -> AttentionConfig:
        return replace(super().attention_config(config), scale=config.number("attention_multiplier", 1.0))


class GraniteMoe(Granite):
    tensor_names = {**Granite.tensor_names, **expert_names(block="block_sparse_moe", router="router.layer")}
    # Its experts are always stacked. The last name is transformers' in memory.
    other_spellings = {
        r"\.input_linear\.weight": ".experts.gate_up_proj",
        r"\.output_linear\.weight": ".experts.down_proj",
        r"\.router\.weight": ".router.layer.weight",
    }

    @classmethod
    def feed_forward(cls, config: Settings, layer: int, dtype: DTypeLike) -> FeedForward:
        return MoE(MoEConfig.from_config(config, normalized_routing(config), width_key="intermediate_size"), dtype)

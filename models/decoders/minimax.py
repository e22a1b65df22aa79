"""MiniMax M2 to M2.7: Mixtral's layout, with sigmoid routing and norms that span all heads."""

from dataclasses import replace

from jax.typing import DTypeLike

from jaxserve.models.config import Settings
from jaxserve.models.decoders.llama import LlamaLike
from jaxserve.models.decoders.mistral import Mixtral, normalized_routing
from jaxserve.models.layers.attention import AttentionConfig
from jaxserve.models.layers.contracts import FeedForward
from jaxserve.models.layers.moe import MoE, MoEConfig


class MiniMaxM2(LlamaLike):
    tensor_names = Mixtral.tensor_names
    other_spellings = Mixtral.other_spellings
    defaults = {"rope_theta": 5e6, "head_dim": 128, "max_position_embeddings": 196_608}

    @classmethod
    def attention_config(cls, config: Settings) -> AttentionConfig:
        config.expect(use_qk_norm=True, qk_norm_type="per_layer", sliding_window=None)
        head_dim = config.integer("head_dim")
        if (rotated := config.integer("rotary_dim", head_dim)) > head_dim or rotated % 2:
            raise config.refuse("rotary_dim", f"even, and at most head_dim ({head_dim})")
        # The half keeps the share's product with head_dim from rounding down.
        attention = super().attention_config(config.with_defaults(partial_rotary_factor=(rotated + 0.5) / head_dim))
        return replace(attention, qk_norm_eps=config.number("rms_norm_eps", 1e-6), norms_span_heads=True)

    @classmethod
    def feed_forward(cls, config: Settings, layer: int, dtype: DTypeLike) -> FeedForward:
        config.expect(scoring_func="sigmoid", use_routing_bias=True, shared_intermediate_size=0)
        routing = replace(normalized_routing(config), sigmoid=True)
        return MoE(MoEConfig.from_config(config, routing, biased=True, width_key="intermediate_size"), dtype)

"""gpt-oss: attention with sinks, in alternating local and global layers, and experts with biases and a clamped gate."""

from dataclasses import replace

from jax.typing import DTypeLike

from jaxserve.kernels.experts import Gate
from jaxserve.models.config import Settings
from jaxserve.models.decoders.llama import LlamaLike
from jaxserve.models.decoders.mistral import normalized_routing
from jaxserve.models.layers.attention import AttentionConfig, layer_windows
from jaxserve.models.layers.contracts import FeedForward
from jaxserve.models.layers.moe import MoE, MoEConfig, expert_names

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(LlamaLike):
    tensor_names = {**LlamaLike.tensor_names, **expert_names(router="router")}
    interleaves_experts = True
    defaults = {
        "head_dim": 64,
        "num_key_value_heads": 8,
        "attention_bias": True,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 131_072,
        "rope_theta": 150_000.0,
        "rope_parameters": _YARN,
    }

    @classmethod
    def attention_config(cls, config: Settings) -> AttentionConfig:
        return replace(super().attention_config(config), sinks=True)

    @classmethod
    def windows(cls, config: Settings, layers: int) -> list[int | None]:
        window = config.integer_or_null("sliding_window", 128)
        return layer_windows(config, window, [index % 2 == 0 for index in range(layers)])

    @classmethod
    def feed_forward(cls, config: Settings, layer: int, dtype: DTypeLike) -> FeedForward:
        experts = MoEConfig.from_config(config, normalized_routing(config), width_key="intermediate_size")
        gate = Gate(slope=config.number("swiglu_alpha", 1.702), shift=1.0, limit=config.number("swiglu_limit", 7.0))
        return MoE(replace(experts, gate=gate, linear_biases=True), dtype)

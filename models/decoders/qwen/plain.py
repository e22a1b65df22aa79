"""Qwen2 and 2.5, Qwen3, and Qwen3's mixtures."""

from dataclasses import replace

from jax.typing import DTypeLike

from jaxserve.kernels.routing import Routing
from jaxserve.models.config import Settings
from jaxserve.models.decoders.llama import LlamaLike
from jaxserve.models.layers.attention import AttentionConfig, layer_windows
from jaxserve.models.layers.contracts import FeedForward
from jaxserve.models.layers.moe import MoE, MoEConfig, expert_names


class _Qwen(LlamaLike):
    defaults = {"max_position_embeddings": 32_768}

    @classmethod
    def windows(cls, config: Settings, layers: int) -> list[int | None]:
        first = config.integer("max_window_layers", 28, minimum=0)
        return layer_windows(config, _window(config), [index >= first for index in range(layers)])


class Qwen2(_Qwen):
    @classmethod
    def attention_config(cls, config: Settings) -> AttentionConfig:
        return replace(super().attention_config(config), qkv_bias=True, out_bias=False)


class Qwen3(_Qwen):
    defaults = _Qwen.defaults | {"head_dim": 128}
    other_spellings = {r"^(?=embed_tokens\.|layers\.|norm\.)": "model."}  # Qwen3-Embedding's.

    @classmethod
    def attention_config(cls, config: Settings) -> AttentionConfig:
        return replace(super().attention_config(config), qk_norm_eps=config.number("rms_norm_eps", 1e-6))


class Qwen3Moe(Qwen3):
    tensor_names = {**Qwen3.tensor_names, **expert_names(router="gate")}
    defaults = _Qwen.defaults

    @classmethod
    def windows(cls, config: Settings, layers: int) -> list[int | None]:
        return [_window(config)] * layers

    @classmethod
    def feed_forward(cls, config: Settings, layer: int, dtype: DTypeLike) -> FeedForward:
        if not has_experts(config, layer):
            return super().feed_forward(config, layer, dtype)
        # transformers 5 saves the count under the second name.
        key = "num_local_experts" if "num_local_experts" in config and "num_experts" not in config else "num_experts"
        routing = Routing(
            experts=config.integer(key),
            top_k=config.integer("num_experts_per_tok"),
            normalize=config.flag("norm_topk_prob", False),
        )
        return MoE(MoEConfig.from_config(config, routing), dtype)


def has_experts(config: Settings, layer: int) -> bool:
    if not isinstance(dense := config.get("mlp_only_layers", []), list) or {*map(type, dense)} - {int}:
        raise config.refuse("mlp_only_layers", "a list of layer numbers")
    return layer not in dense and (layer + 1) % config.integer("decoder_sparse_step", 1) == 0


def _window(config: Settings) -> int | None:
    """Published configs give a size though they turn the window off."""
    return config.integer_or_null("sliding_window", 4096) if config.flag("use_sliding_window", False) else None

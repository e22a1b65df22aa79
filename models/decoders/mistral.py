"""Mistral and Ministral, Ministral 3, the text of Mistral's vision models, and Mixtral."""

from dataclasses import replace
from typing import ClassVar, Self

from jax.typing import DTypeLike

from jaxserve.kernels.routing import Routing
from jaxserve.models.config import Settings
from jaxserve.models.decoders.llama import LlamaLike
from jaxserve.models.layers.attention import AttentionConfig, layer_windows
from jaxserve.models.layers.contracts import FeedForward
from jaxserve.models.layers.moe import MoE, MoEConfig, expert_names


class Mistral(LlamaLike):
    defaults = {"max_position_embeddings": 131_072}
    default_window: ClassVar[int | None] = 4096

    @classmethod
    def windows(cls, config: Settings, layers: int) -> list[int | None]:
        return layer_windows(config, config.integer_or_null("sliding_window", cls.default_window), [True] * layers)


class Ministral3(Mistral):
    defaults = {"max_position_embeddings": 262_144, "rms_norm_eps": 1e-5, "head_dim": 128}
    default_window = None

    @classmethod
    def attention_config(cls, config: Settings) -> AttentionConfig:
        rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
        growth = rope.number("llama_4_scaling_beta", allow_zero=True), rope.integer("original_max_position_embeddings")
        return replace(super().attention_config(config), query_growth=growth)


class Mistral3Text(LlamaLike):
    """Mistral Small 3.1 and Ministral 3 as they are published. Their vision tower is not loaded."""

    other_spellings = {r"^model\.language_model\.": "model.", r"^language_model\.": ""}

    @classmethod
    def from_config(cls, config: Settings, dtype: DTypeLike) -> Self:
        text, families = config.section("text_config"), {"mistral": Mistral, "ministral3": Ministral3}
        family = families[text.choice("model_type", families, "mistral")]
        tied = config.flag("tie_word_embeddings", text.flag("tie_word_embeddings", True))
        text = text.with_defaults(**family.defaults).with_values(tie_word_embeddings=tied)
        return cls(*family.stack(text, family.attention_config(text), dtype), dtype)

    def ignores(self, tensor: str) -> bool:
        unused = tensor.removeprefix("model.").startswith(("vision_tower.", "multi_modal_projector."))
        return unused or super().ignores(tensor)

    def name_in_transformers(self, name: str) -> str:
        return name.replace("model.", "model.language_model.", 1)


class Mixtral(Mistral):
    tensor_names = {
        **Mistral.tensor_names,
        **expert_names(
            block="block_sparse_moe", router="gate", bias="e_score_correction_bias", parts=("w1", "w3", "w2")
        ),
    }
    # transformers' names in memory, which it saves with `save_original_format=False`.
    other_spellings = {
        r"\.mlp\.": ".block_sparse_moe.",
        r"\.gate_proj\.": ".w1.",
        r"\.up_proj\.": ".w3.",
        r"\.down_proj\.": ".w2.",
    }
    defaults = Mistral.defaults | {"rope_theta": 1e6, "rms_norm_eps": 1e-5}
    default_window = None

    @classmethod
    def feed_forward(cls, config: Settings, layer: int, dtype: DTypeLike) -> FeedForward:
        return MoE(MoEConfig.from_config(config, normalized_routing(config), width_key="intermediate_size"), dtype)


def normalized_routing(config: Settings) -> Routing:
    """A softmax over the chosen experts alone."""
    experts, top_k = config.integer("num_local_experts"), config.integer("num_experts_per_tok")
    return Routing(experts=experts, top_k=top_k, normalize=True)

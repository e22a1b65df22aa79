"""Gemma 3, for text alone and with images."""

from dataclasses import replace
from typing import Self

from jax.typing import DTypeLike

from jaxserve.models.config import Settings
from jaxserve.models.layers.attention import FULL, SLIDING, Attention, AttentionConfig
from jaxserve.models.layers.decoder import Decoder, DecoderConfig, DecoderLayer
from jaxserve.models.layers.mlp import ACTIVATIONS, GatedMLP
from jaxserve.models.vision.gemma3 import Gemma3ImageEncoder
from jaxserve.models.vision.siglip import SiglipTower

_DEFAULTS = {  # Published configs leave most keys out.
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}


class Gemma3(Decoder):
    tensor_names = {
        **Decoder.tensor_names,
        "layers.*.after_attention": "model.layers.*.post_attention_layernorm",
        "layers.*.mlp_norm": "model.layers.*.pre_feedforward_layernorm",
        "layers.*.after_mlp": "model.layers.*.post_feedforward_layernorm",
    }

    @classmethod
    def from_config(cls, config: Settings, dtype: DTypeLike) -> Self:
        config = config.with_defaults(**_DEFAULTS)
        config.expect(attn_logit_softcapping=None, use_bidirectional_attention=False)
        attentions = {kind: _attention(config, kind) for kind in (SLIDING, FULL)}
        decoder = replace(
            DecoderConfig.from_config(config, attentions[FULL].rope),
            norm_offset=1.0,
            norms_results=True,
            embed_scale=config.integer("hidden_size") ** 0.5,
            logit_cap=config.number("final_logit_softcapping") if "final_logit_softcapping" in config else None,
        )
        width = config.integer("intermediate_size")
        activation = config.choice("hidden_activation", ACTIVATIONS, "gelu_pytorch_tanh")

        def layer(kind: str) -> DecoderLayer:
            mlp = GatedMLP(decoder.hidden_size, width, dtype, activation=activation)
            return DecoderLayer(decoder, Attention(attentions[kind], dtype), mlp, dtype)

        return cls(decoder, [layer(kind) for kind in _layer_kinds(config, decoder.num_layers)], dtype)


class Gemma3WithImages(Gemma3):
    tensor_names = {
        **Gemma3.tensor_names,
        **{f"vision.tower.{ours}": f"vision_tower.{theirs}" for ours, theirs in SiglipTower.tensor_names.items()},
        "vision.norm": "multi_modal_projector.mm_soft_emb_norm",
        "vision.projection": "multi_modal_projector.mm_input_projection_weight",
    }
    other_spellings = {
        r"^model\.(?=vision_tower|multi_modal_projector)": "",
        r"^vision_tower\.vision_model\.": "vision_tower.",
        r"^model\.language_model\.": "model.",
        r"^language_model\.": "",
    }

    @classmethod
    def from_config(cls, config: Settings, dtype: DTypeLike) -> Self:
        text = config.section("text_config")
        tied = config.flag("tie_word_embeddings", text.flag("tie_word_embeddings", True))
        model = super().from_config(text.with_values(tie_word_embeddings=tied), dtype)
        if "tie_word_embeddings" in config:  # It hides the inner key, so an override of that one has no effect.
            config.read.discard("text_config.tie_word_embeddings")
        model.vision = Gemma3ImageEncoder(config, model.config.hidden_size, dtype)
        return model

    def ignores(self, tensor: str) -> bool:
        unused = tensor.startswith(("vision_tower.head.", "vision_tower.embeddings.position_ids"))
        return unused or super().ignores(tensor)

    def name_in_transformers(self, name: str) -> str:
        return name.replace("model.", "model.language_model.", 1)


def _attention(config: Settings, kind: str) -> AttentionConfig:
    """Each kind of layer has its own rope. Older configs scale only the global one."""
    default_theta, theta_key = (1e4, "rope_local_base_freq") if kind == SLIDING else (1e6, "rope_theta")
    nested = config.section("rope_parameters")
    if isinstance(nested.get(kind), dict):
        rope = {"rope_theta": default_theta, "rope_parameters": nested.get(kind)}
    elif config.get("rope_parameters"):
        raise nested.refuse(kind, "an object")
    else:
        if (theta := config.number(theta_key, default_theta)) <= 1:
            raise config.refuse(theta_key, "above 1")
        rope = {"rope_theta": theta}
        rope["rope_scaling"] = config.get("rope_scaling") if kind == FULL else None
    attention = AttentionConfig.from_config(config.with_values(**{"rope_scaling": None} | rope))
    if kind == SLIDING and attention.rope.regime(2**31):
        raise nested.refuse(kind, "a rope that does not depend on the length")
    return replace(
        attention,
        window=config.integer("sliding_window", 4096) if kind == SLIDING else None,
        qk_norm_eps=config.number("rms_norm_eps", 1e-6),
        norm_offset=1.0,
        scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
    )


def _layer_kinds(config: Settings, layers: int) -> list[str]:
    every = 1 if "layer_types" in config else config.integer("sliding_window_pattern", 6)
    return config.by_layer(
        "layer_types", (SLIDING, FULL), [SLIDING if (n + 1) % every else FULL for n in range(layers)]
    )

"""Hunyuan V3 (Hy3)."""

from dataclasses import replace

from jax.typing import DTypeLike

from jaxserve.kernels.routing import Routing
from jaxserve.models.config import Settings
from jaxserve.models.layers.attention import Attention, AttentionConfig
from jaxserve.models.layers.decoder import Decoder, DecoderConfig, DecoderLayer, DecoderWithNextN, LayerMaker
from jaxserve.models.layers.mlp import GatedMLP
from jaxserve.models.layers.moe import MoE, MoEConfig, expert_names, sparse_layers


class HunyuanV3(DecoderWithNextN):
    tensor_names = {
        **Decoder.tensor_names,
        **expert_names(router="router.gate", bias="expert_bias", shared="shared_mlp"),
    }
    # transformers' names in memory, which it saves with `save_original_format=False`.
    other_spellings = {
        r"\.mlp\.gate\.": ".mlp.router.gate.",
        r"\.mlp\.e_score_correction_bias": ".mlp.expert_bias",
        r"\.mlp\.shared_experts\.": ".mlp.shared_mlp.",
    }
    nextn_names = DecoderWithNextN.nextn_names | {"norm": "model.layers.*.final_layernorm"}

    @classmethod
    def from_config(cls, config: Settings, dtype: DTypeLike) -> "HunyuanV3":
        decoder, layer = cls.blocks(config, dtype)
        return cls(decoder, [layer(sparse=each) for each in sparse_layers(config, decoder.num_layers)], dtype)

    @classmethod
    def blocks(cls, config: Settings, dtype: DTypeLike) -> tuple[DecoderConfig, LayerMaker]:
        config = config.with_defaults(
            rope_theta=11_158_840.0, rms_norm_eps=1e-5, head_dim=128, num_nextn_predict_layers=1
        )
        config.expect(moe_router_use_sigmoid=True, expert_hidden_dim=config.integer("moe_intermediate_size"))
        attention = AttentionConfig.from_config(config)
        decoder = DecoderConfig.from_config(config, attention.rope)
        if config.flag("qk_norm", True):
            attention = replace(attention, qk_norm_eps=decoder.norm_eps)
        routing = Routing(
            experts=config.integer("num_experts"),
            top_k=config.integer("num_experts_per_tok"),
            sigmoid=True,
            normalize=config.flag("route_norm", True),
            scale=config.number("router_scaling_factor", 2.826),
        )
        biased = config.flag("moe_router_enable_expert_bias", True)
        shared = config.integer("num_shared_experts", 1, minimum=0)
        moe = MoEConfig.from_config(config, routing, biased=biased, shared=shared)

        def layer(*, sparse: bool, number: int | None = None) -> DecoderLayer:
            mlp = (
                MoE(moe, dtype) if sparse else GatedMLP(decoder.hidden_size, config.integer("intermediate_size"), dtype)
            )
            return DecoderLayer(decoder, Attention(attention, dtype), mlp, dtype)

        return decoder, layer

    def name_in_transformers(self, name: str) -> str:
        return name.replace(".shared_mlp.", ".shared_experts.")

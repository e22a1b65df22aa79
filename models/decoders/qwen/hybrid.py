"""Qwen3.5 to 3.8, dense and mixture, and Qwen3-Next. Most of their layers have a gated delta net for attention."""

from dataclasses import replace
from typing import ClassVar, Self

from jax.typing import DTypeLike

from jaxserve.kernels.routing import Routing
from jaxserve.models.config import Settings
from jaxserve.models.decoders.qwen.plain import has_experts
from jaxserve.models.layers.attention import FULL, Attention, AttentionConfig
from jaxserve.models.layers.contracts import FeedForward
from jaxserve.models.layers.decoder import DecoderConfig, DecoderLayer, DecoderWithNextN, LayerMaker
from jaxserve.models.layers.mlp import GatedMLP
from jaxserve.models.layers.model import Fused, FusedTensors
from jaxserve.models.layers.moe import MoE, MoEConfig, expert_names
from jaxserve.models.mixers.delta_net import DeltaNet, DeltaNetConfig
from jaxserve.models.vision.qwen import TOWER_NAMES, QwenImageEncoder, with_grid_axes

LINEAR = "linear_attention"
_OURS, _THEIRS = "layers.*.attention", "model.layers.*.linear_attn"
_DEFAULTS = {"max_position_embeddings": 32_768, "head_dim": 256, "partial_rotary_factor": 0.25}


class Qwen35(DecoderWithNextN):
    tensor_names = {
        **DecoderWithNextN.tensor_names,
        **expert_names(router="gate", shared="shared_expert"),
        "layers.*.mlp.shared_gate": "model.layers.*.mlp.shared_expert_gate",
        f"{_OURS}.inputs": tuple(f"{_THEIRS}.in_proj_{part}" for part in "qkvz"),
        f"{_OURS}.gate": f"{_THEIRS}.in_proj_z",
        f"{_OURS}.rates": (f"{_THEIRS}.in_proj_b", f"{_THEIRS}.in_proj_a"),
        f"{_OURS}.taps": f"{_THEIRS}.conv1d.weight",
        f"{_OURS}.log_rates": f"{_THEIRS}.A_log",
        f"{_OURS}.rate_biases": f"{_THEIRS}.dt_bias",
        f"{_OURS}.norm": f"{_THEIRS}.norm",
        f"{_OURS}.result": f"{_THEIRS}.out_proj",
    }
    fused_tensors: ClassVar[FusedTensors] = {f"{_OURS}.inputs": Fused(f"{_THEIRS}.in_proj_qkv")}
    other_spellings = {r"^model\.language_model\.": "model.", r"^model\.mtp\.": "mtp.", r"^visual\.": "model.visual."}
    nextn_key = "mtp_num_hidden_layers"
    nextn_names = {
        "layer": "mtp.layers.0",
        "embed_norm": "mtp.pre_fc_norm_embedding",
        "state_norm": "mtp.pre_fc_norm_hidden",
        "join": "mtp.fc",
        "norm": "mtp.norm",
        "embed": "mtp.embed_tokens",
        "head": "mtp.lm_head",
    }
    joins_gate: ClassVar[bool] = False

    @classmethod
    def from_config(cls, config: Settings, dtype: DTypeLike) -> Self:
        decoder, full_layer = cls.blocks(config, dtype)
        config = cls.text_config(config)
        interval = config.integer("full_attention_interval", 4)
        usual = [LINEAR if (index + 1) % interval else FULL for index in range(decoder.num_layers)]
        if FULL not in (kinds := config.by_layer("layer_types", (LINEAR, FULL), usual)):
            every = f"full_attention_interval is {interval} and num_hidden_layers {decoder.num_layers}"
            raise config.refuse("layer_types", f"a list with at least one {FULL} ({every})")
        delta, layers = DeltaNetConfig.from_config(config, joins_gate=cls.joins_gate), []
        for index, kind in enumerate(kinds):
            sparse = cls.is_sparse(config, index)
            if kind == FULL:
                layers.append(full_layer(sparse=sparse))
            else:
                mlp = cls.feed_forward(config, dtype, sparse=sparse)
                layers.append(DecoderLayer(decoder, DeltaNet(delta, dtype), mlp, dtype))
        return cls(decoder, layers, dtype)

    @classmethod
    def text_config(cls, config: Settings) -> Settings:
        return config.with_defaults(**_DEFAULTS)

    @classmethod
    def blocks(cls, config: Settings, dtype: DTypeLike) -> tuple[DecoderConfig, LayerMaker]:
        """The layers with attention, of which the draft is one."""
        config = cls.text_config(config)
        config.expect(attn_output_gate=True)
        eps = config.number("rms_norm_eps", 1e-6)
        attention = replace(AttentionConfig.from_config(config), qk_norm_eps=eps, norm_offset=1.0, gated=True)
        attention = replace(attention, rope=with_grid_axes(attention.rope, config, [11, 11, 10]))
        drafts = config.integer(cls.nextn_key, 1, minimum=0)
        decoder = replace(DecoderConfig.from_config(config, attention.rope), norm_offset=1.0, draft_layers=drafts)

        def layer(*, sparse: bool, number: int | None = None) -> DecoderLayer:
            mlp = cls.feed_forward(config, dtype, sparse=sparse)
            return DecoderLayer(decoder, Attention(attention, dtype), mlp, dtype)

        return decoder, layer

    @classmethod
    def is_sparse(cls, config: Settings, layer: int) -> bool:
        """In a dense family, `feed_forward` takes no notice of this."""
        return True

    @classmethod
    def feed_forward(cls, config: Settings, dtype: DTypeLike, *, sparse: bool) -> FeedForward:
        return GatedMLP(config.integer("hidden_size"), config.integer("intermediate_size"), dtype)

    def ignores(self, tensor: str) -> bool:
        unused = tensor.startswith("mtp.") or (self.vision is None and tensor.startswith("model.visual."))
        return unused or tensor.endswith("rotary_emb.inv_freq")


class Qwen35Moe(Qwen35):
    @classmethod
    def normalizes(cls, config: Settings) -> bool:
        return True

    @classmethod
    def feed_forward(cls, config: Settings, dtype: DTypeLike, *, sparse: bool) -> FeedForward:
        if not sparse:
            return super().feed_forward(config, dtype, sparse=False)
        width = config.integer("moe_intermediate_size")
        shared, rest = divmod(config.integer("shared_expert_intermediate_size"), width)
        if rest:
            raise config.refuse("shared_expert_intermediate_size", f"a multiple of moe_intermediate_size ({width})")
        experts, top_k = config.integer("num_experts"), config.integer("num_experts_per_tok")
        routing = Routing(experts=experts, top_k=top_k, normalize=cls.normalizes(config))
        return MoE(replace(MoEConfig.from_config(config, routing, shared=shared), gates_shared=True), dtype)


class Qwen3Next(Qwen35Moe):
    fused_tensors = {
        f"{_OURS}.inputs": Fused(f"{_THEIRS}.in_proj_qkvz", by_head=True),
        f"{_OURS}.rates": Fused(f"{_THEIRS}.in_proj_ba", by_head=True),
    }
    joins_gate = True

    @classmethod
    def is_sparse(cls, config: Settings, layer: int) -> bool:
        return has_experts(config, layer)

    @classmethod
    def normalizes(cls, config: Settings) -> bool:
        return config.flag("norm_topk_prob", True)


class Qwen35WithImages(Qwen35):
    """As they are published."""

    tensor_names = {**Qwen35.tensor_names, **TOWER_NAMES}
    text_section = "text_config"

    @classmethod
    def from_config(cls, config: Settings, dtype: DTypeLike) -> Self:
        model = super().from_config(config, dtype)
        if "vision_config" in config:
            model.vision = QwenImageEncoder(config, model.config.hidden_size, len(model.layers), dtype, deep=False)
        return model

    @classmethod
    def text_config(cls, config: Settings) -> Settings:
        tied = config.flag("tie_word_embeddings", False)
        return super().text_config(config.section("text_config").with_values(tie_word_embeddings=tied))

    def name_in_transformers(self, name: str) -> str:
        return name.replace("model.", "model.language_model.", 1)


class Qwen35MoeWithImages(Qwen35WithImages, Qwen35Moe):
    pass

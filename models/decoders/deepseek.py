"""DeepSeek V2 and V2-Lite; and DeepSeek V3, R1 and Moonlight."""

from collections.abc import Callable
from typing import Any, ClassVar

from jax.typing import DTypeLike

from jaxserve.kernels.routing import Routing
from jaxserve.models.config import Settings
from jaxserve.models.layers.contracts import Mixer
from jaxserve.models.layers.decoder import Decoder, DecoderConfig, DecoderLayer, DecoderWithNextN, LayerMaker
from jaxserve.models.layers.mlp import GatedMLP
from jaxserve.models.layers.moe import MoE, MoEConfig, expert_names
from jaxserve.models.layers.rope import Rope
from jaxserve.models.mixers.latent_attention import LatentAttention, LatentConfig

_ATTENTION = "model.layers.*.self_attn"


class DeepseekV2(DecoderWithNextN):
    tensor_names = {
        **Decoder.tensor_names,
        **expert_names(router="gate", bias="gate.e_score_correction_bias", shared="shared_experts"),
        "layers.*.attention.q": f"{_ATTENTION}.q_proj",
        "layers.*.attention.kv_down": f"{_ATTENTION}.kv_a_proj_with_mqa",
        "layers.*.attention.down": (f"{_ATTENTION}.q_a_proj", f"{_ATTENTION}.kv_a_proj_with_mqa"),
        "layers.*.attention.q_norm": f"{_ATTENTION}.q_a_layernorm",
        "layers.*.attention.q_up": f"{_ATTENTION}.q_b_proj",
        "layers.*.attention.kv_norm": f"{_ATTENTION}.kv_a_layernorm",
        "layers.*.attention.kv_up": f"{_ATTENTION}.kv_b_proj",
    }
    defaults: ClassVar[dict[str, Any]] = {"scoring_func": "softmax", "topk_method": "greedy", "norm_topk_prob": False}
    scales_normalized_weights: ClassVar[bool] = False
    """V2's own code normalises or scales. V3's does both."""

    @classmethod
    def from_config(cls, config: Settings, dtype: DTypeLike) -> "DeepseekV2":
        decoder, layer = cls.blocks(config, dtype)
        sparse = cls.sparse_layers(config.with_defaults(**cls.defaults), decoder.num_layers)
        return cls(decoder, [layer(sparse=each, number=number) for number, each in enumerate(sparse)], dtype)

    @classmethod
    def sparse_layers(cls, config: Settings, layers: int) -> list[bool]:
        first, every = config.integer("first_k_dense_replace", 0, minimum=0), config.integer("moe_layer_freq", 1)
        return [index >= first and index % every == 0 for index in range(layers)]

    @classmethod
    def mixers(cls, config: Settings, dtype: DTypeLike) -> tuple[Rope, Callable[[int | None], Mixer]]:
        """The rope, and what makes each layer's attention from its number."""
        attention = LatentConfig.from_config(config)
        return attention.rope, lambda _: LatentAttention(attention, dtype)

    @classmethod
    def blocks(cls, config: Settings, dtype: DTypeLike) -> tuple[DecoderConfig, LayerMaker]:
        config = config.with_defaults(**cls.defaults)
        rope, mixer = cls.mixers(config, dtype)
        decoder = DecoderConfig.from_config(config, rope)
        method = config.choice("topk_method", ("greedy", "group_limited_greedy", "noaux_tc"))
        shared = config.integer("n_shared_experts", 0, minimum=0)
        moe = MoEConfig.from_config(config, cls._routing(config, method), biased=method == "noaux_tc", shared=shared)

        def layer(*, sparse: bool, number: int | None = None) -> DecoderLayer:
            mlp = (
                MoE(moe, dtype) if sparse else GatedMLP(decoder.hidden_size, config.integer("intermediate_size"), dtype)
            )
            return DecoderLayer(decoder, mixer(number), mlp, dtype)

        return decoder, layer

    @classmethod
    def _routing(cls, config: Settings, method: str) -> Routing:
        experts, top_k = config.integer("n_routed_experts"), config.integer("num_experts_per_tok")
        groups = 1 if method == "greedy" else config.integer("n_group")
        top_groups = 1 if method == "greedy" else config.integer("topk_group")
        group_rank = 2 if method == "noaux_tc" else 1
        if experts % groups or experts // groups < group_rank:
            raise config.refuse(
                "n_group", f"a divisor of n_routed_experts ({experts}) that leaves {group_rank} in a group"
            )
        if top_groups > groups:
            raise config.refuse("topk_group", f"at most n_group ({groups})")
        normalize = config.flag("norm_topk_prob", False) and (top_k > 1 or cls.scales_normalized_weights)
        scaled = cls.scales_normalized_weights or not normalize
        return Routing(
            experts=experts,
            top_k=top_k,
            sigmoid=config.choice("scoring_func", ("softmax", "sigmoid")) == "sigmoid",
            groups=groups,
            top_groups=top_groups,
            group_rank=group_rank,
            normalize=normalize,
            scale=config.number("routed_scaling_factor", 1.0) if scaled else 1.0,
        )


class DeepseekV3(DeepseekV2):
    defaults = {
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "num_nextn_predict_layers": 1,
    }
    scales_normalized_weights = True

"""GLM-4.5 to 4.7, and GLM-4.7-Flash. Both have DeepSeek V3's experts and NextN layer."""

from collections.abc import Callable
from dataclasses import replace

from jax.typing import DTypeLike

from jaxserve.models.config import Settings
from jaxserve.models.decoders.deepseek import DeepseekV3
from jaxserve.models.layers.attention import Attention, AttentionConfig
from jaxserve.models.layers.contracts import Mixer
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.layers.moe import sparse_layers
from jaxserve.models.layers.rope import Rope

_DEFAULTS = DeepseekV3.defaults | {"rms_norm_eps": 1e-5, "n_group": 1, "topk_group": 1, "n_shared_experts": 1}


class Glm4Moe(DeepseekV3):
    """With grouped-query attention."""

    tensor_names = {**DeepseekV3.tensor_names, **Decoder.tensor_names}
    defaults = _DEFAULTS | {
        "routed_scaling_factor": 1.0,
        "first_k_dense_replace": 1,
        "partial_rotary_factor": 0.5,
        "max_position_embeddings": 131_072,
    }

    @classmethod
    def mixers(cls, config: Settings, dtype: DTypeLike) -> tuple[Rope, Callable[[int | None], Mixer]]:
        eps = config.number("rms_norm_eps") if config.flag("use_qk_norm", False) else None
        attention = replace(AttentionConfig.from_config(config), out_bias=False, qk_norm_eps=eps)
        return attention.rope, lambda _: Attention(attention, dtype)


class Glm4MoeLite(DeepseekV3):
    defaults = _DEFAULTS | {"routed_scaling_factor": 1.8, "max_position_embeddings": 202_752}

    @classmethod
    def sparse_layers(cls, config: Settings, layers: int) -> list[bool]:
        return sparse_layers(config, layers)

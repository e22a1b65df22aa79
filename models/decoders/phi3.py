"""Phi-3, Phi-3.5-mini and Phi-4-mini: Llama with fused tensors, longrope and an optional window."""

from typing import ClassVar, Self

from jax.typing import DTypeLike

from jaxserve.models.config import Settings
from jaxserve.models.decoders.llama import LlamaLike
from jaxserve.models.layers.model import Fused, FusedTensors

_ORIGINAL = "original_max_position_embeddings"


class Phi3(LlamaLike):
    fused_tensors: ClassVar[FusedTensors] = {
        "layers.*.attention.qkv": Fused("model.layers.*.self_attn.qkv_proj"),
        "layers.*.mlp.gate_up": Fused("model.layers.*.mlp.gate_up_proj"),
    }

    @classmethod
    def from_config(cls, config: Settings, dtype: DTypeLike) -> Self:
        config.expect(attention_bias=False, mlp_bias=False, lm_head_bias=False, full_attn_mod=1, interpolate_factor=1)
        config = config.with_defaults(rms_norm_eps=1e-5, max_position_embeddings=4096)
        for key in ("rope_scaling", "rope_parameters"):
            rope = config.section(key)
            # The first releases called longrope `su`, then `yarn`, which means something else in other families.
            if rope.get("rope_type", rope.get("type")) in ("su", "yarn", "longrope"):
                original = config.integer(_ORIGINAL, rope.integer(_ORIGINAL, 4096), minimum=2)
                config = config.with_values(**{key: config.get(key) | {"rope_type": "longrope", _ORIGINAL: original}})
        return super().from_config(config, dtype)

    @classmethod
    def windows(cls, config: Settings, layers: int) -> list[int | None]:
        return [config.integer_or_null("sliding_window", None)] * layers

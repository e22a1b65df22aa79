"""InternLM2 and 2.5: Llama under other names, with queries, keys and values interleaved in one tensor."""

from typing import ClassVar, Self

from jax.typing import DTypeLike

from jaxserve.models.config import Settings
from jaxserve.models.decoders.llama import LlamaLike
from jaxserve.models.layers.model import Fused, FusedTensors


class InternLM2(LlamaLike):
    tensor_names = {
        "embed": "model.tok_embeddings",
        "layers.*.attention_norm": "model.layers.*.attention_norm",
        "layers.*.attention.qkv": tuple(f"model.layers.*.attention.w{part}" for part in "qkv"),
        "layers.*.attention.cache_scales": LlamaLike.tensor_names["layers.*.attention.cache_scales"],
        "layers.*.attention.out": "model.layers.*.attention.wo",
        "layers.*.mlp.gate_up": ("model.layers.*.feed_forward.w1", "model.layers.*.feed_forward.w3"),
        "layers.*.mlp.down": "model.layers.*.feed_forward.w2",
        "layers.*.mlp_norm": "model.layers.*.ffn_norm",
        "norm": "model.norm",
        "head": "output",
    }
    fused_tensors: ClassVar[FusedTensors] = {
        "layers.*.attention.qkv": Fused("model.layers.*.attention.wqkv", by_head=True)
    }

    @classmethod
    def from_config(cls, config: Settings, dtype: DTypeLike) -> Self:
        bias = config.flag("bias", True)
        config.expect(attention_bias=bias, mlp_bias=False)
        return super().from_config(config.with_defaults(attention_bias=bias), dtype)

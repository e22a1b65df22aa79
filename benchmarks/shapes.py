"""Model shapes to run with random weights, and the least time that the H100 could take on them."""

import json
import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

BYTES_PER_SECOND = 2.93e12
"""A device-to-device copy on the reference H100."""
FLOPS_PER_SECOND = 639e12
"""bf16 matrix products there, sustained through 32 layers."""

_LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "rms_norm_eps": 1e-5}

_YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
_MLA = {
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "max_position_embeddings": 163_840,
}

SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.1-8b": _LLAMA
    | {
        "vocab_size": 128_256,
        "hidden_size": 4096,
        "intermediate_size": 14_336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "rope_theta": 500_000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
    "deepseek-v2-lite": _MLA
    | {
        "architectures": ["DeepseekV2ForCausalLM"],
        "model_type": "deepseek_v2",
        "vocab_size": 102_400,
        "hidden_size": 2048,
        "intermediate_size": 10_944,
        "moe_intermediate_size": 1408,
        "num_hidden_layers": 27,
        "first_k_dense_replace": 1,
        "num_attention_heads": 16,
        "q_lora_rank": None,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "rope_scaling": _YARN | {"mscale": 0.707, "mscale_all_dim": 0.707},
    },
    "deepseek-v3": _MLA
    | {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "vocab_size": 129_280,
        "hidden_size": 7168,
        "intermediate_size": 18_432,
        "moe_intermediate_size": 2048,
        "num_hidden_layers": 61,
        "first_k_dense_replace": 3,
        "num_attention_heads": 128,
        "q_lora_rank": 1536,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "hy3": {
        "architectures": ["HYV3ForCausalLM"],
        "model_type": "hy_v3",
        "vocab_size": 120_832,
        "hidden_size": 4096,
        "intermediate_size": 13_312,
        "moe_intermediate_size": 1536,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "num_experts": 192,
        "num_experts_per_tok": 8,
        "max_position_embeddings": 262_144,
    },
    "gemma-3-4b": {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "text_config": {
            "hidden_size": 2560,
            "intermediate_size": 10_240,
            "num_hidden_layers": 34,
            "sliding_window": 1024,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        "vision_config": {
            "hidden_size": 1152,
            "intermediate_size": 4304,
            "num_hidden_layers": 27,
            "num_attention_heads": 16,
            "image_size": 896,
            "patch_size": 14,
        },
        "vocab_size": 262_208,
    },
    "tiny": _LLAMA
    | {
        "vocab_size": 512,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 16_384,
    },
}
# The real widths, and as many layers as fit one GPU: a dense one, then those with experts.
SHAPES["deepseek-v3-3-layers"] = SHAPES["deepseek-v3"] | {"num_hidden_layers": 3, "first_k_dense_replace": 1}
SHAPES["hy3-6-layers"] = SHAPES["hy3"] | {"num_hidden_layers": 6}
SHAPES["tiny-deep"] = SHAPES["tiny"] | {"num_hidden_layers": 7}
SHAPES["tiny-moe"] = (
    SHAPES["deepseek-v2-lite"]
    | SHAPES["tiny"]
    | {
        "architectures": ["DeepseekV2ForCausalLM"],
        "model_type": "deepseek_v2",
        "num_key_value_heads": 4,
        "moe_intermediate_size": 16,
        "kv_lora_rank": 32,
    }
)

_QUANTIZED = {
    "fp8": {"quant_method": "fp8"},
    "block-fp8": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128},
}
SHAPES |= {
    f"{name}-{suffix}": SHAPES[name] | {"quantization_config": settings}
    for name in ("llama-3.1-8b", "deepseek-v2-lite", "tiny")
    for suffix, settings in _QUANTIZED.items()
}


def eagle3_for(target: dict[str, Any]) -> dict[str, Any]:
    """The published drafts' shape: one of the target's layers, and a vocabulary of 32,000."""
    return target | {"num_hidden_layers": 1, "draft_vocab_size": min(target["vocab_size"], 32_000)}


@contextmanager
def config_folder(config: dict[str, Any]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        yield folder


@dataclass(frozen=True)
class Costs:
    """Calculated from a model's shapes, for evenly spread routing. Products are counted at bfloat16's rate."""

    common_weights: int
    """Those of the layers that every token is multiplied by."""
    routed_weights: int
    routed_share: float
    """The part of the routed experts that one token takes."""
    head_weights: int
    cached_values: int
    """For one token, over all layers."""
    weight_bytes: float
    """Of one weight in a layer. The head and the cache take two a value."""

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Costs":
        import jax

        from jaxserve.models.config import Arrangement, Settings
        from jaxserve.models.layers.contracts import paged_specs
        from jaxserve.models.registry import build_model

        model = build_model(Settings(config, arrangement=Arrangement(fuse_shared=False)), jax.numpy.bfloat16)
        blocks = [layer.mlp for layer in model.layers if layer.mlp.experts_per_token]
        routed = sum(block.gate_up.weight.size + block.down.weight.size for block in blocks)
        method = config.get("quantization_config", {}).get("quant_method")
        return cls(
            common_weights=sum(leaf.size for leaf in jax.tree.leaves(model.layers)) - routed,
            routed_weights=routed,
            routed_share=blocks[0].routing.top_k / blocks[0].routing.experts if blocks else 0,
            head_weights=model.embed.weight.size,
            cached_values=sum(math.prod(spec.shape) for spec in paged_specs(model.cache_specs)),
            weight_bytes={None: 2, "fp8": 1, "awq": 0.5 + 2.5 / 128}[method],
        )

    def decode_seconds(self, contexts: Sequence[float]) -> float:
        """One step: the slower of reading and multiplying by the weights, plus reading the cache."""
        batch = len(contexts)
        weights = self.common_weights + self.routed_weights * (1 - (1 - self.routed_share) ** batch)
        read = self.weight_bytes * weights + 2 * self.head_weights
        multiply = self.prefill_seconds(batch) + 2 * self.head_weights * batch / FLOPS_PER_SECOND
        return max(read / BYTES_PER_SECOND, multiply) + 2 * self.cached_values * sum(contexts) / BYTES_PER_SECOND

    def prefill_seconds(self, tokens: int) -> float:
        """The layers' matrix products alone, without attention."""
        return 2 * (self.common_weights + self.routed_weights * self.routed_share) * tokens / FLOPS_PER_SECOND

"""Model shapes to run with random weights."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

_LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "rms_norm_eps": 1e-5}

_YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
_MLA = {
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "max_position_embeddings": 163_840,
}

_DELTA = {
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}


def _decoder(
    family: str, kind: str, vocab: int, hidden: int, width: int, layers: int, *, heads: tuple[int, int, int]
) -> dict[str, Any]:
    """`heads` are those of the queries, those of the keys, and their size."""
    sizes = {"vocab_size": vocab, "hidden_size": hidden, "intermediate_size": width, "num_hidden_layers": layers}
    sizes |= dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True))
    return {"architectures": [f"{family}ForCausalLM"], "model_type": kind, "max_position_embeddings": 40_960, **sizes}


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
    "qwen3-0.6b": _decoder("Qwen3", "qwen3", 151_936, 1024, 3072, 28, heads=(16, 8, 128))
    | {"tie_word_embeddings": True},
    "qwen3-4b": _decoder("Qwen3", "qwen3", 151_936, 2560, 9728, 36, heads=(32, 8, 128)) | {"tie_word_embeddings": True},
    "qwen3-8b": _decoder("Qwen3", "qwen3", 151_936, 4096, 12_288, 36, heads=(32, 8, 128)),
    "qwen3-14b": _decoder("Qwen3", "qwen3", 151_936, 5120, 17_408, 40, heads=(40, 8, 128)),
    "qwen2.5-7b": _decoder("Qwen2", "qwen2", 152_064, 3584, 18_944, 28, heads=(28, 4, 128)),
    "qwen3-30b-a3b": _decoder("Qwen3Moe", "qwen3_moe", 151_936, 2048, 6144, 48, heads=(32, 4, 128))
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    "qwen3.5-27b": _decoder("Qwen3_5", "qwen3_5_text", 248_320, 5120, 17_408, 64, heads=(24, 4, 256))
    | _DELTA
    | {"linear_num_value_heads": 48},
    "qwen3.5-35b-a3b": _decoder("Qwen3_5Moe", "qwen3_5_moe_text", 248_320, 2048, 512, 40, heads=(16, 2, 256))
    | _DELTA
    | {"linear_num_value_heads": 32, "num_experts": 256, "num_experts_per_tok": 8}
    | {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    "gpt-oss-20b": _decoder("GptOss", "gpt_oss", 201_088, 2880, 2880, 24, heads=(64, 8, 64))
    | {
        "attention_bias": True,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "sliding_window": 128,
        "swiglu_limit": 7.0,
        "layer_types": ["sliding_attention", "full_attention"] * 12,
        "quantization_config": {
            "quant_method": "mxfp4",
            "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
        },
    },
    "gemma-4-26b-a4b": _decoder("Gemma4", "gemma4_text", 262_144, 2816, 2112, 30, heads=(16, 8, 256))
    | {
        "attention_k_eq_v": True,
        "global_head_dim": 512,
        "num_global_key_value_heads": 2,
        "sliding_window": 1024,
        "layer_types": [*["sliding_attention"] * 5, "full_attention"] * 5,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "final_logit_softcapping": 30.0,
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
SHAPES["deepseek-v3.2-3-layers"] = SHAPES["deepseek-v3-3-layers"] | {
    "architectures": ["DeepseekV32ForCausalLM"],
    "model_type": "deepseek_v32",
    "index_head_dim": 128,
    "index_n_heads": 64,
    "index_topk": 2048,
}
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
SHAPES["qwen3.5-35b-a3b-block-fp8"] = SHAPES["qwen3.5-35b-a3b"] | {"quantization_config": _QUANTIZED["block-fp8"]}


def dflash_for(target: dict[str, Any]) -> dict[str, Any]:
    """The published drafts' shape: five layers at the target's widths, and a block of 16."""
    own = {"architectures": ["DFlashDraftModel"], "num_hidden_layers": 5, "block_size": 16, "mask_token_id": 0}
    return target | own | {"num_target_layers": target["num_hidden_layers"]}


def eagle3_for(target: dict[str, Any]) -> dict[str, Any]:
    """The published drafts' shape: one of the target's layers, and a vocabulary of 32,000."""
    return target | {"num_hidden_layers": 1, "draft_vocab_size": min(target["vocab_size"], 32_000)}


@contextmanager
def config_folder(config: dict[str, Any]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        yield folder

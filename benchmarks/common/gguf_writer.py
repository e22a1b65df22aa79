"""Writes a transformers model as GGUF, with the names, keys and row orders that llama.cpp's converter gives it."""

import json
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

_ARCHITECTURES = {"llama": "llama", "phi3": "phi3", "gemma3_text": "gemma3"}
_ARCHITECTURES |= {"mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "qwen3_moe": "qwen3moe"}


def write_gguf(
    path: Path,
    model: Any,
    type_of: Callable[[str], str],
    keys: Mapping[str, Any] | None = None,
    *,
    split_kv_b: bool = True,
    tensors_each: int = 0,
) -> None:
    """`type_of` gives a matrix's type from its name in the file. `model` is left with the dequantized weights.

    `keys` are added to the metadata, or with None left out.
    """
    config, architecture = model.config, _ARCHITECTURES.get(model.config.model_type, "deepseek2")
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=tensors_each)
    own = {f"{architecture}.{key}": value for key, value in _keys(config, architecture, split_kv_b).items()}
    for key, value in (own | dict(keys or {})).items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)
    for name, values in _rope_tensors(model).items():
        writer.add_tensor(f"{name}.weight", np.array(values, np.float32))

    family = next(family for family, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, random = gguf.get_tensor_name_map(family, config.num_hidden_layers), np.random.default_rng(0)
    for name, weight in _views(model, split_kv_b).items():
        name = names.get_name(name, (".weight", ".bias"))
        kind = Type[type_of(name)] if weight.ndim > 1 and "gate_inp" not in name else Type.F32
        offset = np.float32(architecture == "gemma3" and "norm" in name)
        stored = np.array(_quantize(weight + offset, kind, random), order="C")
        weight[...] = gguf.dequantize(stored, kind) - offset
        if architecture == "llama" and re.search(r"attn_[qk]\.", name):
            stored = stored.reshape(-1, 2, config.head_dim // 2, *stored.shape[1:]).swapaxes(1, 2).reshape(stored.shape)
        writer.add_tensor(name, stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def byte_pair_keys(tokenizer_json: str, pre: str) -> dict[str, Any]:
    """The metadata of a byte-level tokenizer."""
    tokenizer = json.loads(tokenizer_json)
    added = {token["content"]: token for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    tokens = sorted(ids, key=ids.__getitem__)
    keys = {
        "model": "gpt2",
        "pre": pre,
        "tokens": tokens,
        "token_type": [1 if text not in added else 3 if added[text]["special"] else 4 for text in tokens],
        "merges": [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]],
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


_FACTORS = {
    Type.Q4_K: (slice(4), [1 / 260, 7.5 / 260]),
    Type.Q5_K: (slice(4), [1 / 530, 15.5 / 530]),
    Type.Q6_K: (slice(208, None), [1 / 1370]),
}
"""Where a K-quant's block has its factors, and those that give random codes a mean of 0 and a deviation of 1."""


def _quantize(weight: np.ndarray, kind: Type, random: np.random.Generator) -> np.ndarray:
    """The package cannot write K-quants, so those are random blocks with about the same spread as `weight`."""
    if kind not in _FACTORS:
        return gguf.quantize(np.ascontiguousarray(weight), kind)
    blocks = random.integers(0, 256, (weight.size // 256, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    place, factors = _FACTORS[kind]
    scales = weight.std() * random.uniform(0.8, 1.2, (len(blocks), len(factors))) * factors
    blocks[:, place] = scales.astype(np.float16).view(np.uint8)
    return blocks.reshape(*weight.shape[:-1], -1)


def _views(model: Any, split_kv_b: bool) -> dict[str, np.ndarray]:
    """Of the model's own memory, cut as the file has them."""
    config, views = model.config, {}
    for name, tensor in model.state_dict().items():
        weight = tensor.numpy()
        if name.endswith("experts.gate_up_proj"):
            for part, half in zip(("gate", "up"), np.split(weight, 2, 1), strict=True):
                views[name.replace("gate_up_proj", f"{part}_proj.weight")] = half
        elif "kv_b_proj" in name and split_kv_b:
            by_head = weight.reshape(config.num_attention_heads, -1, config.kv_lora_rank)
            keys, values = np.split(by_head, [config.qk_nope_head_dim], 1)
            views |= {name.replace("kv_b", "k_b"): keys.mT, name.replace("kv_b", "v_b"): values}
        elif name != "lm_head.weight" or not config.tie_word_embeddings:
            views[re.sub("_proj$", "_proj.weight", name).replace("correction_bias", "correction.bias")] = weight
    return views


def _rope_tensors(model: Any) -> dict[str, Any]:
    rope = model.config.rope_parameters
    if rope.get("rope_type") == "llama3":
        scaled = model.model.rotary_emb.inv_freq.numpy()
        return {"rope_freqs": rope["rope_theta"] ** (-np.arange(len(scaled)) / len(scaled)) / scaled}
    return {f"rope_factors_{kind}": rope[f"{kind}_factor"] for kind in ("long", "short") if f"{kind}_factor" in rope}


def _keys(config: Any, architecture: str, split_kv_b: bool) -> dict[str, Any]:
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    head = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
    original = rope.get("original_max_position_embeddings")
    keys = {
        "vocab_size": config.vocab_size,
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.sliding_window": getattr(config, "sliding_window", None),
        "rope.dimension_count": int(head * rope.get("partial_rotary_factor", 1)),
        "rope.freq_base": float(rope["rope_theta"]),
        "rope.scaling.original_context_length": None if rope["rope_type"] == "llama3" else original,
    }
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] == "longrope":
        keys["rope.scaling.attn_factor"] = math.sqrt(1 + math.log(config.max_position_embeddings / original, original))
    if architecture == "gemma3":
        keys["rope.freq_base_swa"] = config.rope_parameters["sliding_attention"]["rope_theta"]
    if architecture == "qwen3moe":
        keys |= {"expert_count": config.num_experts, "expert_used_count": config.num_experts_per_tok}
        keys["expert_feed_forward_length"] = config.moe_intermediate_size
    if architecture != "deepseek2":
        return keys
    lengths = {"key": config.qk_nope_head_dim + config.qk_rope_head_dim, "value": config.v_head_dim}
    keys |= {f"attention.{part}_length{'_mla' * split_kv_b}": length for part, length in lengths.items()}
    if split_kv_b:
        keys["attention.head_count_kv"], keys["attention.value_length"] = 1, config.kv_lora_rank
        keys["attention.key_length"] = config.kv_lora_rank + config.qk_rope_head_dim
    third = config.model_type == "deepseek_v3"
    grouped = third or config.topk_method != "greedy"
    return keys | {
        "attention.q_lora_rank": config.q_lora_rank,
        "attention.kv_lora_rank": config.kv_lora_rank,
        "leading_dense_block_count": config.first_k_dense_replace,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "expert_count": config.n_routed_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_shared_count": config.n_shared_experts,
        "expert_group_count": config.n_group if grouped else 1,
        "expert_group_used_count": config.topk_group if grouped else None,
        "expert_weights_scale": config.routed_scaling_factor,
        "expert_weights_norm": config.norm_topk_prob or None,
        "expert_gating_func": 2 if third else None,
        "rope.scaling.yarn_log_multiplier": 0.1 * rope["mscale_all_dim"] if "mscale_all_dim" in rope else None,
    }

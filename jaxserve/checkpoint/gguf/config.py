"""The `config.json` that a GGUF file's metadata stands for."""

from collections.abc import Callable, Mapping
from typing import Any

from jaxserve.checkpoint.gguf.header import Entry, Metadata
from jaxserve.errors import CheckpointError

type Config = dict[str, Any]
type Entries = Mapping[str, Entry]

ROPE_TENSORS = {
    "rope_freqs.weight": "divisors",
    "rope_factors_short.weight": "short_factor",
    "rope_factors_long.weight": "long_factor",
}
"""Tensors that are settings of the rope."""
_NOT_COMPUTED = (
    *("logit_scale", "embedding_scale", "residual_scale", "attn_logit_softcapping", "attention.scale"),
    *("attention.clamp_kqv", "attention.max_alibi_bias", "attention.temperature_scale"),
)
_PUBLISHED_GROUPS = {
    (1, 64, 6): (1, 1),  # DeepSeek V2-Lite
    (1, 160, 6): (8, 3),  # DeepSeek V2 and V2.5
    (2, 64, 6): (1, 1),  # Moonlight
    (2, 256, 8): (8, 4),  # DeepSeek V3 and R1
    (2, 384, 8): (1, 1),  # Kimi K2
}
"""`n_group` and `topk_group`, by the gating function, the number of experts and the number that a token takes."""


def read_config(metadata: Metadata, entries: Entries, read: Callable[[Entry], list[float]]) -> Config:
    family = _FAMILIES[architecture := metadata.choice("general.architecture", _FAMILIES)]
    metadata.choice("general.type", ("model",), "model")
    keys = metadata.under(architecture)
    keys.expect(**{"attention.causal": True, "rope.scaling.yarn_ext_factor": 1})
    for key in (*_NOT_COMPUTED, *(() if family in (_deepseek, _qwen3_moe) else ("expert_count",))):
        if keys.get(key):
            raise keys.refuse(key, "absent or 0")
    if "token_embd.weight" not in entries:
        raise CheckpointError(f"{metadata.name} lacks token_embd.weight. Use a file that holds a whole model.")
    if keys.integer("block_count") > len(entries):
        raise keys.refuse("block_count", f"the number of layers that its {len(entries)} tensors make")
    heads = keys.integer("attention.head_count")
    factors = {key: read(entries[name]) for name, key in ROPE_TENSORS.items() if name in entries}
    config = {
        "vocab_size": entries["token_embd.weight"].shape[0],
        "hidden_size": keys.integer("embedding_length"),
        "intermediate_size": keys.integer("feed_forward_length"),
        "num_hidden_layers": keys.integer("block_count") - keys.integer("nextn_predict_layers", 0, minimum=0),
        "num_attention_heads": heads,
        "num_key_value_heads": keys.integer("attention.head_count_kv", heads),
        "head_dim": keys.integer("attention.key_length", keys.integer("embedding_length") // heads),
        "max_position_embeddings": keys.integer("context_length"),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in entries,
        "rope_theta": keys.number("rope.freq_base", 10_000.0),
        "rope_scaling": _rope_scaling(keys, factors),
    }
    return config | family(keys, entries, config)


def _rope_scaling(keys: Metadata, factors: Config) -> Config:
    original = keys.get("rope.scaling.original_context_length")
    if factors.keys() - {"divisors"}:
        gain = keys.number("rope.scaling.attn_factor", 1.0)
        return factors | {
            "rope_type": "longrope",
            "original_max_position_embeddings": original,
            "attention_factor": gain,
        }
    keys.expect(**{"rope.scaling.attn_factor": 1})
    kind = keys.choice("rope.scaling.type", ("none", "linear", "yarn"), "linear")
    factor = keys.number("rope.scaling.factor", keys.get("rope.scale_linear", 1.0), allow_zero=True)
    if kind == "none" or factor in (0, 1):
        return factors
    scaling = factors | {"rope_type": kind, "factor": factor}
    if kind == "yarn":
        # The file has a tenth of DeepSeek's mscale_all_dim. Its mscale is the same in every published model.
        mscale = 10 * keys.number("rope.scaling.yarn_log_multiplier", 0, allow_zero=True)
        scaling |= {"original_max_position_embeddings": original, "mscale": mscale, "mscale_all_dim": mscale}
        for ours, theirs in (("beta_fast",) * 2, ("beta_slow",) * 2, ("attention_factor", "attn_factor")):
            scaling[ours] = keys.get(f"rope.scaling.yarn_{theirs}")
    return scaling


def _llama(keys: Metadata, entries: Entries, config: Config) -> Config:
    keys.expect(**{"rope.dimension_count": config["head_dim"]})
    return {
        "architectures": ["LlamaForCausalLM"],
        "attention_bias": "blk.0.attn_q.bias" in entries,
        "mlp_bias": "blk.0.ffn_up.bias" in entries,
    }


def _qwen2(keys: Metadata, entries: Entries, config: Config) -> Config:
    keys.expect(**{"rope.dimension_count": config["head_dim"]})
    return {"architectures": ["Qwen2ForCausalLM"]}


def _qwen3(keys: Metadata, entries: Entries, config: Config) -> Config:
    return _llama(keys, entries, config) | {"architectures": ["Qwen3ForCausalLM"]}


def _qwen3_moe(keys: Metadata, entries: Entries, config: Config) -> Config:
    """No key says whether the experts' weights are normalised. They are in every published model."""
    return _llama(keys, entries, config) | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "moe_intermediate_size": keys.integer("expert_feed_forward_length"),
        "num_experts": keys.integer("expert_count"),
        "num_experts_per_tok": keys.integer("expert_used_count"),
        "norm_topk_prob": True,
    }


def _phi3(keys: Metadata, entries: Entries, config: Config) -> Config:
    return {
        "architectures": ["Phi3ForCausalLM"],
        "partial_rotary_factor": keys.integer("rope.dimension_count", config["head_dim"]) / config["head_dim"],
        "sliding_window": keys.integer("attention.sliding_window", 0, minimum=0) or None,
    }


def _gemma3(keys: Metadata, entries: Entries, config: Config) -> Config:
    keys.expect(**{"rope.dimension_count": config["head_dim"]})
    layers, window = config["num_hidden_layers"], keys.integer("attention.sliding_window", 0, minimum=0)
    if not isinstance(local := keys.get("attention.sliding_window_pattern"), list):
        every = keys.integer("attention.sliding_window_pattern", 6)
        local = [(layer + 1) % every for layer in range(layers)]
    # No key holds the scale of the scores. Only the 27B model, which has 62 layers, does not use its head size.
    scalar = config["hidden_size"] // config["num_attention_heads"] if layers == 62 else config["head_dim"]
    return {
        "architectures": ["Gemma3ForCausalLM"],
        "sliding_window": window or None,
        "layer_types": ["sliding_attention" if window and slides else "full_attention" for slides in local],
        "rope_local_base_freq": keys.number("rope.freq_base_swa", 10_000.0),
        "query_pre_attn_scalar": scalar,
        "final_logit_softcapping": keys.get("final_logit_softcapping") or None,
    }


def _deepseek(keys: Metadata, entries: Entries, config: Config) -> Config:
    # Files with kv_b in two halves describe the absorbed form in the usual keys, and the heads in keys of their own.
    mla = "_mla" if keys.get("attention.key_length_mla") else ""
    if (gating := keys.get("expert_gating_func") or 1) not in (1, 2):
        raise keys.refuse("expert_gating_func", "1 (softmax) or 2 (sigmoid)")
    biased = any(".exp_probs_b." in name for name in entries)
    rope_dim, groups = keys.integer("rope.dimension_count"), _expert_groups(keys, gating)
    return {
        "architectures": ["DeepseekV3ForCausalLM" if gating == 2 else "DeepseekV2ForCausalLM"],
        "num_key_value_heads": config["num_attention_heads"],
        "q_lora_rank": keys.get("attention.q_lora_rank") or None,
        "kv_lora_rank": keys.integer("attention.kv_lora_rank"),
        "qk_rope_head_dim": rope_dim,
        "qk_nope_head_dim": keys.integer(f"attention.key_length{mla}") - rope_dim,
        "v_head_dim": keys.integer(f"attention.value_length{mla}"),
        "first_k_dense_replace": keys.integer("leading_dense_block_count", 0, minimum=0),
        "moe_intermediate_size": keys.integer("expert_feed_forward_length"),
        "n_routed_experts": keys.integer("expert_count"),
        "n_shared_experts": keys.integer("expert_shared_count", 0, minimum=0),
        "num_experts_per_tok": keys.integer("expert_used_count"),
        "topk_method": "noaux_tc" if biased else "group_limited_greedy",
        "n_group": groups[0],
        "topk_group": groups[1],
        "norm_topk_prob": keys.flag("expert_weights_norm", False),
        "routed_scaling_factor": keys.get("expert_weights_scale") or 1.0,
        "num_nextn_predict_layers": 0,
    }


def _expert_groups(keys: Metadata, gating: int) -> tuple[int, int] | tuple[None, None]:
    """How many there are, and how many a token uses. Older files do not say, whether or not the model has groups."""
    if groups := keys.integer("expert_group_count", 0, minimum=0):
        return groups, keys.integer("expert_group_used_count") if groups > 1 else 1
    shape = (gating, keys.integer("expert_count"), keys.integer("expert_used_count"))
    return _PUBLISHED_GROUPS.get(shape, (None, None))


_FAMILIES: dict[str, Callable[[Metadata, Entries, Config], Config]] = {
    "llama": _llama,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "phi3": _phi3,
    "gemma3": _gemma3,
    "deepseek2": _deepseek,
}

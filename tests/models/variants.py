"""Tiny checkpoints by name. Each function saves one to a folder, and returns the transformers model to compare with."""

import copy
import json
from functools import partial

import safetensors.torch
import torch
import transformers

from tests.fixtures import TINY, edit_json, randomized, save_llama
from tests.models.derived import DERIVED, OTHER_FORMS
from tests.models.gemma import save_gemma, save_gemma_text

ROPES = {
    "linear": {"rope_type": "linear", "factor": 3.0},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 24,
    },
    "yarn": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32},
    "yarn with every key": {
        "rope_type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 32,
        "mscale": 1.3,
        "mscale_all_dim": 0.7,
        "beta_fast": 4,
        "beta_slow": 0.5,
        "truncate": False,
    },
    "yarn with an attention factor": {
        "rope_type": "yarn",
        "factor": 4.0,
        "original_max_position_embeddings": 32,
        "attention_factor": 1.4,
    },
}


def with_rope(folder, kind):
    return save_llama(
        folder,
        rope_parameters={"rope_theta": 300.0, **ROPES[kind]},
        max_position_embeddings=32 if kind == "dynamic" else 128,
    )


def in_version_4_spelling(folder, kind):
    oracle = with_rope(folder, kind)
    scaling = {"type" if key == "rope_type" and kind != "llama3" else key: value for key, value in ROPES[kind].items()}
    edit_json(
        folder / "config.json",
        ["rope_parameters", "dtype"],
        rope_theta=300,
        rope_scaling=scaling,
        torch_dtype="float32",
    )
    return oracle


def partial_rotary(folder):
    """transformers' Llama ignores the key, so the oracle is its Phi-3 with the same weights fused."""
    llama = save_llama(folder, hidden_size=64)
    edit_json(folder / "config.json", partial_rotary_factor=0.75)
    oracle = randomized(
        transformers.Phi3Config(**TINY | {"hidden_size": 64}, partial_rotary_factor=0.75, rms_norm_eps=1e-6)
    )
    oracle.load_state_dict(in_phi3_layout(llama.state_dict()))
    return oracle


def in_phi3_layout(llama_weights):
    weights = dict(llama_weights)
    for fused, parts in (("qkv_proj", ("q_proj", "k_proj", "v_proj")), ("gate_up_proj", ("gate_proj", "up_proj"))):
        for name in [name for name in weights if parts[0] in name]:
            whole = torch.cat([weights.pop(name.replace(parts[0], part)) for part in parts])
            weights[name.replace(parts[0], fused)] = whole
    return weights


SWITCH = 68
"""Where rope changes with length: the logit tests go past it, and the shared generation tests stay below."""


def save_phi3(folder, *, rope=None, **changes):
    """With longrope, unless `rope` is given."""
    config = {key: value for key, value in TINY.items() if key != "head_dim"}
    config |= {"hidden_size": 64, "original_max_position_embeddings": SWITCH, "partial_rotary_factor": 0.75} | changes
    pairs = int(64 // config["num_attention_heads"] * config["partial_rotary_factor"]) // 2
    longrope = {
        "rope_type": "longrope",
        "short_factor": [1.1 + 0.3 * pair for pair in range(pairs)],
        "long_factor": [1.7 + 2 * pair for pair in range(pairs)],
    }
    rope = {"rope_theta": 300.0} | (rope if rope and "rope_type" in rope else longrope | (rope or {}))
    oracle = randomized(transformers.Phi3Config(**config, rope_parameters=rope))
    oracle.save_pretrained(folder)
    return oracle


def phi3_in_old_spelling(folder, kind):
    oracle = save_phi3(folder)
    scaling = {key: oracle.config.rope_parameters[key] for key in ("short_factor", "long_factor")} | {"type": kind}
    edit_json(
        folder / "config.json", ["rope_parameters"], rope_theta=300, partial_rotary_factor=0.75, rope_scaling=scaling
    )
    return oracle


_INTERNLM2_NAMES = {
    "embed_tokens": "tok_embeddings",
    "lm_head": "output",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attention.wqkv",
    "self_attn.o_proj": "attention.wo",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
}


def rewrite_as_internlm2(folder):
    """Rewrites a Llama checkpoint in place."""
    config = json.loads((folder / "config.json").read_text())
    llama, weights = safetensors.torch.load_file(folder / "model.safetensors"), {}
    for name, tensor in llama.items():
        if "k_proj" in name or "v_proj" in name:
            continue
        if "q_proj" in name:
            q, k, v = (
                llama[name.replace("q_proj", f"{part}_proj")].chunk(config["num_key_value_heads"]) for part in "qkv"
            )
            tensor = torch.cat([rows for head in zip(q, k, v, strict=True) for rows in head])
        for old, new in _INTERNLM2_NAMES.items():
            name = name.replace(old, new)
        weights[name] = tensor
    replace_weights(folder, weights)
    edit_json(
        folder / "config.json",
        ["attention_bias", "mlp_bias"],
        architectures=["InternLM2ForCausalLM"],
        model_type="internlm2",
        bias=config["attention_bias"],
    )


def replace_weights(folder, weights):
    (folder / "model.safetensors").unlink()  # It may be a link into the hub's cache.
    safetensors.torch.save_file(weights, folder / "model.safetensors")


def save_internlm2(folder, **changes):
    """transformers has no InternLM2, so the oracle is its Llama, which computes the same."""
    rope = {"rope_theta": 300.0, **ROPES["dynamic"]}
    oracle = save_llama(folder, rope_parameters=rope, max_position_embeddings=SWITCH, **changes)
    rewrite_as_internlm2(folder)
    scaling = {"type": "dynamic", "factor": rope["factor"]}
    edit_json(folder / "config.json", ["rope_parameters"], rope_theta=300, rope_scaling=scaling)
    return oracle


def architecture_of(save, folder):
    save(folder)
    return json.loads((folder / "config.json").read_text())["architectures"][0]


LONG = TINY | {
    "num_hidden_layers": 3,
    "moe_intermediate_size": 24,
    "num_experts_per_tok": 3,
    "max_position_embeddings": 256,
}
DEEPSEEK = {key: value for key, value in LONG.items() if key != "head_dim"} | {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 20,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 1.7,
    "rms_norm_eps": 1e-2,  # Far from the 1e-6 of the inner norms.
    "rope_parameters": {"rope_theta": 300.0, **ROPES["yarn"], "factor": 8.0, "mscale": 1.1, "mscale_all_dim": 0.8},
}
HUNYUAN = LONG | {"num_experts": 12, "num_shared_experts": 1}


def save_mixture(folder, family, *, stacked=False, edits=None, **changes):
    defaults = HUNYUAN if family == "HYV3" else DEEPSEEK
    oracle = randomized(getattr(transformers, f"{family}Config")(**copy.deepcopy(defaults | changes)))
    oracle.save_pretrained(folder, save_original_format=not stacked)
    edit_json(folder / "config.json", **edits or {})
    return oracle


def reweighted(oracle, formula):
    """Where transformers is no oracle: its model, with the chosen experts' weights passed through `formula`."""
    for layer in oracle.model.layers[1:]:
        layer.mlp.experts.register_forward_pre_hook(lambda _, arguments: (*arguments[:2], formula(arguments[2])))
    return oracle


def v2_normalized(folder):
    """V2's own code then normalises and does not scale. transformers ignores the flag."""
    oracle = save_mixture(folder, "DeepseekV2", edits={"norm_topk_prob": True})
    return reweighted(oracle, lambda weights: weights / weights.sum(-1, keepdim=True))


def every_other_layer(folder):
    """transformers ignores `moe_layer_freq`, so layer 1's block is replaced by hand."""
    oracle = save_mixture(folder, "DeepseekV2", first_k_dense_replace=0)
    oracle.model.layers[1].mlp = save_mixture(folder, "DeepseekV2").model.layers[0].mlp
    oracle.save_pretrained(folder)
    edit_json(folder / "config.json", moe_layer_freq=2)
    return oracle


def plain_hunyuan(folder):
    """No QK norm, and weights that are scaled sigmoids without normalising. transformers always has both."""
    oracle = save_mixture(folder, "HYV3", mlp_layer_types=["dense", "dense", "sparse"])
    for layer in oracle.model.layers:
        layer.self_attn.q_norm = layer.self_attn.k_norm = torch.nn.Identity()
    oracle.save_pretrained(folder)
    edit_json(folder / "config.json", ["mlp_layer_types"], qk_norm=False, route_norm=False, first_k_dense_replace=2)
    mlp = oracle.model.layers[2].mlp
    mlp.experts.register_forward_pre_hook(
        lambda _, a: (*a[:2], (a[0] @ mlp.gate.weight.T).sigmoid().gather(1, a[1]) * 2.826)
    )
    return oracle


def gemma_in_version_4_spelling(folder):
    oracle = save_gemma_text(folder, tie_word_embeddings=False)
    old = {"rope_theta": 900, "rope_local_base_freq": 50, "rope_scaling": {"rope_type": "linear", "factor": 4}}
    edit_json(folder / "config.json", ["rope_parameters", "layer_types"], sliding_window_pattern=2, **old)
    return oracle


def mixture_in_version_4_spelling(folder, family):
    rope = dict(DEEPSEEK["rope_parameters"]) if family == "DeepseekV3" else {"rope_theta": 300.0}
    oracle = save_mixture(folder, family, rope_parameters=rope)
    theta, scaling = rope.pop("rope_theta"), {"type" if key == "rope_type" else key: v for key, v in rope.items()}
    edit_json(folder / "config.json", ["rope_parameters"], rope_theta=theta, rope_scaling=scaling or None)
    return oracle


MIXTURES = {
    "deepseek v2-lite": partial(save_mixture, family="DeepseekV2", q_lora_rank=None, topk_method="greedy"),
    "deepseek v2": partial(save_mixture, family="DeepseekV2", topk_method="group_limited_greedy", stacked=True),
    "deepseek v3": partial(save_mixture, family="DeepseekV3"),
    "moonlight": partial(
        save_mixture,
        family="DeepseekV3",
        q_lora_rank=None,
        n_group=1,
        topk_group=1,
        rope_parameters={"rope_theta": 500.0},
    ),
    "hunyuan": partial(save_mixture, family="HYV3"),
}
VARIANTS = {
    **MIXTURES,
    **DERIVED,
    **OTHER_FORMS,
    "deepseek v2, normalised": v2_normalized,
    "deepseek v2, every other layer": every_other_layer,
    "deepseek v3, stacked, half-split, not normalised": partial(
        save_mixture, family="DeepseekV3", stacked=True, rope_interleave=False, norm_topk_prob=False, v_head_dim=8
    ),
    "hunyuan, stacked": partial(save_mixture, family="HYV3", stacked=True, num_shared_experts=2),
    "hunyuan, plain": plain_hunyuan,
    "deepseek v3, old keys": partial(mixture_in_version_4_spelling, family="DeepseekV3"),
    "hunyuan, old keys": partial(mixture_in_version_4_spelling, family="HYV3"),
    "internlm2": partial(save_internlm2, attention_bias=True),
    "internlm2, one KV head and no bias": partial(save_internlm2, num_key_value_heads=1),
    "phi3": save_phi3,
    "phi3, at the switch and tied": partial(save_phi3, original_max_position_embeddings=70, tie_word_embeddings=True),
    "phi3, just past the switch, with a factor": partial(
        save_phi3, original_max_position_embeddings=69, partial_rotary_factor=1.0, rope={"factor": 9.0}
    ),
    "phi3, with an attention factor": partial(save_phi3, rope={"attention_factor": 1.4}),
    "phi3, plain rope and a window": partial(save_phi3, rope={"rope_type": "default"}, sliding_window=11),
    **{f"phi3, longrope spelled {kind}": partial(phi3_in_old_spelling, kind=kind) for kind in ("su", "yarn")},
    "gemma 3": partial(save_gemma_text, final_logit_softcapping=3.0),
    "gemma 3, old keys": gemma_in_version_4_spelling,
    "gemma 3 with a tower": save_gemma,
    "llama": save_llama,
    "llama, tied and with biases": partial(save_llama, tie_word_embeddings=True, attention_bias=True, mlp_bias=True),
    "llama, one KV head and gelu": partial(save_llama, num_key_value_heads=1, hidden_act="gelu"),
    "llama, no groups and tanh gelu": partial(save_llama, num_key_value_heads=4, hidden_act="gelu_pytorch_tanh"),
    "llama, partial rotary": partial_rotary,
    **{f"llama, {kind} rope": partial(with_rope, kind=kind) for kind in ROPES},
    **{
        f"llama, {kind} rope, old keys": partial(in_version_4_spelling, kind=kind)
        for kind in ("linear", "llama3", "yarn")
    },
}
MAIN_VARIANTS = [
    "gemma 3",
    "gemma 3 with a tower",
    "llama",
    "llama, tied and with biases",
    "deepseek v2-lite",
    "deepseek v3",
    "hunyuan",
    "phi3",
    "internlm2",
]
"""Those that also take the gradient and engine tests. Every family has one, here or in `DERIVED`."""

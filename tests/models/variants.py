"""Tiny checkpoints by name. Each function saves one to a folder, and returns the transformers model to compare with."""

from functools import partial

import torch
import transformers

from tests.fixtures import TINY, edit_json, randomized, save_llama

ROPES = {
    "linear": {"rope_type": "linear", "factor": 3.0},
    "dynamic": {"rope_type": "dynamic", "factor": 4.0},
    "llama3": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 24},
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
    "yarn with an attention factor": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32, "attention_factor": 1.4},
}


def with_rope(folder, kind):
    return save_llama(folder, rope_parameters={"rope_theta": 300.0, **ROPES[kind]}, max_position_embeddings=32 if kind == "dynamic" else 128)


def in_version_4_spelling(folder, kind):
    oracle = with_rope(folder, kind)
    scaling = {"type" if key == "rope_type" and kind != "llama3" else key: value for key, value in ROPES[kind].items()}
    edit_json(folder / "config.json", ["rope_parameters", "dtype"], rope_theta=300, rope_scaling=scaling, torch_dtype="float32")
    return oracle


def partial_rotary(folder):
    """transformers' Llama ignores the key, so the oracle is its Phi-3 with the same weights fused."""
    llama = save_llama(folder, hidden_size=64)
    edit_json(folder / "config.json", partial_rotary_factor=0.75)
    oracle = randomized(transformers.Phi3Config(**TINY | {"hidden_size": 64}, partial_rotary_factor=0.75, rms_norm_eps=1e-6))
    weights = llama.state_dict()
    for fused, parts in (("qkv_proj", ("q_proj", "k_proj", "v_proj")), ("gate_up_proj", ("gate_proj", "up_proj"))):
        for name in [name for name in oracle.state_dict() if fused in name]:
            weights[name] = torch.cat([weights.pop(name.replace(fused, part)) for part in parts])
    oracle.load_state_dict(weights)
    return oracle


VARIANTS = {
    "llama": save_llama,
    "llama, tied and with biases": partial(save_llama, tie_word_embeddings=True, attention_bias=True, mlp_bias=True),
    "llama, one KV head and gelu": partial(save_llama, num_key_value_heads=1, hidden_act="gelu"),
    "llama, no groups and tanh gelu": partial(save_llama, num_key_value_heads=4, hidden_act="gelu_pytorch_tanh"),
    "llama, partial rotary": partial_rotary,
    **{f"llama, {kind} rope": partial(with_rope, kind=kind) for kind in ROPES},
    **{f"llama, {kind} rope, old keys": partial(in_version_4_spelling, kind=kind) for kind in ("linear", "llama3", "yarn")},
}
MAIN_VARIANTS = ["llama", "llama, tied and with biases"]
"""Those that also take the gradient and engine tests. Every family has one."""

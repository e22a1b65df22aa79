"""Tiny checkpoints of the families that vary Llama's or DeepSeek's blocks. Each divides over eight devices."""

import copy
from functools import partial

import transformers

from tests.fixtures import TINY, edit_json, randomize, randomized

BASE = TINY | {"num_attention_heads": 8, "rms_norm_eps": 1e-2, "rope_parameters": {"rope_theta": 300.0}}
EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 3}
WINDOWS = {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 1}
SCALES = {"embedding_multiplier": 3, "residual_multiplier": 0.6, "attention_multiplier": 0.15, "logits_scaling": 1.7}
GLM = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24, "n_group": 2, "topk_group": 1}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 20, "qk_nope_head_dim": 24, "qk_rope_head_dim": 16, "v_head_dim": 32}
YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 16.0, "original_max_position_embeddings": 16}
GEMMA4 = {
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 300.0},
    },
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 11,
    "global_head_dim": 32,
    "final_logit_softcapping": 3.0,
}
GEMMA4_LARGE = GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_SMALL = GEMMA4 | {
    "num_hidden_layers": 4,
    "layer_types": GEMMA4["layer_types"] * 2,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": 168,
}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 3, "moe_intermediate_size": 24}
DELTA = {"linear_num_key_heads": 8, "linear_num_value_heads": 16, "linear_key_head_dim": 8, "linear_value_head_dim": 6}
DELTA |= {"layer_types": ["linear_attention", "full_attention"]}
DELTA_EXPERTS = DELTA | {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24}
DELTA_EXPERTS |= {"shared_expert_intermediate_size": 48}
SPARSE = GLM | LATENT | {"num_key_value_heads": 8, "index_n_heads": 24, "index_head_dim": 32, "index_topk": 9}
SPARSE |= {"first_k_dense_replace": 1}
SETTINGS = {
    "Qwen2": WINDOWS,
    "Qwen3": {"attention_bias": True},
    "Qwen3Moe": EXPERTS | {"moe_intermediate_size": 24, "norm_topk_prob": True, "mlp_only_layers": [0]},
    "Qwen3_5": DELTA | {"attention_bias": True},
    "Qwen3_5Moe": DELTA_EXPERTS,
    "Qwen3Next": DELTA_EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False, "linear_conv_kernel_dim": 3},
    "Mistral": {"sliding_window": 11},
    "Ministral": {"sliding_window": 11, "layer_types": ["full_attention", "sliding_attention"]},
    "Ministral3": {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0}},
    "Mixtral": EXPERTS,
    "MiniMaxM2": EXPERTS | {"rope_parameters": {"rope_theta": 300.0, "partial_rotary_factor": 0.5}},
    "Granite": SCALES | {"attention_bias": True, "mlp_bias": True},
    "GraniteMoe": SCALES | EXPERTS | {"tie_word_embeddings": True},
    "Glm4Moe": GLM | {"attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 1.7},
    "Glm4MoeLite": GLM | LATENT | {"num_key_value_heads": 8},
    "DeepseekV32": SPARSE | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "GlmMoeDsa": SPARSE | {"num_hidden_layers": 3, "indexer_types": ["full", "full", "shared"]},
    "GptOss": EXPERTS | {"sliding_window": 11, "swiglu_limit": 1.5, "rope_parameters": YARN | {"truncate": False}},
    "Gemma4": GEMMA4_LARGE | GEMMA4_EXPERTS | {"hidden_size_per_layer_input": 0},
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 28}


def config_of(family, **changes):
    name = f"{family}TextConfig" if family in ("Gemma4", "Qwen3_5", "Qwen3_5Moe") else f"{family}Config"
    return getattr(transformers, name)(**copy.deepcopy(BASE | SETTINGS[family] | changes))


def save(family, folder, *, stacked=False, remove=(), edits=None, **changes):
    """`remove` and `edits` change the saved config into another spelling of the same."""
    oracle = randomized(config_of(family, **changes))
    oracle.save_pretrained(folder, save_original_format=not stacked)
    edit_json(folder / "config.json", remove, **edits or {})
    return oracle


def mistral3_config(family):
    tower = transformers.PixtralVisionConfig(**TOWER)
    return transformers.Mistral3Config(
        vision_config=tower, text_config=config_of(family), image_token_index=159, tie_word_embeddings=False
    )


def save_mistral3(family, folder, *, stacked=False):
    oracle = randomize(transformers.Mistral3ForConditionalGeneration(mistral3_config(family)))
    oracle.save_pretrained(folder, save_original_format=not stacked)
    return oracle


def save_gemma4(kind, text, folder):
    """With no tower, or with a patch embedder, which is not loaded."""
    vision = {"mm_embed_dim": 16, "output_proj_dims": 16} if kind == "Gemma4Unified" else None
    config = getattr(transformers, f"{kind}Config")(text_config=copy.deepcopy(BASE | text), vision_config=vision)
    oracle = randomize(getattr(transformers, f"{kind}ForConditionalGeneration")(config))
    oracle.save_pretrained(folder)
    return oracle


DERIVED = {
    **{family: partial(save, family) for family in SETTINGS},
    "Mistral3": partial(save_mistral3, "Ministral3"),
    "Gemma4, small": partial(save_gemma4, "Gemma4", GEMMA4_SMALL | {"pad_token_id": 0}),
    "Gemma4Unified": partial(save_gemma4, "Gemma4Unified", GEMMA4_LARGE | {"pad_token_id": 0}),
}
OTHER_FORMS = {
    "Qwen3Next, layers by interval": partial(
        save, "Qwen3Next", remove=["layer_types"], edits={"full_attention_interval": 2}, stacked=True
    ),
    "Qwen2, with its window off": partial(
        save, "Qwen2", use_sliding_window=False, remove=["layer_types"], edits={"sliding_window": 11}
    ),
    "Qwen3, windows by number": partial(save, "Qwen3", **WINDOWS, remove=["layer_types"]),
    "Qwen3Moe, as published": partial(
        save,
        "Qwen3Moe",
        **WINDOWS,
        mlp_only_layers=[],
        decoder_sparse_step=2,
        norm_topk_prob=False,
        remove=["num_local_experts"],
        edits={"num_experts": 8},
    ),
    "Mistral, with layer types": partial(save, "Ministral", edits={"architectures": ["MistralForCausalLM"]}),
    "Mistral3, around Mistral": partial(save_mistral3, "Mistral", stacked=True),
    "MiniMaxM2, as published": partial(
        save, "MiniMaxM2", remove=["rope_parameters"], edits={"rope_theta": 300, "rotary_dim": 8}
    ),
    "Glm4Moe, plain": partial(save, "Glm4Moe", use_qk_norm=False, first_k_dense_replace=0, n_group=1),
    "Glm4MoeLite, dense last": partial(save, "Glm4MoeLite", mlp_layer_types=["sparse", "dense"]),
    "GlmMoeDsa, by pattern": partial(save, "GlmMoeDsa", remove=["indexer_types"], edits={"index_topk_pattern": "FFS"}),
    "GlmMoeDsa, by period": partial(save, "GlmMoeDsa", remove=["indexer_types"], edits={"index_topk_freq": 2}),
    "GptOss, as published": partial(
        save,
        "GptOss",
        remove=["rope_parameters", "layer_types", "swiglu_alpha"],
        edits={"rope_theta": 300, "rope_scaling": SETTINGS["GptOss"]["rope_parameters"]},
    ),
    "Gemma4, as published": partial(
        save, "Gemma4", remove=["per_layer_config"], edits={"global_head_dim": 32, "num_global_key_value_heads": 1}
    ),
    "Gemma4, with everything": partial(save, "Gemma4", **GEMMA4_SMALL, attention_bias=True, tie_word_embeddings=False),
    **{f"{name}, stacked": partial(save, name, stacked=True) for name in ("Mixtral", "MiniMaxM2", "GraniteMoe")},
}

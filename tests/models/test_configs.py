"""Any value under any key of any family's config gives a model or an error that names the key."""

import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxserve
from jaxserve.checkpoint.load import Checkpoint
from jaxserve.models.config import Settings
from jaxserve.models.registry import ENCODERS, FAMILIES, build_model, encoder_family
from jaxserve.sharding.mesh import Sizes
from tests.encoders import TINY_BERT
from tests.fixtures import TINY
from tests.models.derived import BASE, GEMMA4_LARGE, GEMMA4_SMALL, SETTINGS
from tests.models.gemma import TEXT, VISION
from tests.models.towers import GEMMA_TOWER, QWEN_IDS, QWEN_TOWER, SIGLIP
from tests.models.variants import DEEPSEEK, HUNYUAN, ROPES
from tests.values import VALUES, examples, paths_in, with_value

LONGROPE = {"type": "longrope", "short_factor": [1.5] * 6, "long_factor": [3.0] * 6}
BY_LAYER = {"full_attention": {"rope_theta": 900.0}, "sliding_attention": {"rope_theta": 30.0}}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 16, "symmetric": True, "actorder": None}
QUANTIZED = {
    "fp8": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [16, 16], "ignored_layers": ["lm_head"]},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 16, "desc_act": True, "dynamic": {}},
    "int4": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"all": {"weights": INT4}},
        "ignore": ["re:.*head"],
    },
}


def named(architecture, config, **more):
    return {"architectures": [architecture], **config, **more}


CONFIGS = {
    **{
        f"llama, {kind}": named("LlamaForCausalLM", TINY, rope_parameters=ROPES[kind])
        for kind in ("dynamic", "llama3", "yarn with every key")
    },
    **{f"llama, {kind}": named("LlamaForCausalLM", TINY, quantization_config=q) for kind, q in QUANTIZED.items()},
    "deepseek v2": named("DeepseekV2ForCausalLM", DEEPSEEK, topk_method="group_limited_greedy"),
    "deepseek v3": named("DeepseekV3ForCausalLM", DEEPSEEK),
    "hunyuan": named("HYV3ForCausalLM", HUNYUAN, mlp_layer_types=["dense", "sparse", "sparse"]),
    "phi3": named("Phi3ForCausalLM", TINY, head_dim=None, rope_scaling=LONGROPE, original_max_position_embeddings=64),
    "internlm2": named("InternLM2ForCausalLM", TINY, rope_scaling={"type": "linear", "factor": 2}),
    "gemma 3": named("Gemma3ForCausalLM", TINY, rope_scaling=ROPES["linear"], sliding_window_pattern=2),
    "gemma 3 with a tower": named(
        "Gemma3ForConditionalGeneration", {"text_config": TEXT, "vision_config": VISION, "mm_tokens_per_image": 9}
    ),
    **{name: named(f"{name}ForCausalLM", BASE | own) for name, own in SETTINGS.items()},
    **{
        f"{name}, with a tower": named(
            f"{name}ForConditionalGeneration",
            {"text_config": BASE | SETTINGS[name.replace("VL", "")], "vision_config": QWEN_TOWER, **QWEN_IDS},
        )
        for name in ("Qwen3_5", "Qwen3_5Moe", "Qwen3VL", "Qwen3VLMoe")
    },
    **{
        name: named(f"{name}ForConditionalGeneration", {"text_config": BASE, "vision_config": SIGLIP})
        for name in ("Idefics3", "SmolVLM")
    },
    "Mistral3": named("Mistral3ForConditionalGeneration", {"text_config": BASE}),
    "Gemma4, small": named(
        "Gemma4ForConditionalGeneration", {"text_config": BASE | GEMMA4_SMALL, "vision_config": GEMMA_TOWER}
    ),
    "Gemma4Unified": named(
        "Gemma4UnifiedForConditionalGeneration",
        {"text_config": BASE | GEMMA4_LARGE | {"per_layer_config": {"01": {"head_dim": 32}}}},
    ),
    **{name: named(name, TINY_BERT, id2label={"0": "yes"}) for name in ENCODERS},
    **{name: named(name, TINY_BERT, rope_parameters=BY_LAYER) for name in ENCODERS if name.startswith("Modern")},
}
BLAMED = {
    "architectures": ["The architecture"],
    "hidden_size": ["head_dim", "short_factor"],
    "head_dim": ["short_factor"],
    "partial_rotary_factor": ["short_factor"],
    "num_attention_heads": ["num_key_value_heads", "head_dim", "short_factor"],
    "num_hidden_layers": ["layer_types"],
    "image_size": ["mm_tokens_per_image"],
    "vision_config": ["mm_tokens_per_image"],
    "sliding_attention": ["full_attention"],
    "patch_size": ["mm_tokens_per_image"],
}
"""Where two keys disagree, the error may name the other one."""


def build(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    checkpoint = Checkpoint(folder)
    if checkpoint.is_encoder:
        return checkpoint.build_encoder("float32", True)
    return checkpoint.splitter("float32", True).build(Sizes())


def paths_of(config):
    """Those that the config has, and those that its family looks for."""
    settings = Settings(config)
    (family.from_config if (family := encoder_family(config)) else build_model)(settings, np.float32)
    return sorted({*paths_in(config), *(tuple(key.split(".")) for key in settings.read)}, key=str)


def check(folder, config, path, value):
    try:
        model = build(folder, with_value(config, path, value))
    except jaxserve.JaxserveError as error:
        key = next(step for step in reversed(path) if isinstance(step, str))
        by_layer = ["rope_parameters.sliding_attention"] * ("rope_parameters" in path)  # Gemma 3 has no single rope.
        assert any(name in str(error) for name in (key, *BLAMED.get(key, ()), *by_layer)), str(error)
        return
    assert all(size > 0 for leaf in jax.tree.leaves(model) for size in leaf.shape)
    if rope := getattr(model.config, "rope", None):
        angles = np.multiply([*rope.frequencies, *rope.long_frequencies], rope.max_length)
        assert np.max([*angles, rope.amplitude**2, rope.score_gain]) < np.finfo(np.float32).max
        assert 0 < rope.max_length < 2**31


@pytest.mark.parametrize("name", CONFIGS)
def test_whole_numbers_may_be_written_as_floats(name, tmp_path):
    floats = json.loads(json.dumps(CONFIGS[name]), parse_int=float)
    want, got = (jax.tree.flatten(build(tmp_path, config)) for config in (CONFIGS[name], floats))
    assert got == want


def test_a_fraction_is_no_integer(tmp_path):
    with pytest.raises(jaxserve.CheckpointError, match=r"hidden_size is 48\.5, but must be an integer"):
        build(tmp_path, named("LlamaForCausalLM", TINY, hidden_size=48.5))


def test_every_family_is_here():
    assert {config["architectures"][0] for config in CONFIGS.values()} == {*FAMILIES, *ENCODERS}


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.quick_for(name=["llama, yarn with every key", "llama, gptq", "deepseek v3", "gemma 3", "BertModel"])
def test_a_changed_key_builds_or_is_named(name, tmp_path):
    config = CONFIGS[name]
    assert jax.tree.leaves(build(tmp_path, config))

    @examples(60)
    @given(st.sampled_from(paths_of(config)), VALUES)
    def holds(path, value):
        check(tmp_path, config, path, value)

    holds()


@pytest.mark.parametrize(
    ("name", "key", "value", "message"),
    [
        ("llama, llama3", "num_hidden_layers", 2**20, "num_hidden_layers is 1048576, .* from 1 to 1024"),
        ("gemma 3 with a tower", "vision_config.num_hidden_layers", 2**20, "vision_config.num_hidden_layers is"),
        ("llama, llama3", "head_dim", 2**30, r"1073741824 dimensions \(head_dim"),
        ("deepseek v3", "qk_rope_head_dim", 7, "7 dimensions .*qk_rope_head_dim"),
        ("deepseek v3", "rope_parameters.beta_fast", 5e-324, "beta_fast is 5e-324"),
        ("deepseek v3", "rope_parameters.mscale_all_dim", 1e37, "mscale_all_dim is 1e.37"),
        ("llama, llama3", "rope_parameters.factor", 1e-40, "factor is 1e-40"),
        ("gemma 3", "rope_local_base_freq", 1, "rope_local_base_freq is 1,"),
        ("gemma 3 with a tower", "text_config.rope_parameters.full_attention", True, "full_attention is True"),
        ("phi3", "rope_scaling.long_factor", [1e-40] * 6, "long_factor is"),
    ],
)
def test_values_that_overflow_never_finish_or_are_read_under_another_name(tmp_path, name, key, value, message):
    with pytest.raises(jaxserve.CheckpointError, match=message):
        build(tmp_path, with_value(CONFIGS[name], key.split("."), value))


def test_a_stretched_context_ends_where_positions_do(tmp_path):
    config = with_value(CONFIGS["llama, dynamic"], ("rope_parameters", "factor"), 1e9)
    assert build(tmp_path, config).config.rope.max_length == 2**31 - 1

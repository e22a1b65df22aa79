"""What is special to Phi-3 and InternLM2: fused tensors, and ropes that depend on a request's length."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch

import jaxserve
from jaxserve.models.config import Settings
from jaxserve.models.registry import build_model
from tests.fixtures import (
    ALL_LOGPROBS,
    CRAMPED,
    P_NEXT,
    SMOL_OPTIONS,
    P,
    assert_follows_oracle,
    cpu_engine,
    edit_json,
    greedy,
    oracle_logits,
    random_prompts,
)
from tests.models.variants import in_phi3_layout, replace_weights, rewrite_as_internlm2, save_internlm2, save_phi3

LONGROPE = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
PHI_3_5 = {
    "architectures": ["Phi3ForCausalLM"],
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 131072,
    "original_max_position_embeddings": 4096,
    "sliding_window": 262144,
    "rope_scaling": LONGROPE,
}
PHI_4 = PHI_3_5 | {
    "vocab_size": 200064,
    "num_attention_heads": 24,
    "num_key_value_heads": 8,
    "partial_rotary_factor": 0.75,
    "tie_word_embeddings": True,
}
INTERNLM_2_5 = {
    "architectures": ["InternLM2ForCausalLM"],
    "vocab_size": 92544,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "bias": False,
    "max_position_embeddings": 32768,
    "rope_theta": 1000000,
    "rope_scaling": {"type": "dynamic", "factor": 2.0},
}


def built(config):
    return build_model(Settings(config), jnp.bfloat16)


@pytest.mark.parametrize(
    ("config", "count", "switch"),
    [(PHI_3_5, 3_821_079_552, 4096), (PHI_4, 3_836_021_760, 4096), (INTERNLM_2_5, 7_737_708_544, None)],
)
def test_published_shapes(config, count, switch):
    model = built(config)
    assert sum(leaf.size for leaf in jax.tree.leaves(model)) == count
    assert {spec.window for spec in model.cache_specs} == {None}
    assert model.config.rope.recomputes_at == switch


@pytest.mark.parametrize(
    ("config", "key"),
    [
        *[(PHI_4 | {key: True}, key) for key in ("attention_bias", "mlp_bias", "lm_head_bias")],
        (PHI_4 | {"sliding_window": 0}, "sliding_window"),
        (PHI_4 | {"interpolate_factor": 2}, "interpolate_factor"),
        (PHI_4 | {"original_max_position_embeddings": 1}, "original_max_position_embeddings"),
        (PHI_4 | {"partial_rotary_factor": 1.0}, "rope_scaling.short_factor"),
        (PHI_4 | {"rope_scaling": LONGROPE | {"long_factor": [0] * 48}}, "rope_scaling.long_factor"),
        (PHI_4 | {"rope_scaling": LONGROPE | {"long_mscale": 1.2}}, "rope_scaling.long_mscale"),
        (PHI_4 | {"rope_scaling": {"type": "yarn", "factor": 4.0}}, "rope_scaling.short_factor"),
        (INTERNLM_2_5 | {"rope_scaling": LONGROPE | {"type": "su"}}, "rope_scaling.rope_type"),
        (INTERNLM_2_5 | {"bias": "no"}, "bias"),
        (INTERNLM_2_5 | {"attention_bias": True}, "attention_bias"),
        (INTERNLM_2_5 | {"hidden_act": "relu"}, "hidden_act"),
    ],
)
def test_unsupported_values_are_refused_by_name(config, key):
    with pytest.raises(jaxserve.CheckpointError, match=f"config.json: {key} is"):
        built(config)


def test_each_request_has_its_own_side_of_the_longrope_switch(tmp_path):
    oracle = save_phi3(tmp_path, original_max_position_embeddings=24, sliding_window=19)
    [ids] = random_prompts([40])
    with cpu_engine(tmp_path, **CRAMPED | {"max_total_tokens": 512}) as engine:

        def cached_tokens(lengths, counts, **options):
            prompts = [ids[:length] for length in lengths]
            results = engine.generate(None, [greedy(count) for count in counts], prompts, **options)
            for prompt, result in zip(prompts, results, strict=True):
                assert_follows_oracle(oracle, prompt, result)
            return [result["meta_info"]["cached_tokens"] for result in results]

        assert cached_tokens([24], [1], return_logprob=True) == [0]
        assert cached_tokens([25], [3], return_logprob=True) == [0]  # The same tokens, but other keys.
        assert cached_tokens([17, 40], [8, 8], return_logprob=True) == [16, 24]
        cached_tokens([10, 25, 20, 33], [15, 15, 5, 6], **ALL_LOGPROBS)


@pytest.mark.parametrize("save", [save_phi3, save_internlm2])
@pytest.mark.parametrize("tp_size", [2, 3, 8])
def test_fused_tensors_split_over_devices_with_copied_kv_heads(save, tp_size, tmp_path):
    """On three devices, the middle one has copies of both KV heads."""
    shape = {"num_attention_heads": 24, "head_dim": 4, "intermediate_size": 72, "num_hidden_layers": 1}
    own = (
        {"rope": {"rope_type": "default"}, "partial_rotary_factor": 1.0}
        if save is save_phi3
        else {"attention_bias": True}
    )
    oracle, [ids] = save(tmp_path, **shape, **own), random_prompts([12])
    logits = jax.jit(jaxserve.forward)(jaxserve.load_model(tmp_path, device="cpu", tp_size=tp_size), np.array([ids]))
    np.testing.assert_allclose(logits[0], oracle_logits(oracle, ids), atol=1e-4, rtol=0)


def test_a_fused_tensor_that_does_not_fit_is_named(tmp_path):
    save_internlm2(tmp_path)
    weights, name = safetensors.torch.load_file(tmp_path / "model.safetensors"), "model.layers.1.attention.wqkv.weight"
    whole = weights.pop(name)
    for more, message in [
        ({}, f"lacks {name}"),
        ({name: whole[:-16]}, rf"{name} in .* has shape \[112, 48\], but config.json implies \[128, 48\]"),
        ({name: whole, name.replace("wqkv", "wk"): whole[:32].clone()}, f"both {name} and its part"),
        ({name: whole, name.replace("weight", "bias"): whole[:, 0].clone()}, "no place for .*wqkv.bias"),
    ]:
        replace_weights(tmp_path, weights | more)
        with pytest.raises(jaxserve.CheckpointError, match=message):
            jaxserve.load_model(tmp_path, device="cpu")


def rewrite_as_phi3(folder):
    replace_weights(folder, in_phi3_layout(safetensors.torch.load_file(folder / "model.safetensors")))
    edit_json(folder / "config.json", architectures=["Phi3ForCausalLM"], model_type="phi3")


@pytest.mark.parametrize("rewrite", [rewrite_as_phi3, rewrite_as_internlm2])
@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.exhaustive
def test_smollm2_in_this_layout_gives_its_own_text(rewrite, smol_copy):
    rewrite(smol_copy)
    with jaxserve.Engine(smol_copy, **SMOL_OPTIONS) as engine:
        result = engine.generate(P, greedy(len(P_NEXT)))
    assert (result["output_ids"], result["text"]) == (P_NEXT, " four, five, six, seven, eight, nine,")
    (smol_copy / "model.safetensors").unlink()  # pytest keeps the folders of its last runs.

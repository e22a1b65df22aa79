"""What is special to the MLA and MoE families."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.torch
import torch

import jaxserve
from benchmarks.common.shapes import SHAPES
from jaxserve.models.config import Settings
from jaxserve.models.registry import build_model
from tests.fixtures import (
    ALL_LOGPROBS,
    CRAMPED,
    assert_follows_oracle,
    cpu_engine,
    greedy,
    oracle_logits,
    random_prompts,
)
from tests.models.variants import MIXTURES, VARIANTS

EVERY_TOKEN = list(range(160))


def all_logprobs(result):
    meta = result["meta_info"]
    rows = meta["input_token_ids_logprobs"] + meta["output_token_ids_logprobs"]
    return np.array([[entry[0] for entry in row] for row in rows if row])


@pytest.mark.parametrize("variant", MIXTURES)
@pytest.mark.slow
@pytest.mark.ci_for(variant=["deepseek v2-lite", "deepseek v3"])
def test_prefill_chunks_cache_hits_and_decode(variant, tmp_path):
    """Steps of 96 tokens take MLA's expanded form, with and without a prefix; smaller ones the absorbed form."""
    oracle = VARIANTS[variant](tmp_path)
    short, long, tail = random_prompts([5, 190, 90])
    with cpu_engine(tmp_path, chunked_prefill_size=96, max_running_requests=8, max_total_tokens=512) as engine:
        results = engine.generate(None, greedy(4), [short, long], token_ids_logprob=EVERY_TOKEN, **ALL_LOGPROBS)
        again = engine.generate(
            None, greedy(4), long[:50] + tail, token_ids_logprob=EVERY_TOKEN, return_logprob=True, logprob_start_len=49
        )
    assert again["meta_info"]["cached_tokens"] == 48
    for prompt, result in zip((short, long, long[:50] + tail), (*results, again), strict=True):
        got = all_logprobs(result)
        want = torch.tensor(oracle_logits(oracle, prompt + result["output_ids"][:-1])).log_softmax(-1)[-len(got) :]
        np.testing.assert_allclose(got, want, atol=1e-4, rtol=0)


def test_the_forms_and_the_cache_at_published_sizes():
    model = build_model(Settings(SHAPES["deepseek-v3"]), jnp.bfloat16)
    attention = model.layers[0].attention.config
    assert {spec.shape for spec in model.cache_specs} == {(576,)}
    assert [attention.expands(tokens, min(tokens, 256)) for tokens in (1, 256, 384, 8192)] == [False, False, True, True]
    assert attention.scale == pytest.approx(1.8739 / math.sqrt(192), rel=1e-4)
    tiny = {"kv_lora_rank": 32, "qk_nope_head_dim": 16, "v_head_dim": 16}
    assert build_model(Settings(SHAPES["deepseek-v3"] | tiny), jnp.float32).layers[0].attention.config.expands(96, 8)


@pytest.mark.parametrize(
    ("shape", "billions"),
    [("deepseek-v2-lite", "15.7"), ("deepseek-v3", "671"), ("hy3", "295"), ("llama-3.1-8b", "8.03")],
)
def test_published_parameter_counts(shape, billions):
    model = build_model(Settings(SHAPES[shape]), jnp.bfloat16)
    assert f"{sum(leaf.size for leaf in jax.tree.leaves(model)) / 1e9:.3g}" == billions


@pytest.mark.slow
def test_shared_experts_apart_give_the_same_result(tmp_path):
    oracle = VARIANTS["deepseek v3"](tmp_path)
    with cpu_engine(tmp_path, disable_shared_experts_fusion=True, **CRAMPED) as engine:
        assert engine.model.layers[1].mlp.shared is not None
        assert_follows_oracle(oracle, [1, 2, 3], engine.generate(None, greedy(3), [1, 2, 3], **ALL_LOGPROBS))


@pytest.mark.parametrize(("variant", "layers"), [("deepseek v3", 3), ("hunyuan", 3)])
@pytest.mark.quick_for(variant=["deepseek v3"])
def test_only_the_nextn_layer_is_ignored(variant, layers, tmp_path):
    oracle = VARIANTS[variant](tmp_path)
    weights = safetensors.torch.load_file(tmp_path / "model.safetensors")
    for name in ("eh_proj.weight", "mlp.experts.0.up_proj.weight", "shared_head.head.weight"):
        weights[f"model.layers.{layers}.{name}"] = torch.ones(2, 2)
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    logits = jax.jit(jaxserve.forward)(jaxserve.load_model(tmp_path, device="cpu"), np.array([[1, 2]]))
    np.testing.assert_allclose(logits[0], oracle_logits(oracle, [1, 2]), atol=1e-4)
    safetensors.torch.save_file(
        weights | {f"model.layers.{layers + 1}.enorm.weight": torch.ones(2)}, tmp_path / "model.safetensors"
    )
    with pytest.raises(jaxserve.CheckpointError, match=f"no place for model.layers.{layers + 1}"):
        jaxserve.load_model(tmp_path)


def test_routed_experts_under_chunks_preemption_and_a_warm_cache(tmp_path, tiny):
    oracle, chosen = VARIANTS["deepseek v3"](tmp_path), []
    for layer in oracle.model.layers[1:]:
        layer.mlp.experts.register_forward_pre_hook(lambda _, arguments: chosen.append(arguments[1].numpy()))
    prompts = random_prompts([37, 1, 22, 30, 9])
    with cpu_engine(tmp_path, **CRAMPED) as engine:
        assert "routed_experts" not in engine.generate(None, greedy(1), prompts[0])["meta_info"]
        results = engine.generate(None, greedy(30), prompts, return_routed_experts=True)
        assert engine.get_server_info()["preemptions"] > 0
    for prompt, result in zip(prompts, results, strict=True):
        chosen.clear()
        oracle_logits(oracle, prompt + result["output_ids"][:-1])
        got = result["meta_info"]["routed_experts"]
        assert (got[:, 0] == -1).all()
        np.testing.assert_array_equal(np.sort(got[:, 1:]), np.sort(np.stack(chosen, 1)))
    with (
        cpu_engine(tiny[0], **CRAMPED) as engine,
        pytest.raises(ValueError, match="return_routed_experts needs a model with experts"),
    ):
        engine.generate(None, greedy(1), [1], return_routed_experts=True)


@pytest.mark.parametrize(
    ("shape", "key", "value"),
    [
        ("deepseek-v3", "topk_method", "lottery"),
        ("deepseek-v3", "scoring_func", "tanh"),
        ("deepseek-v3", "hidden_act", "gelu"),
        ("deepseek-v3", "n_group", 7),
        ("deepseek-v3", "n_group", 256),
        ("deepseek-v3", "topk_group", 9),
        ("deepseek-v3", "num_experts_per_tok", 129),
        ("deepseek-v3", "attention_bias", True),
        ("deepseek-v3", "num_key_value_heads", 8),
        ("deepseek-v2-lite", "moe_layer_freq", [0, 1]),
        ("deepseek-v2-lite", "mlp_bias", True),
        ("hy3", "moe_router_use_sigmoid", False),
        ("hy3", "expert_hidden_dim", 8),
        ("hy3", "mlp_layer_types", ["dense"]),
    ],
)
def test_unsupported_values_are_refused_by_name(shape, key, value):
    with pytest.raises(jaxserve.CheckpointError, match=f"config.json: {key} is"):
        build_model(Settings(SHAPES[shape] | {key: value}), jnp.bfloat16)

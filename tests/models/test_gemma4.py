"""What is special to Gemma 4's small models: caches that later layers borrow, and embeddings for each layer."""

import jax
import numpy as np
import pytest

import jaxserve
from tests.checkpoint.test_eight_bit import change_tensors
from tests.fixtures import ALL_LOGPROBS, CRAMPED, cpu_engine, greedy, logprobs_of, oracle_logprobs, random_prompts
from tests.models.derived import DERIVED


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma4")
    return folder, DERIVED["Gemma4, small"](folder)


@pytest.mark.slow
def test_a_borrowed_cache_in_fp8_with_speculation(small):
    prompt = random_prompts([6])[0] * 3
    with cpu_engine(small[0], kv_cache_dtype="fp8_e4m3", speculative_algorithm="NGRAM", **CRAMPED) as engine:
        result = engine.generate(None, greedy(12), prompt, **ALL_LOGPROBS)
        ids = prompt + result["output_ids"]
        rounded = jax.jit(jaxserve.token_logprobs)(engine.model, np.array([ids]))[0, 1 - len(ids) :]
    np.testing.assert_allclose(logprobs_of(result), rounded, atol=1e-4, rtol=0)
    exact = oracle_logprobs(small[1], ids)[np.arange(len(ids) - 1), ids[1:]]
    assert 1e-3 < np.abs(rounded - exact).max() < 0.5


def test_a_borrowing_layer_takes_no_cache_memory(small):
    """One local layer with two heads of 16, and one global layer with two of 32."""
    specs = jax.tree.leaves(jaxserve.load_model(small[0], device="cpu").cache_specs)
    assert [(spec.shape, spec.window) for spec in specs] == [((2, 2, 16), 11), ((2, 2, 32), None)]


def test_embeddings_cannot_stand_in_for_ids(small):
    embeds = np.ones((3, small[1].config.text_config.hidden_size), np.float32)
    with cpu_engine(small[0], **CRAMPED) as engine:
        with pytest.raises(jaxserve.InvalidArgumentError, match="every layer has embeddings of its own"):
            engine.generate(input_embeds=embeds)
        with pytest.raises(jaxserve.InvalidArgumentError, match="every layer has embeddings of its own"):
            jaxserve.forward(engine.model, input_embeds=embeds[None])


def test_only_a_borrowing_layers_keys_and_values_are_ignored(tmp_path):
    norm = DERIVED["Gemma4, small"](tmp_path).model.language_model.norm.weight.data
    layers = "model.language_model.layers"
    change_tensors(tmp_path, **{f"{layers}.2.self_attn.{name}.weight": norm.clone() for name in ("k_proj", "k_norm")})
    jaxserve.load_model(tmp_path, device="cpu")
    change_tensors(tmp_path, **{f"{layers}.1.self_attn.v_gate.weight": norm})
    with pytest.raises(jaxserve.CheckpointError, match=r"no place for .*v_gate"):
        jaxserve.load_model(tmp_path, device="cpu")

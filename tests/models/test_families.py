"""Every family and variant against transformers: logits, gradients, and generation through the engine."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from flax import nnx

import jaxserve
from jaxserve.models.layers.contracts import paged_specs
from jaxserve.models.layers.params import parameters
from jaxserve.models.registry import FAMILIES
from tests.fixtures import (
    ALL_LOGPROBS,
    CRAMPED,
    assert_follows_oracle,
    cpu_engine,
    greedy,
    oracle_logits,
    random_prompts,
)
from tests.models import gemma
from tests.models.derived import DERIVED, SETTINGS, save
from tests.models.towers import READERS
from tests.models.variants import MAIN_VARIANTS, VARIANTS, architecture_of
from tests.sharding.layouts import keywords

EVERY_FAMILY = [*MAIN_VARIANTS, *DERIVED]
WITH_NEW_BLOCKS = ["GptOss", "Gemma4", "Qwen3_5Moe", "GlmMoeDsa"]


def test_every_family_has_a_main_variant(tmp_path):
    savers = {name: VARIANTS[name] for name in EVERY_FAMILY} | READERS
    covered = {architecture_of(save, tmp_path / name) for name, save in savers.items()}
    assert covered == set(FAMILIES)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.quick_for(
    variant=[*MAIN_VARIANTS, "Qwen3", "Qwen3_5Moe", "GlmMoeDsa", "Mixtral", "llama, llama3 rope", "llama, yarn rope"]
)
def test_logits(variant, tmp_path):
    oracle = VARIANTS[variant](tmp_path)
    [ids] = random_prompts([70])
    logits = jax.jit(jaxserve.forward)(jaxserve.load_model(tmp_path, device="cpu"), np.array([ids]))
    np.testing.assert_allclose(logits[0], oracle_logits(oracle, ids), atol=1e-4, rtol=0)


@pytest.mark.parametrize("variant", EVERY_FAMILY)
@pytest.mark.quick_for(variant=["llama, tied and with biases", "deepseek v3"])
@pytest.mark.ci_for(variant=[*MAIN_VARIANTS, *WITH_NEW_BLOCKS])
def test_gradients(variant, tmp_path):
    oracle = VARIANTS[variant](tmp_path / "weights")
    model = jaxserve.load_model(tmp_path / "weights", device="cpu")
    ids = np.array(random_prompts([12, 12]))
    mask = np.arange(12) < np.array([[12], [7]])

    images = {}
    if model.vision is not None:
        ids[0, 1 : 1 + gemma.COUNT] = gemma.PLACEHOLDER
        images["pixel_values"] = np.random.default_rng(0).normal(size=(1, 3, 24, 24)).astype(np.float32)
    scored = (mask & (ids < 160))[:, 1:]

    def loss(model):
        logprobs = jax.nn.log_softmax(jaxserve.forward(model, ids, attention_mask=mask, **images)[:, :-1])
        return -(jnp.take_along_axis(logprobs, ids[:, 1:, None] % 160, -1)[..., 0] * scored).sum() / scored.sum()

    gradients = dict(nnx.to_flat_state(nnx.jit(nnx.grad(loss))(model)))
    labels, given = torch.tensor(np.where(mask, ids, -100)), {k: torch.tensor(v) for k, v in images.items()}
    if images:
        given["token_type_ids"] = torch.tensor(ids == gemma.PLACEHOLDER).long()
    logits = oracle(torch.tensor(ids), attention_mask=torch.tensor(mask), **given).logits
    torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:].where(labels[:, 1:] < 160, -100)).backward()
    # Saved as if they were weights, the oracle's gradients load into a model of the same structure.
    for tensor in oracle.parameters():  # The loader would take weights of only zeros for a damaged file.
        tensor.data = tensor.data * 1e-30 if tensor.grad is None else tensor.grad
    oracle.save_pretrained(tmp_path / "gradients")
    wanted = dict(parameters(jaxserve.load_model(tmp_path / "gradients", device="cpu")))
    trained = {path: param for path, param in parameters(model) if isinstance(param, nnx.Param)}
    assert gradients.keys() == trained.keys()
    for path in trained:
        np.testing.assert_allclose(gradients[path][...], wanted[path][...], atol=2e-5, rtol=1e-3, err_msg=str(path))
        # Adding the same to every key changes no attention weight, and an indexer only chooses.
        assert np.abs(gradients[path][...]).max() > 1e-4 or path[-2:] == ("k", "bias") or "indexer" in path


@pytest.mark.parametrize("variant", MAIN_VARIANTS)
@pytest.mark.slow
@pytest.mark.every_bucket
def test_generation_with_chunks_preemption_and_cache_hits(variant, tmp_path):
    assert_generates(VARIANTS[variant](tmp_path), tmp_path, **CRAMPED)


@pytest.mark.parametrize(
    ("family", "devices"),
    [
        *((family, 8) for family in DERIVED),
        *((family, 1) for family in WITH_NEW_BLOCKS),
    ],
)
@pytest.mark.slow
@pytest.mark.ci_for(family=[*WITH_NEW_BLOCKS, "Qwen3Moe", "MiniMaxM2", "Gemma4, small"])
def test_generation_sharded_and_with_each_kind_of_block_on_one_device(family, devices, tmp_path):
    """Eight devices copy each KV head four times, and share each expert in pairs."""
    has_experts = {"num_experts_per_tok", "top_k_experts"} & {*SETTINGS.get(family, ())}
    layout = keywords(devices, 4 if has_experts and devices > 1 else 1)
    assert_generates(DERIVED[family](tmp_path), tmp_path, **CRAMPED, **layout)


@pytest.mark.parametrize("family", DERIVED)
@pytest.mark.quick_for(family=["Qwen3_5"])
def test_an_fp8_cache_has_scales_in_the_layers_that_store_keys(family, tmp_path):
    DERIVED[family](tmp_path)
    with cpu_engine(tmp_path, kv_cache_dtype="fp8_e4m3", **CRAMPED) as engine:
        scaled = [path[1] for path, _ in parameters(engine.model) if path[-1] == "cache_scales"]
        assert scaled == [layer for layer, spec in enumerate(engine.model.cache_specs) if paged_specs(spec)] != []


def assert_generates(oracle, folder, **options):
    prompts = random_prompts([37, 1, 22, 30, 9])
    with cpu_engine(folder, **options) as engine:
        for prompt, result in zip(prompts, engine.generate(None, greedy(30), prompts, **ALL_LOGPROBS), strict=True):
            assert_follows_oracle(oracle, prompt, result)
        keeps_every_token = any(spec.window is None for spec in paged_specs(engine.model.cache_specs))
        assert (engine.get_server_info()["preemptions"] > 0) == keeps_every_token

        engine.generate(None, greedy(1), prompts[0])
        longer = prompts[0] + prompts[2]
        result = engine.generate(None, greedy(4), longer, return_logprob=True)
        assert result["meta_info"]["cached_tokens"] == 36
        assert_follows_oracle(oracle, longer, result)


@pytest.mark.parametrize(("remove", "want"), [((), None), (["sliding_window"], 4096)])
def test_mistral_has_no_window_if_it_is_null_but_has_one_if_it_is_absent(remove, want, tmp_path):
    save("Mistral", tmp_path, sliding_window=None, max_position_embeddings=8192, remove=remove)
    assert transformers.AutoConfig.from_pretrained(tmp_path).sliding_window == want
    assert jaxserve.load_model(tmp_path, device="cpu").layers[0].attention.config.window == want

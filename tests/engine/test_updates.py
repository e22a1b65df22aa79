"""Updates that must fail and leave the old weights, releasing memory, and SGLang's arguments to both."""

import copy
import gc
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import torch

import jaxserve
from jaxserve.engine.step.runner import Runner
from jaxserve.sharding.devices import DeviceMemory
from tests.fixtures import (
    CRAMPED,
    assert_follows_oracle,
    cpu_engine,
    greedy,
    logprobs_of,
    oracle_logprobs,
    random_prompts,
    randomize,
    save_llama,
)
from tests.models.derived import DERIVED
from tests.training.adapters import save_peft

[PROMPT] = random_prompts([13])
POOLS = 2048 * 2 * 2 * 2 * 16 * 4


def assert_serves(engine, oracle, **options):
    result = engine.generate(None, greedy(3), PROMPT, return_logprob=True, **options)
    assert_follows_oracle(oracle, PROMPT, result)
    return result["meta_info"]["weight_version"]


def live_bytes():
    return sum(array.nbytes for array in jax.live_arrays() if not array.is_deleted())


def bytes_of(model):
    return sum(tensor.nbytes for tensor in model.state_dict().values())


@pytest.fixture(scope="module")
def other(tiny, tmp_path_factory):
    (model := randomize(copy.deepcopy(tiny[1]), 5)).save_pretrained(folder := tmp_path_factory.mktemp("other"))
    return folder, model


@pytest.fixture
def roomy(tiny):
    with cpu_engine(tiny[0], **CRAMPED | {"max_total_tokens": 2048}) as engine:
        assert_serves(engine, tiny[1])
        gc.collect()
        yield engine


def test_weights_that_are_not_finite_are_refused(tiny, other, engine, tmp_path):
    broken = copy.deepcopy(other[1])
    broken.model.layers[1].mlp.down_proj.weight.data[-1, -1] = torch.nan
    broken.save_pretrained(tmp_path)
    module = jaxserve.load_model(other[0])
    module.head.weight[159, 47] = -np.inf
    for update, given, name in (
        (engine.update_weights_from_disk, tmp_path, "layers.1.mlp.down"),
        (engine.update_weights_from_tensor, broken.state_dict(), "layers.1.mlp.down"),
        (engine.update_weights_from_tensor, module, "head"),
    ):
        with pytest.raises(jaxserve.CheckpointError, match=f"The weights are unchanged.*{name}.*NaN"):
            update(given)
    assert assert_serves(engine, tiny[1]) == "default"


def test_what_is_not_finite_only_as_the_model_holds_it_is_refused(tiny):
    with cpu_engine(tiny[0], dtype="float16", quantization="fp8", **CRAMPED) as engine:
        with pytest.raises(jaxserve.CheckpointError, match=r"norm\.weight .*too large"):
            engine.update_weights_from_tensor([("model.norm.weight", np.full(48, 1e5, np.float32))])
        module = engine.model
        module.layers[0].mlp.down.weight[3, 4] = 0x7F  # FP8's NaN.
        with pytest.raises(jaxserve.CheckpointError, match=r"layers\.0\.mlp\.down\.weight holds NaN"):
            engine.update_weights_from_tensor(module)
        adapter = jaxserve.init_lora(engine.model, 2, ["o_proj"])
        for value in (np.nan, 1e5):
            with pytest.raises(jaxserve.CheckpointError, match=r"adapter holds NaN.*float16"):
                engine.load_lora_adapter_from_tensors(
                    "a", jax.tree.map(lambda a, v=value: np.full(a.shape, v), adapter)
                )


def test_a_head_that_differs_from_its_tied_embedding_is_refused(tmp_path):
    tensors = save_llama(tmp_path, tie_word_embeddings=True).state_dict()
    with cpu_engine(tmp_path, **CRAMPED) as engine:
        assert engine.update_weights_from_tensor(tensors)[0]
        tensors["lm_head.weight"] = tensors["lm_head.weight"].clone()
        tensors["lm_head.weight"][-1] += 1
        with pytest.raises(ValueError, match=r"lm_head.weight differs from model.embed_tokens.weight"):
            engine.update_weights_from_tensor(tensors)


@pytest.mark.parametrize("family", ["GptOss", "Gemma4"])
def test_stacked_experts_arrive_as_they_load(family, tmp_path):
    (new := randomize(DERIVED[family](tmp_path / "old"), 5)).save_pretrained(tmp_path / "new")
    with cpu_engine(tmp_path / "old", **CRAMPED) as engine:
        engine.update_weights_from_tensor(new.state_dict())
        jax.tree.map(np.testing.assert_array_equal, engine.model, jaxserve.load_model(tmp_path / "new"))


def test_an_update_on_a_full_device_is_all_or_nothing(tiny, other, roomy, monkeypatch):
    held = live_bytes()
    monkeypatch.setattr(
        "jaxserve.engine.serving.updates.memory_of", lambda _: DeviceMemory(10**9, held + 1000 - live_bytes())
    )
    kept = roomy.model  # So the old weights cannot make room for the pools.
    with pytest.raises(jaxserve.EngineError, match=r"The weights are unchanged.*The pools need"):
        roomy.update_weights_from_disk(other[0])
    del kept
    assert assert_serves(roomy, tiny[1]) == "default"

    def fail_with_new_weights(runner):
        if not np.array_equal(runner.weights.module().norm.weight[...], tiny[1].model.norm.weight.detach()):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")
        resume(runner)

    resume = Runner.resume_pools
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "resume_pools", fail_with_new_weights)
        with pytest.raises(jaxserve.EngineError, match=r"The weights are unchanged.*gaps"):
            roomy.update_weights_from_tensor(other[1].state_dict())
    assert assert_serves(roomy, tiny[1]) == "default"
    roomy.update_weights_from_disk(other[0])
    assert assert_serves(roomy, other[1]) == "1" and live_bytes() <= held

    monkeypatch.setattr("jaxserve.engine.serving.updates.memory_of", lambda _: DeviceMemory(10**9, 0))
    with pytest.raises(jaxserve.EngineError, match=r"The weights are unchanged.*They stay released"):
        roomy.update_weights_from_disk(tiny[0])
    monkeypatch.undo()
    roomy.resume_memory_occupation()
    assert assert_serves(roomy, other[1]) == "1"


def test_memory_is_released_and_resumed_by_tags(tiny, other, roomy):
    held = live_bytes()
    roomy.release_memory_occupation()
    assert POOLS <= held - live_bytes() < POOLS + bytes_of(tiny[1]) and roomy.model is not None
    with pytest.raises(jaxserve.EngineError, match="resume_memory_occupation"):
        roomy.generate(None, None, PROMPT)
    roomy.resume_memory_occupation()
    roomy.release_memory_occupation(tags=["weights"])
    assert held - live_bytes() == bytes_of(tiny[1])
    for call in (lambda: roomy.generate(None, None, PROMPT), lambda: roomy.update_weights_from_disk(other[0])):
        with pytest.raises(jaxserve.EngineError, match="resume_memory_occupation"):
            call()
    roomy.resume_memory_occupation()
    assert_serves(roomy, tiny[1])

    roomy.release_memory_occupation(["kv_cache", "weights", "cuda_graph"])
    roomy.resume_memory_occupation(tags=["weights"])
    assert held - live_bytes() >= POOLS
    roomy.update_weights_from_tensor(other[1].state_dict())
    roomy.resume_memory_occupation(tags=["kv_cache", "cuda_graph"])
    assert_serves(roomy, other[1])
    for tags in ("weights", ["cache"]):
        with pytest.raises(ValueError, match="kv_cache, weights, cuda_graph"):
            roomy.release_memory_occupation(tags)


def test_sglangs_arguments_of_updates_and_its_scores(tiny, other, engine):
    assert_serves(engine, tiny[1])
    for pair in other[1].state_dict().items():
        engine.update_weights_from_tensor([pair], load_format=None, flush_cache=False)
    assert_serves(engine, other[1])
    engine.update_weights_from_disk(tiny[0], load_format="safetensors")
    for update, given, form in (
        (engine.update_weights_from_disk, other[0], "gguf"),
        (engine.update_weights_from_tensor, other[1].state_dict(), "direct"),
    ):
        with pytest.raises(ValueError, match=f"load_format is '{form}'"):
            update(given, form)
    result = engine.score([3, 4], [[5], [6, 7]], [8, 9])
    want = np.exp([oracle_logprobs(tiny[1], [3, 4, *item])[-1, [8, 9]] for item in ([5], [6, 7])])
    np.testing.assert_allclose(result.scores, want, rtol=1e-4)
    assert result == result.scores and result.prompt_tokens == 7


def test_a_pinned_adapter_keeps_its_slot(tiny, tmp_path):
    oracles = {name: save_peft(tmp_path / name, tiny[1], ["o_proj"], seed) for seed, name in enumerate("pab")}
    with cpu_engine(tiny[0], max_loras_per_batch=2, **CRAMPED) as engine:
        for name in "ppab":
            engine.load_lora_adapter(name, tmp_path / name, pinned=name == "p")
        with pytest.raises(ValueError, match="would pin 2 of the 2 slots"):
            engine.load_lora_adapter("a", tmp_path / "a", pinned=True)
        assert_serves(engine, oracles["p"], lora_path="p")
        results = engine.generate(None, greedy(3), [PROMPT] * 2, lora_path=["a", "b"], return_logprob=True)
        for name, result in zip("ab", results, strict=True):
            assert_follows_oracle(oracles[name], PROMPT, result)
        assert engine._served.adapters["p"].number in engine._served._packers[0]._adapters._slots


def test_an_update_may_pause_requests_which_then_say_which_weights_made_which_tokens(tiny, other, engine, gate):
    params, worker = greedy(12), engine._served.worker
    gate.close_after(5)
    with ThreadPoolExecutor() as threads:
        running = threads.submit(engine.generate, None, params, [PROMPT, PROMPT * 3], return_logprob=True)
        gate.wait_until_blocked()
        update = threads.submit(engine.update_weights_from_disk, other[0], weight_version="new", pause=True)
        while worker._commands.empty() and not update.done():
            time.sleep(0.01)
        gate.open()
        assert update.result()[0]
        (paused, unbegun), meta = running.result(), running.result()[0]["meta_info"]
    (_, first), (at, second) = meta["weight_versions"]
    assert (first, second, meta["weight_version"]) == ("default", "new", "new") and 0 < at < 12
    ids = PROMPT + paused["output_ids"]
    old, new = (oracle_logprobs(model[1], ids[:-1])[len(PROMPT) - 1 :].max(1) for model in (tiny, other))
    np.testing.assert_allclose(logprobs_of(paused), [*old[:at], *new[at:]], atol=1e-4, rtol=0)
    assert unbegun["meta_info"]["weight_versions"][-1] == (0, "new")
    assert_follows_oracle(other[1], PROMPT * 3, unbegun)
    assert "weight_versions" not in engine.generate(None, greedy(1), PROMPT)["meta_info"]

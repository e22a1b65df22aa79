"""Looking inside a served model, steering it, adapting it and replacing its weights."""

import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
import torch

import jaxserve
from tests.fixtures import (
    ALL_LOGPROBS,
    CRAMPED,
    assert_follows_oracle,
    cpu_engine,
    edit_json,
    greedy,
    logprobs_of,
    random_prompts,
    randomize,
    save_llama,
    wait_until_idle,
)
from tests.models.drafts import DRAFTS, PROMPT
from tests.models.variants import VARIANTS
from tests.sharding.layouts import keywords
from tests.training.adapters import ATTENTION, EVERYTHING, save_peft

SMALL = CRAMPED | {"max_running_requests": 4}


def assert_follows_forward(model, prompt, result, **options):
    ids = np.array([prompt + result["output_ids"]])
    want = jax.jit(lambda model: jaxserve.token_logprobs(model, ids, **options))(model)[0]
    np.testing.assert_allclose(logprobs_of(result), want[-len(logprobs_of(result)) :], atol=1e-4, rtol=0)


@pytest.mark.parametrize("more", [{}, {"speculative_algorithm": "NGRAM", **keywords(2, 1, 2)}], ids=["plain", "drafts"])
@pytest.mark.slow
def test_states_and_logits_through_chunks_cache_hits_and_preemption(tiny, more):
    prompts, forms = random_prompts([19, 22, 17, 21]), [True, "last", [0, 1, -1], False]
    with cpu_engine(tiny[0], **SMALL | {"max_total_tokens": 64}, **more) as engine:
        for _ in range(2):
            results = engine.generate(None, greedy(20), prompts, return_hidden_states=forms, return_logits=[3, -1, 25])
            for prompt, form, result in zip(prompts, forms, results, strict=True):
                meta, ids = result["meta_info"], torch.tensor([prompt + result["output_ids"][:-1]])
                with torch.no_grad():
                    want = tiny[1](ids, output_hidden_states=True)
                states = [state[0].numpy() for state in want.hidden_states]
                expected = {True: states[-1], "last": states[-1][-1], False: None}.get(
                    form if not isinstance(form, list) else 2, {index: states[index] for index in (0, 1, -1)}
                )
                jax.tree.map(
                    lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), meta.get("hidden_states"), expected
                )
                assert list(meta["logits"]) == [3, len(prompt) - 1, 25]
                for position, logits in meta["logits"].items():
                    np.testing.assert_allclose(logits, want.logits[0, position], atol=1e-4)
        assert wait_until_idle(engine)["preemptions"] > 0
        engine.generate(None, greedy(1), prompts[0])
        last = engine.generate(None, greedy(0), prompts[0], return_hidden_states="last")
        assert last["meta_info"]["cached_tokens"] == 16 and "'hidden_states': <float32[48]>" in repr(last)


def test_later_steps_do_not_write_over_states_that_were_asked_for(tiny, engine):
    [prompt] = random_prompts([7])
    engine.generate(None, greedy(3), prompt)  # Leaves results for the next steps to write over.
    result = engine.generate(None, greedy(12), prompt, return_hidden_states=True)
    want = tiny[1].model(torch.tensor([prompt + result["output_ids"][:-1]])).last_hidden_state[0].detach()
    np.testing.assert_allclose(result["meta_info"]["hidden_states"], want, atol=1e-4)


def test_input_embeds_stand_in_for_a_prompt(tiny, engine):
    [prompt, other] = random_prompts([19, 19])
    embeds = [np.asarray(engine.model.embed(np.array([ids])))[0] for ids in (prompt, other, prompt)]
    for ids, given in zip((prompt, other, prompt), embeds, strict=True):
        result = engine.generate(input_embeds=given, sampling_params=greedy(6), return_logprob=True)
        assert_follows_oracle(tiny[1], ids, result)
        assert result["meta_info"]["cached_tokens"] == 0
    assert len(engine.generate(input_embeds=embeds, sampling_params=greedy(2, repetition_penalty=2))) == 3
    with pytest.raises(ValueError, match=r"input_embeds has shape \[19, 47\]"):
        engine.generate(input_embeds=embeds[0][:, 1:])


def test_steered_and_plain_requests_share_steps_and_not_pages(engine, compilations):
    [prompt], random = random_prompts([18]), np.random.default_rng(0)

    def run():
        a, b = random.normal(size=(2, 48))
        steering, positions = [None, {1: a}, {1: a}, {0: b, 2: a}], [None, None, slice(10, None), [4, 20]]
        options = {"steering": steering, "steering_positions": positions, "return_logprob": True}
        return steering, positions, engine.generate(None, greedy(8), [prompt] * 4, **options)

    for steering, positions, result in zip(*run(), strict=True):
        assert_follows_forward(engine.model, prompt, result, steering=steering, steering_positions=positions)
    engine.flush_cache()
    compilations.clear()
    assert len({tuple(result["output_ids"]) for result in run()[2]}) == 4 and not compilations
    for steering, message in (
        ({3: np.ones(48)}, "states are 0 to 2"),
        ({1: [1.0]}, "shape"),
        ({1: np.full(48, np.nan)}, "NaN"),
    ):
        with pytest.raises(ValueError, match=message):
            engine.generate(None, None, prompt, steering=steering)


@pytest.mark.parametrize(
    ("variant", "targets", "layout"),
    [("llama", EVERYTHING, keywords(4)), ("deepseek v3", ATTENTION, keywords(4, 2, 2))],
    ids=["llama", "deepseek"],
)
@pytest.mark.slow
def test_more_adapters_than_slots_in_one_call(variant, targets, layout, tmp_path):
    oracles = {None: VARIANTS[variant](tmp_path / "base")}
    for seed, (own, rank) in enumerate(((targets, 4), (["o_proj"], 12), (targets, 2))):
        oracles[str(seed)] = save_peft(tmp_path / str(seed), oracles[None], own, seed, r=rank)
    paths, names = {name: tmp_path / name for name in oracles if name}, ["0", "1", None, "2", "0", "2", "1"]
    [prompt] = random_prompts([13])
    with cpu_engine(tmp_path / "base", **SMALL, **layout, lora_paths=paths, max_loras_per_batch=2) as engine:
        results = engine.generate(None, greedy(6), [prompt] * 7, lora_path=names, return_logprob=True)
    for name, result in zip(names, results, strict=True):
        assert_follows_oracle(oracles[name], prompt, result)


@pytest.mark.slow
def test_a_step_multiplies_by_the_adapters_that_it_uses_and_not_by_every_slot(tiny, tmp_path):
    oracles = {str(n): save_peft(tmp_path / str(n), tiny[1], EVERYTHING, n, r=8) for n in range(6)} | {None: tiny[1]}
    paths, [prompt] = {name: tmp_path / name for name in oracles if name}, random_prompts([6])
    with cpu_engine(tiny[0], **CRAMPED, lora_paths=paths, max_loras_per_batch=16) as engine:
        for names in (list(paths), ["5", None, "2"]):
            results = engine.generate(None, greedy(4), [prompt] * len(names), lora_path=names, return_logprob=True)
            for name, result in zip(names, results, strict=True):
                assert_follows_oracle(oracles[name], prompt, result)
        compiled = engine._served.worker.runner.programs._compiled.items()
        trunks = {own.slots_in_use: each for (kind, size, own), each in compiled if (kind.name, size) == ("trunk", 8)}
        assert trunks[4].cost_analysis()["flops"] < 0.6 * trunks[0].cost_analysis()["flops"]


@pytest.mark.slow
def test_adapters_on_a_quantized_mixture_are_replaced_and_unloaded(tmp_path, gate):
    VARIANTS["hunyuan"](tmp_path)
    [prompt], random = random_prompts([13]), np.random.default_rng(0)
    with cpu_engine(tmp_path, **SMALL, quantization="int8", enable_lora=True, max_lora_rank=4) as engine:
        model = engine.model
        old, new = (jax.tree.map(lambda a: random.normal(0, 0.1, a.shape), jaxserve.init_lora(model, 4)) for _ in "ab")
        assert any("shared_experts" in name for name in old.modules)
        engine.load_lora_adapter_from_tensors("a", old)
        gate.close_after(2)
        running = engine.generate(None, greedy(8), prompt, lora_path="a", return_logprob=True, stream=True)
        gate.wait_until_blocked()
        engine.load_lora_adapter_from_tensors("a", new)
        gate.open()
        assert_follows_forward(model, prompt, list(running)[-1], lora=old)
        assert_follows_forward(
            model, prompt, engine.generate(None, greedy(8), prompt, lora_path="a", return_logprob=True), lora=new
        )
        engine.unload_lora_adapter("a")
        with pytest.raises(ValueError, match="lora_path is 'a', but must be the name of a loaded adapter"):
            engine.generate(None, None, prompt, lora_path="a")
        with pytest.raises(ValueError, match="rank 5, but max_lora_rank is 4"):
            engine.load_lora_adapter_from_tensors("b", jaxserve.init_lora(model, 5))


@pytest.mark.parametrize(
    ("variant", "layout"),
    [("phi3, plain rope and a window", keywords(4)), ("deepseek v3", {})],
    ids=["phi3", "deepseek"],
)
@pytest.mark.slow
def test_weights_from_pairs_a_module_and_a_folder(variant, layout, tmp_path):
    oracle, [prompt] = VARIANTS[variant](tmp_path / "0"), random_prompts([13])
    with cpu_engine(tmp_path / "0", **SMALL, **layout) as engine:
        engine.generate(None, greedy(4), prompt, return_logprob=True)
        compiled = engine.get_server_info()["compilations"]
        updates = [
            lambda _: engine.update_weights_from_tensor(oracle.state_dict().items()),
            lambda path: engine.update_weights_from_tensor(jaxserve.load_model(path, tp_size=layout.get("tp_size", 1))),
            engine.update_weights_from_disk,
        ]
        for version, update in enumerate(updates, 1):
            randomize(oracle, version).save_pretrained(tmp_path / str(version))
            assert update(tmp_path / str(version))[0]
            result = engine.generate(None, greedy(4), prompt, return_logprob=True)
            assert_follows_oracle(oracle, prompt, result)
            assert (result["meta_info"]["weight_version"], result["meta_info"]["cached_tokens"]) == (str(version), 0)
        assert engine.get_server_info()["compilations"] == compiled


def test_an_update_waits_its_turn_and_is_all_or_nothing(tiny, engine, gate, tmp_path):
    [prompt], other = random_prompts([13]), save_llama(tmp_path / "other")
    randomize(other, 5).save_pretrained(tmp_path / "other")
    good = ("model.norm.weight", np.zeros(48, np.float32))
    save_llama(tmp_path / "wide", intermediate_size=96)
    for bad, message in (
        ([good, ("model.nrom.weight", np.zeros(48))], "no tensor model.nrom.weight"),
        ([good, ("lm_head.weight", np.zeros((3, 48)))], r"must be float\[160, 48\]"),
        (jaxserve.load_model(tmp_path / "wide"), r"layers.0.mlp.down.weight is float\[48, 96\]"),
    ):
        with pytest.raises(ValueError, match=message):
            engine.update_weights_from_tensor(bad)
    (tmp_path / "wide" / "config.json").write_text((tiny[0] / "config.json").read_text())
    with pytest.raises(ValueError, match="The weights are unchanged"):
        engine.update_weights_from_disk(tmp_path / "wide")

    new, worker = jaxserve.load_model(tmp_path / "other"), engine._served.worker
    gate.close_after(3)
    before = engine.generate(None, greedy(20), prompt, stream=True, **ALL_LOGPROBS)
    gate.wait_until_blocked()
    with ThreadPoolExecutor() as thread:
        update = thread.submit(engine.update_weights_from_tensor, new, weight_version="b")
        while not worker._futures:
            time.sleep(0.001)
        after, dropped = (engine.generate(None, greedy(20), prompt, stream=True, return_logprob=True) for _ in "ab")
        dropped.close()
        gate.open()
        update.result()
    jax.tree.map(lambda array: array.delete(), new)  # The engine has a copy.
    assert_follows_oracle(tiny[1], prompt, list(before)[-1])
    assert_follows_oracle(other, prompt, last := list(after)[-1])
    assert last["meta_info"]["weight_version"] == "b" and list(dropped)[-1]["output_ids"] == []


@pytest.mark.parametrize(
    ("variant", "change", "name"),
    [
        ("llama", {"hidden_act": "gelu"}, "activation"),
        ("gemma 3", {"sliding_window": 5}, "window"),
        ("gemma 3", {"query_pre_attn_scalar": 5}, "scale"),
        ("deepseek v3", {"routed_scaling_factor": 1.0}, "scale"),
    ],
    ids=str,
)
def test_weights_for_another_config_are_refused(variant, change, name, tmp_path):
    VARIANTS[variant](tmp_path)
    with cpu_engine(tmp_path, kv_cache_dtype="fp8_e4m3", **SMALL) as engine:
        assert engine.update_weights_from_tensor(jaxserve.load_model(tmp_path, "bfloat16", device="cpu"))[0]
        edit_json(tmp_path / "config.json", **change)
        with pytest.raises(ValueError, match=rf"another family or config .*\.{name} is"):
            engine.update_weights_from_disk(tmp_path)


@pytest.mark.slow
def test_the_draft_is_replaced_alone(tmp_path):
    pair, settings = DRAFTS["eagle3"](tmp_path), {"max_new_tokens": 30, "seed": 5, "temperature": 3}
    with cpu_engine(pair.keywords.pop("model_path"), **pair.keywords, **SMALL) as engine:

        def run():
            result = engine.generate(None, settings, PROMPT)
            return result["output_ids"], result["meta_info"]["spec_verify_ct"]

        (ids, rounds), head = run(), engine.draft_model.head.weight[...]
        engine.update_weights_from_tensor([("lm_head.weight", -100 * head)], draft=True)
        assert run()[0] == ids and run()[1] > rounds
        engine.update_weights_from_disk(pair.keywords["speculative_draft_model_path"], draft=True)
        assert run() == (ids, rounds)

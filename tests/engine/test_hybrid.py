"""Serving recurrent states. A stale state still gives fluent text, so every result is held to an uncached pass."""

import json
import re

import jax
import numpy as np
import pytest
import torch

import jaxserve
from benchmarks.common import formats
from tests.engine.test_speculation import NGRAM, script  # noqa: F401
from tests.fixtures import (
    CRAMPED,
    assert_follows_oracle,
    cpu_engine,
    edit_json,
    greedy,
    random_prompts,
    wait_until_idle,
)
from tests.models import derived
from tests.models.drafts import save_qwen_nextn
from tests.models.variants import replace_weights
from tests.sharding.layouts import keywords

H100 = 80 * 2**30
QWEN_27B = {
    "architectures": ["Qwen3_5ForCausalLM"],
    **{"hidden_size": 5120, "intermediate_size": 17_408, "num_hidden_layers": 64, "vocab_size": 248_320},
    **{"num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48},
    "max_position_embeddings": 262_144,
}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    return folder, derived.save("Qwen3_5", folder)


def run(engine, oracle, prompts, tokens=6):
    """Each prompt's continuation and its cached tokens."""
    results = engine.generate(None, greedy(tokens), prompts, return_logprob=True)
    for prompt, result in zip(prompts, results, strict=True):
        assert_follows_oracle(oracle, prompt, result)
    return [result["output_ids"] for result in results], [result["meta_info"]["cached_tokens"] for result in results]


def test_a_later_turn_goes_on_from_the_earlier_prompt_or_its_answer(hybrid):
    with cpu_engine(hybrid[0], **CRAMPED) as engine:
        for length in range(20, 25):
            prompt, more = random_prompts([length, 5], seed=length)
            [answer], _ = run(engine, hybrid[1], [prompt], 11)
            # A template keeps the answer, or drops its reasoning, with or without the marks that opened it.
            turns = [prompt + answer + more, prompt + more, prompt[:-2] + more]
            hits = [run(engine, hybrid[1], [turn])[1][0] for turn in turns]
            assert hits[0] == (length + 10) // 4 * 4
            assert hits[1] >= length - 4 and hits[2] >= length - 2 - 4


def test_prompts_that_share_a_start_compute_it_twice_and_samples_once(hybrid):
    system, *questions = random_prompts([41, 13, 14, 15, 16, 17])
    with cpu_engine(hybrid[0], **CRAMPED | {"max_total_tokens": 256}) as engine:
        assert run(engine, hybrid[1], [system + question for question in questions])[1] == [0, 0, 40, 40, 40]
        assert run(engine, hybrid[1], random_prompts([30], seed=1) * 3)[1] == [0, 28, 28]
        engine.flush_cache()
        assert run(engine, hybrid[1], [system + questions[0]])[1] == [0]


def test_a_slot_passes_nothing_to_its_next_owner_and_padding_writes_to_none(hybrid):
    """Prompts of one token look like decode rows, and three requests leave five rows of padding."""
    with cpu_engine(hybrid[0], **CRAMPED) as engine:
        runner = engine._served.worker.runner
        pools = [jax.tree.map(lambda pool: pool * np.nan, runner.state.pools[0]), runner.state.pools[1]]
        runner.state = runner.state._replace(pools=pools)
        for lengths in ([19, 7, 12], [1, 1, 2]):
            run(engine, hybrid[1], random_prompts(lengths), 14)
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        assert run(engine, hybrid[1], random_prompts([19]))[1] == [0]


def test_rejected_drafts_reach_no_state_and_accepted_ones_reach_a_step_without_drafts(hybrid, script):  # noqa: F811
    folder, oracle = hybrid
    prompts = random_prompts([9, 14, 3, 6])
    with cpu_engine(folder, **CRAMPED, **NGRAM | {"speculative_max_batch_size": 2}) as engine:
        answers, _ = run(engine, oracle, prompts, 30)
        for wrong in ((), (2, 3, 7, 12, 16, 17, 18, 26)):
            engine.flush_cache()
            script((p, [id_ ^ (n in wrong) for n, id_ in enumerate(a)]) for p, a in zip(prompts, answers, strict=True))
            # Drafting pauses while three run, and the last rounds are cut short.
            results = engine.generate(None, [greedy(n) for n in (30, 29, 9, 5)], prompts, return_logprob=True)
            for prompt, result in zip(prompts, results, strict=True):
                assert_follows_oracle(oracle, prompt, result)
            assert results[0]["meta_info"]["spec_accept_length"] > 1.5
            # The snapshots that were taken within rounds.
            hits = run(engine, oracle, [p + a for p, a in zip(prompts[:2], answers, strict=False)])[1]
            assert min(hits) >= 32


def test_a_stop_leaves_no_snapshot_of_the_step_that_was_queued_past_it(hybrid):
    with cpu_engine(hybrid[0], **CRAMPED) as engine:
        [prompt] = random_prompts([10])
        [answer], _ = run(engine, hybrid[1], [prompt], 12)
        for count in (count for count in range(1, 12) if answer[count] not in answer[:count]):
            engine.flush_cache()
            engine.generate(None, greedy(30, stop_token_ids=[answer[count]]), prompt)
            assert run(engine, hybrid[1], [prompt + answer[:count] + [7, 8, 9]])[1] == [(10 + count) // 4 * 4]


@pytest.mark.parametrize(("family", "layout"), [("Qwen3_5Moe", (8, 4, 2)), ("Qwen3Next", (1,))], ids=str)
@pytest.mark.slow
@pytest.mark.ci_for(family=["Qwen3_5Moe"])
def test_its_own_draft_with_chunks_hits_preemption_and_sharding(family, layout, tmp_path):
    pair, groups = save_qwen_nextn(tmp_path, family), layout[-1]
    options = CRAMPED | {"max_running_requests": 4 * groups, "chunked_prefill_size": 8 * groups, "max_total_tokens": 72}
    with cpu_engine(tmp_path, speculative_algorithm="NEXTN", **options, **keywords(*layout)) as engine:
        run(engine, pair.target, random_prompts([21, 1, 22, 17, 9, 18, 19, 5]), 24)
        assert wait_until_idle(engine)["preemptions"] > 0
        for length in range(20, 25):  # A draft's pages depend on the token after them, which must cost no hit.
            prompt, more = random_prompts([length, 5], seed=length)
            run(engine, pair.target, [prompt])
            assert run(engine, pair.target, [prompt + more])[1][0] >= length - 4


@pytest.mark.parametrize(
    ("family", "form", "packs", "rules"),
    [
        ("Qwen3_5Moe", "FP8 by block", r"(?!.*in_proj_[ab]\.).*_proj(_qkv|_z)?", {}),
        ("Qwen3_5Moe", "GPTQ", r"mlp\.experts\..*_proj", {"dynamic": {"-:.*attn.*": {}, "-:.*shared_expert.*": {}}}),
        ("Qwen3Next", "GPTQ", r".*_proj(_qkvz|_ba)?", {"dynamic": {"lm_head": {}, "-:.*mtp.*": {}}}),
    ],
    ids=["FP8", "GPTQ of the routed experts", "GPTQ of everything"],
)
@pytest.mark.slow
def test_published_quantized_forms(family, form, packs, rules, tmp_path, monkeypatch):
    widths = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 64, "linear_value_head_dim": 8}
    oracle = derived.save(family, tmp_path / "floats", **widths, shared_expert_intermediate_size=64)
    monkeypatch.setattr(formats, "PROJECTION", re.compile(rf"model\..*layers\.\d+\.{packs}\.weight"))
    settings, pack = formats.FORMATS[form]
    weights = formats.write_quantized(tmp_path / "floats", tmp_path / "packed", settings | rules, lambda _, m: pack(m))
    replace_weights(tmp_path / "floats", {name: torch.tensor(weight).contiguous() for name, weight in weights.items()})
    oracle = type(oracle).from_pretrained(tmp_path / "floats", dtype=torch.float32)
    with cpu_engine(tmp_path / "packed", **CRAMPED) as engine:
        run(engine, oracle, random_prompts([21, 3]))
        first = engine.model.layers[0]
        assert first.mlp.gate_up.kind is not None
        assert (first.attention.inputs.kind is None) == (first.mlp.shared is not None) == ("experts" in packs)


def test_the_plan_counts_states_and_is_what_the_devices_hold(hybrid):
    options = CRAMPED | {"dtype": "float32", "max_mamba_cache_size": 11, **NGRAM, **keywords(2)}
    with cpu_engine(hybrid[0], **options) as engine:
        state = engine._served.worker.runner.state
        held = sum(
            pool.addressable_shards[0].data.nbytes for pool in jax.tree.leaves((state.pools, state.drafter_pools))
        )
        assert held == jaxserve.plan_memory(hybrid[0], H100, **options)["cache_bytes"]
        assert engine.get_server_info()["max_mamba_cache_size"] == 11 == len(state.pools[0][0]) - 1


@pytest.mark.slow
def test_states_limit_the_running_requests_and_a_number_that_cannot_fit_is_refused(tmp_path, tiny):
    (tmp_path / "config.json").write_text(json.dumps(QWEN_27B))
    usual, asked = (jaxserve.plan_memory(tmp_path, H100, max_running_requests=n) for n in (None, 64))
    assert 32 <= usual["max_running_requests"] < asked["max_running_requests"] == 64
    assert usual["max_total_tokens"] > asked["max_total_tokens"] > 32_768
    assert max(plan["weight_bytes"] + plan["cache_bytes"] for plan in (usual, asked)) <= 0.85 * H100
    refused = {
        r"max_running_requests is 256, but a request's recurrent state takes 154\.0 MB": {"max_running_requests": 256},
        r"max_mamba_cache_size is 500, but .* only 1\d\d fit": {"max_mamba_cache_size": 500},
        "max_mamba_cache_size is 4, but must be at least 8": {"max_mamba_cache_size": 4, "max_running_requests": 8},
    }
    for message, options in refused.items():
        with pytest.raises(jaxserve.InvalidArgumentError, match=message):
            jaxserve.plan_memory(tmp_path, H100, **options)
    with pytest.raises(jaxserve.InvalidArgumentError, match="needs a model with recurrent layers"):
        jaxserve.plan_memory(tiny[0], H100, max_mamba_cache_size=4)
    edit_json(tmp_path / "config.json", num_hidden_layers=3)
    with pytest.raises(jaxserve.CheckpointError, match="at least one full_attention"):
        jaxserve.plan_memory(tmp_path, H100)

"""Real weights: SmolLM2-135M-Instruct in float32."""

import json

import numpy as np
import pytest
import torch
import transformers

import jaxserve
from benchmarks.sidecar import serving
from jaxserve import generate as command
from jaxserve.client import Client
from tests.fixtures import (
    ALL_LOGPROBS,
    P_IDS,
    P_NEXT,
    SMOL_FLAGS,
    SMOL_OPTIONS,
    P,
    assert_follows_oracle,
    edit_json,
    greedy,
)
from tests.jobs.files import bodies, run

TEXTS = [
    "The capital of France is",
    "def fibonacci(n):\n    if n < 2:\n        return n\n",
    "Once upon a time, in a small village at the edge of a great forest, there lived",
    "Water boils at",
    "Dear committee, I am writing to apply for the position that you advertised last week. I have",
]


@pytest.mark.slow
@pytest.mark.every_bucket
def test_ids_and_logprobs_match_transformers_alone_and_under_preemption(smol, smol_folder):
    oracle = transformers.AutoModelForCausalLM.from_pretrained(smol_folder, dtype=torch.float32)
    prompts = transformers.AutoTokenizer.from_pretrained(smol_folder)(TEXTS).input_ids
    params = greedy(28, ignore_eos=True)
    before = smol.get_server_info()["preemptions"]
    together = smol.generate(TEXTS, params, **ALL_LOGPROBS)
    assert smol.get_server_info()["preemptions"] > before
    for text, prompt, result in zip(TEXTS, prompts, together, strict=True):
        assert_follows_oracle(oracle, prompt, result, 1e-3)
        assert_follows_oracle(oracle, prompt, smol.generate(text, params, **ALL_LOGPROBS), 1e-3)


def test_the_result_dict(smol):
    result = smol.generate(P, greedy(12), rid="mine")
    assert (result["text"], result["output_ids"]) == (" four, five, six, seven, eight, nine,", P_NEXT)
    meta = result["meta_info"]
    assert (meta["id"], meta["prompt_tokens"], meta["completion_tokens"]) == ("mine", 6, 12)
    assert meta["finish_reason"] == {"type": "length", "length": 12}
    assert meta["e2e_latency"] > 0
    assert smol.tokenizer_manager.tokenizer.decode(P_IDS) == P
    assert smol.tokenizer_manager.context_len == 128


def test_prompt_logprobs_survive_a_cache_hit(smol):
    for _ in range(2):
        entries = smol.generate(P, greedy(0), **ALL_LOGPROBS)["meta_info"]["input_token_logprobs"]
        assert entries[0] == (None, 537, None)
        assert [entry[1] for entry in entries] == P_IDS
        np.testing.assert_allclose(
            [entry[0] for entry in entries[1:]], [-3.918, -6.710, -1.041, -0.888, -0.319], atol=1e-3
        )


@pytest.mark.parametrize(
    ("params", "text", "count", "matched"),
    [
        ({"stop": "ive, s"}, " four, f", 5, "ive, s"),
        ({"stop": "ive, s", "no_stop_trim": True}, " four, five, s", 5, "ive, s"),
        ({"stop": ["ve", "fiv", "seven"]}, " four, ", 3, "fiv"),
        ({"stop": ",", "min_new_tokens": 3}, " four, five", 4, ","),
        ({"stop": "three"}, " four, five, six, seven, eight, nine,", 12, None),
        ({"stop": "nine, ten"}, " four, five, six, seven, eight, nine,", 12, None),
        ({"stop_token_ids": [2531]}, " four,", 3, 2531),
        ({"stop_token_ids": [2531], "no_stop_trim": True, "ignore_eos": True}, " four, five", 3, 2531),
    ],
)
@pytest.mark.quick_for(matched=["ive, s", 2531])
def test_stops(smol, params, text, count, matched):
    chunks = list(smol.generate(P, greedy(12, **params), stream=True))
    for result in (chunks[-1], smol.generate(P, greedy(12, **params))):
        assert (result["text"], result["output_ids"]) == (text, P_NEXT[:count])
        assert result["meta_info"]["finish_reason"].get("matched") == matched
    assert len(chunks) > 1
    assert all(text.startswith(chunk["text"]) and chunk["meta_info"]["finish_reason"] is None for chunk in chunks[:-1])


def test_extreme_sampling_values_are_greedy(smol):
    params = [
        {"temperature": 0},
        {"temperature": 1e-30},
        {"temperature": 1e-4},
        {"top_p": 1e-9},
        {"top_p": 1e-300},
        {"min_p": 1},
        {"top_k": 1},
    ]
    results = smol.generate([P] * len(params), [{**p, "max_new_tokens": 3} for p in params])
    assert [result["output_ids"] for result in results] == [P_NEXT[:3]] * len(params)


@pytest.mark.slow
def test_the_likeliest_token_is_drawn_at_its_probability(smol):
    results = smol.generate(P, {"n": 400, "max_new_tokens": 1, "seed": 0})
    assert abs(np.mean([result["output_ids"] == [1876] for result in results]) - 0.534) < 0.075  # Three deviations.


def test_raw_and_sampled_logprobs(smol):
    params = [{"temperature": 0.5, "max_new_tokens": 1, "logprobs_mode": mode} for mode in ("raw", "sampled")]
    results = smol.generate([P, P], params, return_logprob=True, token_ids_logprob=[1876])
    got = [result["meta_info"]["output_token_ids_logprobs"][0][0][0] for result in results]
    np.testing.assert_allclose(got, [-0.6269, -0.1765], atol=2e-4)


def test_chat_runs_to_the_end_token(smol):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    parts = [{"role": "user", "content": [{"type": "text", "text": "What is the capital of France?"}]}]
    first, second = smol.chat([question, parts], {"temperature": 0})
    assert first["text"] == second["text"] == "The capital of France is Paris."
    assert first["meta_info"]["finish_reason"] == {"type": "stop", "matched": 2}
    shown = smol.chat(question, {"temperature": 0, "skip_special_tokens": False, "no_stop_trim": True})
    assert shown["text"] == first["text"] + "<|im_end|>"


@pytest.mark.optimized
def test_every_end_token_is_honoured(smol_copy):
    edit_json(smol_copy / "generation_config.json", eos_token_id=[2, 2531])
    with jaxserve.Engine(smol_copy, **SMOL_OPTIONS) as engine:
        stopped, ignoring = engine.generate([P, P], [greedy(12), greedy(12, ignore_eos=True)])
    assert (stopped["text"], stopped["meta_info"]["finish_reason"]) == (" four,", {"type": "stop", "matched": 2531})
    assert ignoring["output_ids"] == P_NEXT


@pytest.mark.slow
@pytest.mark.optimized
def test_the_start_token_is_added_once_by_every_entry_point(smol_copy, tmp_path_factory, capsys):
    start = {"SpecialToken": {"id": "<|im_start|>", "type_id": 0}}
    text = {"Sequence": {"id": "A", "type_id": 0}}
    specials = {"<|im_start|>": {"id": "<|im_start|>", "ids": [1], "tokens": ["<|im_start|>"]}}
    processor = {
        "type": "TemplateProcessing",
        "single": [start, text],
        "pair": [start, text],
        "special_tokens": specials,
    }
    edit_json(smol_copy / "tokenizer.json", post_processor=processor)
    hi = [{"role": "user", "content": "Hi"}]

    def ids_of(result):
        return [entry[1] for entry in result["meta_info"]["input_token_logprobs"]]

    with jaxserve.Engine(smol_copy, **SMOL_OPTIONS) as engine:
        templated = engine.tokenizer.apply_chat_template(hi, tokenize=False, add_generation_prompt=True)
        for ids in (
            ids_of(engine.chat(hi, greedy(0), **ALL_LOGPROBS)),
            ids_of(engine.generate(templated, greedy(0), **ALL_LOGPROBS)),
        ):
            assert (len(ids), ids[:2]) == (31, [1, 9690])
        assert ids_of(engine.generate(P, greedy(0), **ALL_LOGPROBS)) == [1, *P_IDS]

        counts = [31, 31, 7]
        assert [result["meta_info"]["prompt_tokens"] for result in engine.encode([templated, P])] == counts[1:]
        rows = [{"messages": hi, **greedy(0)}, {"prompt": templated, **greedy(0)}, {"prompt": P, **greedy(0)}]
        written = bodies(run(engine, tmp_path_factory.mktemp("job"), rows)[1])
        assert [body["usage"]["prompt_tokens"] for body in written] == counts
        with serving(engine) as address, Client(address) as client:
            assert [client.generate(each, greedy(0))[0].finish.prompt_tokens for each in (hi, templated, P)] == counts
        [[after_p]] = engine.score("one, two,", [" three,"], [1876])
        assert after_p == pytest.approx(engine.score([1], [P_IDS], [1876])[0][0], rel=1e-4)
    command.main(["--model", str(smol_copy), *SMOL_FLAGS, "--prompt", "Hi", "--json", "--max-new-tokens", "0"])
    assert json.loads(capsys.readouterr().out)["meta_info"]["prompt_tokens"] == 31

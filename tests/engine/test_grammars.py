"""Structured output, reasoning, priorities and `score`."""

import json
import re

import jsonschema
import numpy as np
import pytest

import jaxserve
from tests.fixtures import (
    CRAMPED,
    P_NEXT,
    SMOL_OPTIONS,
    P,
    cpu_engine,
    greedy,
    oracle_logprobs,
    random_prompts,
    save_llama,
)
from tests.sharding.layouts import keywords

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", "dog"]}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
}


@pytest.mark.slow
def test_outputs_follow_their_schema_beside_a_free_request(smol):
    settings = [greedy(12), {"json_schema": PERSON, "max_new_tokens": 48, "seed": 0, "n": 20, "temperature": 0.8}]
    free, *results = smol.generate([P, "A person, as JSON:"], settings)
    finished = [result for result in results if result["meta_info"]["finish_reason"]["type"] == "stop"]
    assert free["output_ids"] == P_NEXT and len(finished) >= 18 and len({r["text"] for r in finished}) > 10
    for result in finished:
        jsonschema.validate(json.loads(result["text"]), PERSON)


@pytest.fixture(scope="module")
def babbler(tmp_path_factory, smol_folder):
    """Random weights behind SmolLM2's tokenizer, so only a grammar can give its output any form."""
    folder = tmp_path_factory.mktemp("babbler")
    save_llama(folder, vocab_size=49_160, num_hidden_layers=1)
    return folder, {"tokenizer_path": smol_folder, "skip_tokenizer_init": False, **CRAMPED}


GRAMMARS = [
    ({"regex": r"[a-c]{5}-\d{3}é"}, r"[a-c]{5}-\d{3}é"),
    ({"ebnf": 'root ::= ("yes" | "no") " " [0-9]'}, r"(yes|no) \d"),
    ({"json_schema": '{"enum": [[1, 2], null]}'}, r"\[1, 2\]|null"),
    (
        {"response_format": {"type": "json_schema", "json_schema": {"name": "b", "schema": {"type": "boolean"}}}},
        "true|false",
    ),
]


@pytest.mark.parametrize("more", [{}, {"speculative_algorithm": "NGRAM"} | keywords(2, 1, 2)], ids=["plain", "drafts"])
@pytest.mark.slow
def test_every_kind_of_grammar(babbler, more):
    settings = [grammar | {"seed": 1, "top_k": 5, "presence_penalty": 1} for grammar, _ in GRAMMARS]
    with cpu_engine(babbler[0], **babbler[1], **more) as engine:
        *results, free = engine.generate(["a b c d e f g h i j"] * 5, [*settings, greedy(20)])
        for result, (_, pattern) in zip(results, GRAMMARS, strict=True):
            assert re.fullmatch(pattern, result["text"])
        assert {bool(result["meta_info"].get("spec_verify_ct")) for result in (*results, free)} == {bool(more)}
        for grammar, message in (
            ({"regex": "(a"}, "regex does not compile"),
            ({"ebnf": "root ::= missing"}, "ebnf does not compile"),
            ({"json_schema": {"type": "colour"}}, "json_schema does not compile"),
            ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
            ({"json_schema": "{"}, "json_schema is not JSON"),
            ({"regex": "a", "ebnf": "b"}, "both given"),
            ({"regex": "a", "ignore_eos": True}, "ignore_eos has no use"),
            ({"response_format": {"type": "xml"}}, "response_format is"),
        ):
            with pytest.raises(jaxserve.InvalidArgumentError, match=message):
                engine.generate("a", grammar)


@pytest.mark.optimized
@pytest.mark.slow
def test_a_grammar_starts_after_the_reasoning(smol_folder):
    template = "{{ messages[0].content }}"
    prompt = [
        {"role": "user", "content": "<think>red</think>cat\n<think>blue</think>dog\n<think>green</think>cow\n<think>"}
    ]
    with jaxserve.Engine(smol_folder, **SMOL_OPTIONS, reasoning_parser="deepseek-r1", chat_template=template) as engine:
        result = engine.chat(prompt, greedy(12, regex="[0-9]{3}"))
    assert result["reasoning_content"].isalpha() and re.fullmatch("[0-9]{3}", result["content"])
    assert result["text"] == f"{result['reasoning_content']}</think>{result['content']}"


@pytest.mark.parametrize("layout", [{}, keywords(2, 1, 2)], ids=["one group", "two"])
@pytest.mark.slow
def test_a_higher_priority_does_not_wait_for_a_full_engine(tiny, layout, gate):
    prompts = random_prompts([4] * 12)
    with cpu_engine(tiny[0], max_running_requests=2, max_total_tokens=512, **layout) as engine:
        gate.close_after(5)
        job = engine.generate(None, greedy(40), prompts, priority=-1, stream=True)
        gate.wait_until_blocked()
        live = engine.generate(None, greedy(3), prompts[0], stream=True)
        gate.open()
        waited = list(live)[-1]["meta_info"]["e2e_latency"]
        chunks = {chunk["index"]: chunk for chunk in job}
        assert waited < min(chunk["meta_info"]["e2e_latency"] for chunk in chunks.values())
        last = {index: chunk["output_ids"] for index, chunk in chunks.items()}
        assert engine.get_server_info()["preemptions"] == 1
        assert [last[index] for index in range(12)] == [
            r["output_ids"] for r in engine.generate(None, greedy(40), prompts)
        ]


def test_score(tiny, engine):
    query, items, labels = [3, 4, 5], [[6], [7, 8, 9]], [11, 2, 150]
    want = np.exp([oracle_logprobs(tiny[1], query + item)[-1, labels] for item in items])
    np.testing.assert_allclose(engine.score(query, items, labels), want, rtol=1e-4)
    np.testing.assert_allclose(engine.score(query, items, labels, True), want / want.sum(1, keepdims=True), rtol=1e-4)
    np.testing.assert_allclose(engine.score(items[1], [query], labels, item_first=True), want[1:], rtol=1e-4)
    with pytest.raises(ValueError, match="label_token_ids"):
        engine.score(query, items, [160])
    for name in ("stream", "sampling_params", "top_logprobs_num"):
        with pytest.raises(ValueError, match=name):
            engine.score(query, items, labels, **{name: True})

"""Tiny encoders against transformers: packing, options, bad input and concurrency."""

import asyncio
import dataclasses
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers

from jaxserve.api.options import EngineOptions
from jaxserve.engine.encoder.intake import Sequences
from jaxserve.engine.encoder.runner import EncoderRunner, StepSizes
from jaxserve.engine.encoder.worker import EncoderWorker
from jaxserve.errors import EngineError, InvalidArgumentError, QueueFullError
from tests.encoders import TINY_BERT, WORDS, open_encoder, save_bert
from tests.fixtures import random_prompts
from tests.sidecar.harness import eventually

SMALL = {"chunked_prefill_size": 64, "max_running_requests": 4}
LENGTHS = [1, 32, 32, 5, 1, 1, 1, 1, 2, 31, 17, 20, 30, 9, 3, 28, 32, 4]
PROMPTS = random_prompts(LENGTHS, vocab_size=len(WORDS))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return folder, save_bert(folder)


@pytest.fixture(scope="module")
def encoder(bert):
    return open_encoder(bert[0], **SMALL)


def assert_means(oracle, prompts, results, types=None):
    assert len(results) == len(prompts)
    for index, (ids, result) in enumerate(zip(prompts, results, strict=True)):
        hidden = oracle(torch.tensor([ids]), token_type_ids=types and torch.tensor([types[index]])).last_hidden_state
        np.testing.assert_allclose(result["embedding"], hidden[0].mean(0).detach(), atol=1e-4, rtol=0)


def test_packed_steps_match_transformers(bert, encoder):
    types, rids = random_prompts(LENGTHS, 1, 3), [f"text {index}" for index in range(len(LENGTHS))]
    results = encoder.encode(input_ids=PROMPTS, token_type_ids=types, rid=rids)
    assert_means(bert[1], PROMPTS, results, types)
    assert [(r["meta_info"]["id"], r["meta_info"]["prompt_tokens"]) for r in results] == list(
        zip(rids, LENGTHS, strict=True)
    )
    assert type(json.loads(json.dumps(results))[0]["embedding"][0]) is float


@pytest.mark.parametrize("form", [np.array, torch.tensor, tuple, lambda rows: [np.uint8(rows[0]), tuple(rows[1])]])
def test_ids_come_in_any_container(bert, encoder, form):
    assert_means(bert[1], PROMPTS[1:3], encoder.encode(input_ids=form(PROMPTS[1:3])))


def test_one_item_gives_a_dict_and_none_an_empty_list(bert, encoder):
    assert_means(bert[1], [[2, 5, 6, 3]] * 2, [encoder.encode("a b"), encoder.encode(input_ids=np.array([2, 5, 6, 3]))])
    assert encoder.encode([]) == []


def test_a_classifier_with_several_labels_gives_a_list(tmp_path):
    oracle = save_bert(tmp_path, transformers.BertForSequenceClassification, num_labels=3)
    reranker, ids, types = open_encoder(tmp_path), [2, 5, 3, 6, 7, 3], [0, 0, 0, 1, 1, 1]
    want = oracle(torch.tensor([ids]), token_type_ids=torch.tensor([types])).logits[0].detach()
    for result in (reranker.rerank(("a", "b c")), reranker.rerank(input_ids=ids, token_type_ids=types)):
        np.testing.assert_allclose(result["score"], want, atol=1e-4, rtol=0)
    for prompt, message in (("a", "prompt is 'a'"), ([["a", "b"], ["a"]], "Item 1: prompt"), (["a"] * 3, "pair")):
        with pytest.raises(InvalidArgumentError, match=message):
            reranker.rerank(prompt)
    with pytest.raises(InvalidArgumentError, match="Call rerank"):
        reranker.encode("a")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "exactly one of prompt and input_ids"),
        ({"prompt": 3}, "prompt is 3"),
        ({"prompt": ["a", None]}, "Item 1: prompt is None"),
        ({"prompt": ["a", "\ud800"]}, "Item 1: prompt is not valid Unicode"),
        ({"prompt": ["a", "a " * 31], "truncate": False}, "Item 1: prompt has 33 tokens, but the limit is 32"),
        ({"prompt": "a", "token_type_ids": [0]}, "token_type_ids has no use with prompt"),
        ({"prompt": "a", "prompt_name": "query"}, "prompt_name"),
        ({"prompt": "a", "image_data": b"x"}, "image_data"),
        ({"prompt": "a", "trunkate": True}, "Did you mean 'truncate'"),
        ({"prompt": ["a", "b"], "rid": "x"}, "rid is 'x'"),
        ({"prompt": ["a", "b"], "rid": ["x", "x"]}, "Item 1: rid"),
        ({"input_ids": "abc"}, "input_ids is 'abc'"),
        ({"input_ids": []}, "^input_ids is empty"),
        ({"input_ids": [[1], []]}, "Item 1: input_ids is empty"),
        ({"input_ids": [[1], 2]}, "Item 1: input_ids is 2"),
        ({"input_ids": [[1], [1] * 33]}, "Item 1: input_ids has 33 tokens"),
        *(({"input_ids": [[5], [6, bad]]}, r"Item 1: input_ids\[1\]") for bad in (-1, 34, 2**32, 2.0, True, "1", [1])),
        ({"input_ids": np.array([[1], [2**32 + 1]])}, r"Item 1: input_ids\[0\]"),
        ({"input_ids": np.ones((2, 2))}, r"Item 0: input_ids\[0\]"),
        ({"input_ids": [[1], [1]], "token_type_ids": [[0], [3]]}, r"Item 1: token_type_ids\[0\]"),
        ({"input_ids": [[1], [1]], "token_type_ids": [[0], [0, 0]]}, "Item 1: token_type_ids has 2 entries"),
        ({"input_ids": [[1], [1]], "token_type_ids": [[0]]}, "token_type_ids has 1 lists"),
    ],
)
def test_bad_input_is_named_before_anything_runs(encoder, arguments, message):
    steps = encoder.info()["steps"]
    with pytest.raises(InvalidArgumentError, match=message):
        encoder.encode(**arguments)
    assert encoder.info()["steps"] == steps


def test_a_bad_item_late_in_a_long_call_is_named_and_spoils_no_later_call(bert, encoder):
    with pytest.raises(InvalidArgumentError, match=r"Item 600: input_ids\[1\]"):
        encoder.encode(input_ids=[[5]] * 600 + [[6, -1]])
    assert_means(bert[1], PROMPTS[:3], encoder.encode(input_ids=PROMPTS[:3]))


def test_an_embedding_model_does_not_rerank(encoder):
    with pytest.raises(InvalidArgumentError, match="rerank needs a cross-encoder"):
        encoder.rerank([["a", "b"]])


@pytest.mark.parametrize(
    "option",
    [
        *({name: 2} for name in ("tp_size", "page_size", "max_total_tokens", "random_seed", "context_length")),
        {"mem_fraction_static": 0.5},
        {"chat_template": "{{ messages }}"},
        {"disable_shared_experts_fusion": True},
        {"context_length": 33},
        {"chunked_prefill_size": 31},
        {"kernel_backend": "tuned"},
        {"dtype": "int8"},
        {"json_model_override_args": '{"rope_theta": 1}'},
    ],
    ids=str,
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(bert, option):
    with pytest.raises(InvalidArgumentError, match=next(iter(option))):
        open_encoder(bert[0], **option)


def test_dummy_weights_need_only_the_config(tmp_path):
    config = TINY_BERT | {"architectures": ["BertModel"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    options = {"json_model_override_args": {"hidden_size": 16, "intermediate_size": 16}, "dtype": "bfloat16"}
    encoder = open_encoder(tmp_path, load_format="dummy", skip_tokenizer_init=True, **options)
    embedding = encoder.encode(input_ids=[1, 2, 3])["embedding"]
    assert len(embedding) == 16 and np.std(embedding) > 0.1
    assert encoder.info()["dtype"] == "bfloat16" and encoder.tokenizer is None
    assert {spec.name for spec in dataclasses.fields(EngineOptions)} <= encoder.info().keys()
    with pytest.raises(InvalidArgumentError, match="skip_tokenizer_init"):
        encoder.encode("a")


def test_nothing_compiles_after_warmup_nor_in_a_second_start(bert, encoder, compilations):
    assert encoder.warmup()["programs"] == 2
    compilations.clear()
    second = open_encoder(bert[0], **SMALL)
    for each in (encoder, second):
        for count in (1, 2, len(PROMPTS)):
            assert_means(bert[1], PROMPTS[:count], each.encode(input_ids=PROMPTS[:count]))
    assert not compilations and second.info()["compilations"] == 0


def test_steps_are_dispatched_before_earlier_ones_are_read(encoder, monkeypatch):
    running, dispatch = [], EncoderRunner.dispatch
    monkeypatch.setattr(
        EncoderRunner, "dispatch", lambda *args: running.append(encoder.info()["running_requests"]) or dispatch(*args)
    )
    encoder.encode(input_ids=PROMPTS)
    assert len(running) > 4 and all(running[1:])


@pytest.mark.parametrize("count", [100, 300, 4096])
def test_large_calls_are_mostly_not_padding(count):
    lengths = np.random.default_rng(0).integers(16, 257, count)
    ids = np.ones(lengths.sum(), np.int32)
    steps = list(StepSizes(32768, 1024).steps(iter(Sequences(ids, ids, lengths, np.arange(count)).split(70))))
    assert [item for step in steps for item in step.sequences.dropped] == list(range(count))
    assert len(ids) / sum(step.bucket for step in steps) > (0.97 if count == 4096 else 0.7)


def test_a_text_that_overflows_fails_alone(bert, tmp_path):
    oracle = transformers.BertModel.from_pretrained(bert[0])
    oracle.embeddings.word_embeddings.weight.data[[0, 7]] = torch.inf  # 0 is also what steps are padded with.
    oracle.save_pretrained(shutil.copytree(bert[0], tmp_path / "model"))
    first, broken, last = open_encoder(tmp_path / "model", **SMALL).encode(input_ids=[[5, 6], [5, 7], [8]])
    assert broken["embedding"] is None and broken["meta_info"]["finish_reason"]["type"] == "abort"
    assert_means(oracle, [[5, 6], [8]], [first, last])


def test_concurrent_callers_get_their_own_results(bert):
    encoder, calls = open_encoder(bert[0], **SMALL), [PROMPTS[start:] for start in range(8)]
    with ThreadPoolExecutor(8) as threads:
        for prompts, results in zip(calls, threads.map(lambda ids: encoder.encode(input_ids=ids), calls), strict=True):
            assert_means(bert[1], prompts, results)
    assert encoder.info()["running_requests"] == encoder.info()["queued_requests"] == 0


def test_a_full_queue_refuses_and_shutdown_ends_a_waiting_call(bert, monkeypatch):
    encoder, dispatch = open_encoder(bert[0], max_queued_requests=2, **SMALL), EncoderRunner.dispatch
    arrived, released = threading.Event(), threading.Event()

    def held(*arguments):
        arrived.set()
        assert released.wait(30)
        return dispatch(*arguments)

    monkeypatch.setattr(EncoderRunner, "dispatch", held)
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(encoder.encode, ["a", "b"])
        assert arrived.wait(30)
        with pytest.raises(QueueFullError, match="max_queued_requests is 2"):
            encoder.encode("a")
        encoder.shutdown()
        released.set()
        for use in (waiting.result, encoder.warmup, lambda: encoder.model):
            with pytest.raises(EngineError, match="shut down"):
                use()
    assert encoder.info()["queued_requests"] == 0


def test_calls_share_steps_take_turns_and_can_be_cancelled(bert, encoder, monkeypatch):
    arrived, released, dispatch = threading.Event(), threading.Event(), EncoderRunner.dispatch
    monkeypatch.setattr(
        EncoderRunner, "dispatch", lambda *given: arrived.set() or (released.wait(30) and dispatch(*given))
    )
    small = [[5, index] for index in range(SMALL["max_running_requests"])]

    async def calls():
        big = asyncio.create_task(encoder.async_encode(input_ids=[[5, 6]] * 100_000))
        await asyncio.to_thread(arrived.wait)
        others = asyncio.gather(*(encoder.async_encode(input_ids=ids) for ids in small))
        while encoder.info()["queued_requests"] < 100_000 + len(small):
            await asyncio.sleep(0.01)
        released.set()
        results = await others
        assert not big.done()
        big.cancel()
        return results

    steps, sizes = encoder.info()["steps"], []
    monkeypatch.setattr(
        EncoderWorker,
        "_read",
        lambda self, queued, read=EncoderWorker._read: sizes.append(len(queued.parts)) or read(self, queued),
    )
    assert_means(bert[1], small, asyncio.run(calls()))
    eventually(lambda: not any(thread.name == "jaxserve-encoder" for thread in threading.enumerate()))
    assert max(sizes) == len(small) and encoder.info()["steps"] - steps < 5000
    assert encoder.info()["running_requests"] == encoder.info()["queued_requests"] == 0

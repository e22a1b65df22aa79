"""A server in this process, where a test can hold the engine still or choose the model."""

import json
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import transformers

import jaxserve
from benchmarks.sidecar import serving, through_sidecar
from jaxserve.client import Client, Completion, request
from jaxserve.engine.intake import Intake
from jaxserve.engine.requests.collector import Collector
from jaxserve.engine.step.runner import Runner
from jaxserve.v1 import sidecar_pb2 as pb
from tests.encoders import save_bert
from tests.fixtures import greedy, save_llama
from tests.sidecar.harness import ENDLESS, OPTIONS, eventually, health, refused

RUNNING = OPTIONS["max_running_requests"]


def held(engine):
    info = engine.get_server_info()
    return info["running_requests"] + info["queued_requests"]


def test_a_full_queue_refuses_calls_and_holds_back_streams(twin, gate):
    with serving(twin, max_queued_requests=2) as address, Client(address) as client, ThreadPoolExecutor(2) as pool:
        gate.close_after(0)
        first = pool.submit(client.generate, "a", greedy(2, n=RUNNING + 2))
        gate.wait_until_blocked()
        with refused("RESOURCE_EXHAUSTED", "--max-queued-requests is 2"):
            client.generate("a", greedy(2))
        many = pool.submit(list, client.generate_many([request("a", greedy(2))] * 30))
        time.sleep(0.3)
        assert held(twin) == RUNNING + 2
        gate.open()
        assert len(first.result()) == RUNNING + 2
        assert [len(outcome[0].output_ids) for _, outcome in many.result()] == [2] * 30


def test_a_stream_is_read_only_as_the_engine_makes_room(twin, gate):
    taken = []

    def source():
        for index in range(2000):
            taken.append(index)
            yield request([5] * 30_000, greedy(1))

    with serving(twin) as address, Client(address) as client:
        gate.close_after(0)
        call = client.inference.GenerateMany(source())
        eventually(lambda: held(twin) == 2 * RUNNING)
        time.sleep(1)
        assert held(twin) == 2 * RUNNING
        assert len(taken) < 1000  # The transport buffers a few megabytes.
        call.cancel()
        gate.open()
        eventually(lambda: not held(twin))


def test_a_request_that_is_not_streamed_is_reported_once(twin, monkeypatch):
    reports, report = [], Collector.progress
    monkeypatch.setattr(Collector, "progress", lambda *arguments: reports.append(1) or report(*arguments))
    with through_sidecar(twin) as generate:
        generate([[1, 2], [3], [4]], [30, 20, 10], temperature=0.6)
    assert len(reports) == 3


def test_an_abort_during_tokenizing_is_not_lost(twin, monkeypatch):
    entered, requests = threading.Event(), Intake.requests
    monkeypatch.setattr(Intake, "requests", lambda *given: entered.set() or time.sleep(0.3) or requests(*given))
    with serving(twin) as address, Client(address, timeout=20) as client, ThreadPoolExecutor(1) as pool:
        call = pool.submit(client.generate, "a", ENDLESS, rid="early")
        assert entered.wait(20)
        assert client.abort("early")
        assert call.result()[0].finish.reason == pb.FINISH_REASON_ABORT


@pytest.mark.slow
def test_grammars_and_reasoning(tmp_path, smol_folder):
    save_llama(tmp_path, vocab_size=49152, eos_token_id=2)
    options = {"tokenizer_path": str(smol_folder), "reasoning_parser": "deepseek-r1", **OPTIONS}
    with jaxserve.Engine(tmp_path, **options) as engine, serving(engine) as address, Client(address) as client:
        schema = {"enum": [{"a": 1}]}
        wrapped = {"type": "json_schema", "json_schema": {"name": "one", "schema": schema}}
        for grammar in ({"json_schema": schema}, {"response_format": wrapped}):
            assert json.loads(client.generate("a</think>", greedy(40, **grammar))[0].text) == {"a": 1}
        for grammar in ({"regex": "yes"}, {"ebnf": 'root ::= "yes"'}):
            assert client.generate("a</think>", greedy(9, **grammar))[0].text == "yes"
        with refused("INVALID_ARGUMENT", "regex"):
            client.generate("a", {"regex": "("})
        (file := tmp_path / "schema.json").write_text(json.dumps(schema))
        with socket.create_server(("127.0.0.1", 0)) as site:
            for place in (file.as_uri(), f"http://127.0.0.1:{site.getsockname()[1]}/schema.json"):
                with refused("INVALID_ARGUMENT", "does not compile"):
                    client.generate("a", {"json_schema": {"$ref": place}})
            assert not select.select([site], [], [], 0)[0]  # Nothing has connected.

        for role, start, part in (("user", "why?", "reasoning_content"), ("assistant", "so</think>", "content")):
            messages = [{"role": role, "content": start}]
            more = {"chat_template_kwargs": {"continue_final_message": role == "assistant"}}
            [got], want = (
                Completion.join(client.stream(messages, greedy(30), **more)),
                engine.chat(messages, greedy(30), **more),
            )
            assert (got.reasoning_content, got.content) == (want["reasoning_content"], want["content"])
            assert want[part]


def test_an_embedding_model_without_a_jobs_folder(tmp_path):
    save_bert(tmp_path, hidden_size=640, num_hidden_layers=1)
    with jaxserve.Engine(tmp_path, device="cpu") as engine, serving(engine) as address, Client(address) as client:
        texts = ["a b c", "d " * 40]
        got, want = client.embed(texts), engine.encode(texts)
        np.testing.assert_allclose([vector.values for vector in got], [r["embedding"] for r in want], atol=1e-5)
        assert [(vector.prompt_tokens, vector.truncated_tokens) for vector in got] == [(5, 0), (32, 10)]
        many = client.embed([[index % 30] for index in range(2048)])
        assert sum(vector.ByteSize() for vector in many) > 5_000_000
        np.testing.assert_allclose(many[-1].values, engine.encode(None, [2047 % 30])["embedding"], atol=1e-4)
        with refused("INVALID_ARGUMENT", "Item 1"):
            client.embed(texts, truncate=False)
        with refused("INVALID_ARGUMENT", "this is an encoder"):
            client.generate("a")
        with refused("FAILED_PRECONDITION", "--jobs-dir"):
            client.list_jobs()
        assert (client.model_info().generates, health(client, "jaxserve.v1.Jobs")) == (False, "NOT_SERVING")


def test_a_cross_encoder(tmp_path):
    save_bert(tmp_path, transformers.BertForSequenceClassification, num_labels=1)
    with jaxserve.Engine(tmp_path, device="cpu") as engine, serving(engine) as address, Client(address) as client:
        want = [[result["score"]] for result in engine.rerank([["a b", "c"], ["a b", "d e f"]])]
        np.testing.assert_allclose([score.values for score in client.rerank("a b", ["c", "d e f"])], want, atol=1e-6)
        with refused("INVALID_ARGUMENT", "passages is empty"):
            client.rerank("a", [])


@pytest.mark.slow
def test_pings_during_a_silent_minute_do_not_drop_the_call(twin, monkeypatch):
    pauses, dispatch = [60], Runner.dispatch
    monkeypatch.setattr(
        Runner, "dispatch", lambda *given: time.sleep(pauses.pop() if pauses else 0) or dispatch(*given)
    )
    pings = {"grpc.keepalive_time_ms": 10_000, "grpc.http2.max_pings_without_data": 0}
    with serving(twin) as address, Client(address, channel_options=pings) as client:
        assert len(client.generate("a", greedy(3))[0].output_ids) == 3
    assert not pauses

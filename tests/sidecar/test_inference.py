"""The Inference service of a real server process, against an engine in this one."""

import base64
import http.server
import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jaxserve.client import Client, Completion, request
from jaxserve.errors import InvalidArgumentError
from jaxserve.v1 import sidecar_pb2 as pb
from tests.fixtures import greedy
from tests.models.gemma import picture
from tests.sidecar.harness import CONTEXT, ENDLESS, assert_becomes_idle, counters, eventually, health, png, refused

QUESTION = [{"role": "user", "content": "why?"}]


def with_image(source):
    parts = [{"type": "image_url", "image_url": {"url": source}}, {"type": "text", "text": "what?"}]
    return [{"role": "user", "content": parts}]


def assert_same(completion, result):
    meta, finish = result["meta_info"], completion.finish
    assert (completion.text, completion.output_ids) == (result["text"], result["output_ids"])
    assert (finish.prompt_tokens, finish.completion_tokens) == (meta["prompt_tokens"], meta["completion_tokens"])
    assert pb.FinishReason.Name(finish.reason) == f"FINISH_REASON_{meta['finish_reason']['type'].upper()}"


def test_text_ids_and_chat_match_the_engine(client, twin):
    assert_same(client.generate("one, two", greedy(9))[0], twin.generate("one, two", greedy(9)))
    assert_same(client.generate(np.array([5, 6]), greedy(9))[0], twin.generate(None, greedy(9), [5, 6]))
    assert_same(client.generate(QUESTION, greedy(9))[0], twin.chat(QUESTION, greedy(9)))
    assert len(client.generate("a", {"ignore_eos": True})[0].output_ids) == 128


def test_sampling_parameters_arrive_unchanged(client, twin):
    params = {"max_new_tokens": 12, "n": 3, "seed": -5, "temperature": 0.7, "top_p": 0.9, "top_k": 40, "min_p": 0.01}
    params |= {"logit_bias": {"40": 2.5}, "repetition_penalty": 1.3, "frequency_penalty": 0.5, "min_new_tokens": 2}
    samples = client.generate("abc", params)
    for sample, result in zip(samples, twin.generate("abc", params), strict=True):
        assert_same(sample, result)
    assert len({tuple(sample.output_ids) for sample in samples}) == 3


def test_stops_say_what_matched(client):
    forced = greedy(9, logit_bias={40: 100})
    [by_text], [by_id] = (client.generate("a", forced | stop) for stop in ({"stop": "E E"}, {"stop_token_ids": [40]}))
    assert (by_text.finish.matched_text, by_text.output_ids, by_text.text) == ("E E", [40, 40], " ")
    assert (by_id.finish.matched_token_id, by_id.output_ids) == (40, [40])
    [by_pattern] = client.generate("a", forced | {"stop_regex": "(E ?){3}"})
    assert (by_pattern.finish.matched_text, by_pattern.text) == ("(E ?){3}", " E E E")


def test_a_stream_sends_deltas_that_join_to_the_whole(client, twin):
    params = {"max_new_tokens": 150, "n": 2, "seed": 1}
    options = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 3, "token_ids_logprob": [7, 9]}
    pieces = list(client.stream("hello", params, **options))
    assert len(pieces) > 10
    assert sorted(piece.sample for piece in pieces if piece.HasField("finish")) == [0, 1]
    for sample, result in zip(Completion.join(pieces), twin.generate("hello", params, **options), strict=True):
        assert_same(sample, result)
        assert not sample.input_logprobs[0].HasField("logprob")
        for side, got in (("input", sample.input_logprobs), ("output", sample.output_logprobs)):
            own, top, asked = (result["meta_info"][f"{side}_{kind}_logprobs"] for kind in ("token", "top", "token_ids"))
            assert [entry.token_id for entry in got] == [entry[1] for entry in own]
            assert [entry.top_ids[:] for entry in got[1:]] == [[entry[1] for entry in row] for row in top[1:]]
            np.testing.assert_allclose(
                [[entry.logprob, *entry.top_logprobs, *entry.token_ids_logprobs] for entry in got[1:]],
                [[entry[0] for entry in (a, *b, *c)] for a, b, c in zip(own[1:], top[1:], asked[1:], strict=True)],
                atol=1e-4,
            )


def test_images_of_six_megabytes_go_in(client, twin):
    data = png(picture(0, 1500, 1400), compress_level=0)
    assert len(data) > 6_000_000
    url = f"data:image/png;base64,{base64.b64encode(data).decode()}"
    assert_same(client.generate(with_image(url), greedy(8))[0], twin.chat(with_image(url), greedy(8)))
    prompt = "<start_of_image>what?"
    [first], [other] = (client.generate(prompt, greedy(8), image_data=[image]) for image in (data, png(picture(1))))
    assert_same(first, twin.generate(prompt, greedy(8), image_data=data))
    assert first.output_ids != other.output_ids


def test_a_client_cannot_make_the_server_read_a_path_or_fetch_a_url(client, twin, tmp_path):
    (path := tmp_path / "image.png").write_bytes(png(picture(0)))
    visits = []

    class Site(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            visits.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(path.read_bytes())

    with http.server.HTTPServer(("127.0.0.1", 0), Site) as site:
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{site.server_port}/image.png"
        for source in (str(path), path.as_uri(), url):
            with refused("INVALID_ARGUMENT", "only a local caller"):
                client.generate(with_image(source), greedy(1))
            with refused("INVALID_ARGUMENT", "only a local caller"):
                client.generate("<start_of_image>", greedy(1), image_data=[source])
            with refused("INVALID_ARGUMENT", "unknown format"):
                client.generate("<start_of_image>", greedy(1), image_data=[source.encode()])
            hidden = request(QUESTION, greedy(1))
            hidden.chat.messages[0].extra_json = json.dumps({"content": with_image(source)[0]["content"]})
            with refused("INVALID_ARGUMENT", "extra_json has content"):
                list(client.inference.Generate(hidden))
            job = client.submit_job(json.dumps({"messages": with_image(source), "max_tokens": 1}).encode())
            [(row, _)] = client.results(job.job_id, follow=True)
            assert "only a local caller" in row["error"]["message"]
        with refused("INVALID_ARGUMENT", "lora_path"):
            client.generate("a", greedy(1), lora_path=str(tmp_path))
        with refused("INVALID_ARGUMENT", "has chat_template"):
            client.generate(QUESTION, greedy(1), chat_template_kwargs={"chat_template": "{{ 1 }}"})
        assert not visits
        twin.chat(with_image(url), greedy(1))  # A local caller may, so the site does work.
        assert visits == ["/image.png"]
        site.shutdown()


@pytest.mark.parametrize(
    ("prompt", "params", "options", "words"),
    [
        ([1, 999], {}, {}, "input_ids[1]"),
        ([], {}, {}, "input_ids"),
        ([1] * (CONTEXT + 1), {}, {}, "32769 tokens"),
        ("a" * 4_000_001, {}, {}, "characters of text"),
        ("a", {"temperature": -1}, {}, "temperature"),
        ("a", {"n": 0}, {}, "n is 0"),
        ("a", {"n": 1025}, {}, "limit is 1,024"),
        ("a", {"stop": ["x"] * 65}, {}, "65 stop strings"),
        ("a", {"stop": "x" * 1025}, {}, "characters in a stop string"),
        ("a", {"regex": "x" * 300_000}, {}, "bytes of regex"),
        ("a", {"json_schema": {"title": "x" * 300_000}}, {}, "bytes of json_schema"),
        ("a", {"logprobs_mode": "raw"}, {}, "no effect"),
        ("a", {}, {"image_data": [b"x"] * 33}, "33 images"),
        ("a", {}, {"rid": "x" * 257}, "request_id"),
        ("a", {}, {"return_routed_experts": True}, "dense"),
        ("a", {}, {"return_logprob": True, "token_ids_logprob": [1] * 4097}, "logprobs.token_ids"),
        (QUESTION, {}, {"image_data": [b"x"]}, "in its parts"),
        (QUESTION, {}, {"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools has no effect"),
        ([{"content": "a"}], {}, {}, "no role"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_bad_requests_are_refused_by_name(client, prompt, params, options, words):
    with refused("INVALID_ARGUMENT", words):
        client.generate(prompt, params, **options)


def test_messages_that_the_client_would_not_build(client):
    def send(message):
        return list(client.inference.Generate(message))

    with refused("INVALID_ARGUMENT", "no input"):
        send(pb.GenerateRequest())
    for text in ("{", "[" * 100_000):
        with refused("INVALID_ARGUMENT", "tools_json is not JSON"):
            send(pb.GenerateRequest(chat=pb.Chat(tools_json=text)))
    with refused("RESOURCE_EXHAUSTED", "larger than max"):
        send(pb.GenerateRequest(prompt="a" * (65 << 20)))
    newer = request("a", greedy(1))
    newer.sampling_params.MergeFromString(b"\x98\x06\x01")  # Field 99.
    with refused("UNIMPLEMENTED", "does not know"):
        send(newer)
    assert next(client.generate_many([newer]))[1].code == 12


def test_many_requests_fail_one_by_one(client, twin):
    prompts = [[index + 1, 7] for index in range(40)]
    requests = [request(prompt, {"max_new_tokens": 5, "seed": 3, "n": 2}) for prompt in prompts]
    requests[3], requests[20] = request([999]), request("a", {"n": 5000})
    requests[5].stream = True
    outcomes = list(client.generate_many(requests))
    assert sorted(item for item, _ in outcomes) == list(range(40))
    for item, outcome in outcomes:
        if item in (3, 20):
            assert (outcome.code, {3: "input_ids[0]", 20: "5,000 samples"}[item] in outcome.message) == (3, True)
            continue
        results = twin.generate(None, {"max_new_tokens": 5, "seed": 3, "n": 2}, prompts[item])
        assert [sample.output_ids for sample in outcome] == [result["output_ids"] for result in results]


def test_a_failing_source_of_requests_loses_no_result(client):
    outcomes = client.generate_many([request("a", greedy(2)), "b"])
    assert next(outcomes)[0] == 0
    with pytest.raises(InvalidArgumentError, match="got a str"):
        next(outcomes)


@pytest.mark.parametrize("how", ["stream", "silent", "many", "deadline", "disconnect"])
def test_a_call_that_ends_early_frees_its_pages(server, client, how):
    message = request("abc", ENDLESS | {"n": 2})
    message.stream = how == "stream"
    with Client(server.address, channel_options={"grpc.use_local_subchannel_pool": 1}) as own:
        if how == "many":
            call = own.inference.GenerateMany(iter([message] * 40))
        else:
            call = own.inference.Generate(message, timeout=1 if how == "deadline" else None)
        eventually(lambda: counters(client)["pages_in_use"])
        if how == "deadline":
            with refused("DEADLINE_EXCEEDED"):
                list(call)
        elif how == "disconnect":
            own.close()
        else:
            call.cancel()
        assert_becomes_idle(client)
    eventually(lambda: server.metric("jaxserve_live_requests") == 0)


def test_abort_returns_the_output_so_far(client):
    stream = client.stream("abc", ENDLESS, rid="mine")
    pieces = [next(stream)]
    with refused("ALREADY_EXISTS", "'mine'"):
        client.generate("a", rid="mine")
    assert client.abort("mine")
    [sample] = Completion.join([*pieces, *stream])
    assert sample.finish.reason == pb.FINISH_REASON_ABORT
    assert len(sample.output_ids) == sample.finish.completion_tokens > 0
    assert not client.abort("mine")

    with ThreadPoolExecutor(1) as pool:
        silent = pool.submit(client.generate, "abc", ENDLESS, rid="mine")
        eventually(lambda: client.abort("mine"))
        assert silent.result()[0].finish.reason == pb.FINISH_REASON_ABORT


def test_a_decoder_embeds_but_does_not_rerank(client, twin):
    got, want = client.embed(["abc", "de"]), twin.encode(["abc", "de"])
    np.testing.assert_allclose([vector.values for vector in got], [result["embedding"] for result in want], atol=1e-5)
    cut = np.array(want[0]["embedding"][:8])
    np.testing.assert_allclose(client.embed("abc", dimensions=8)[0].values, cut / np.linalg.norm(cut), atol=1e-5)
    with refused("INVALID_ARGUMENT", "cross-encoder"):
        client.rerank("a", ["b"])
    with refused("INVALID_ARGUMENT", "2,049 inputs"):
        client.embed(["a"] * 2049)


def test_a_cancelled_embedding_stops(client):
    before = counters(client)["steps"]
    rows = np.random.default_rng(0).integers(0, 150, (2000, 500)).tolist()
    call = client.inference.Embed(pb.EmbedRequest(input_ids=[pb.TokenIds(ids=row) for row in rows]))
    eventually(lambda: counters(client)["steps"] > before)
    call.cancel()
    assert_becomes_idle(client)


def test_model_info_and_metrics(server, client):
    info = client.model_info()
    assert (info.dtype, info.context_length, info.generates, info.has_chat_template) == ("float32", CONTEXT, True, True)
    assert (info.limits["n"], info.limits["max_message_bytes"]) == (1024, 64 << 20)
    assert server.address.startswith("127.0.0.1:")
    assert {health(client, name) for name in ("", "jaxserve.v1.Inference", "jaxserve.v1.Jobs")} == {"SERVING"}

    def read():
        calls = [server.metric("jaxserve_calls_total", method="Generate", code=c) for c in ("OK", "INVALID_ARGUMENT")]
        return np.array([*calls, server.metric("jaxserve_tokens_total", kind="completion")])

    before = read()
    client.generate("a", greedy(7))
    with refused("INVALID_ARGUMENT"):
        client.generate([999])
    assert (read() - before).tolist() == [1, 1, 7]
    assert server.metric("jaxserve_pages_total") == counters(client)["pages_total"]


@pytest.mark.grpcurl
def test_grpcurl_lists_checks_health_and_generates(server, twin):
    def grpcurl(*arguments, data=None):
        command = ["grpcurl", "-plaintext", *(["-d", json.dumps(data)] if data else []), server.address, *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert {"jaxserve.v1.Inference", "jaxserve.v1.Jobs", "grpc.health.v1.Health"} <= set(grpcurl("list").split())
    assert json.loads(grpcurl("grpc.health.v1.Health/Check")) == {"status": "SERVING"}
    reply = grpcurl("jaxserve.v1.Inference/Generate", data={"prompt": "one", "sampling_params": greedy(5)})
    assert json.loads(reply)["text"] == twin.generate("one", greedy(5))["text"]

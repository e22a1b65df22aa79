"""Many clients, clients that leave or stop reading, harmful requests, and the end of the process."""

import asyncio
import base64
import collections
import contextlib
import functools
import json
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import httpx2
import psutil
import pytest
import trustme
from PIL import Image

from benchmarks import serve
from benchmarks.serve import serving
from jaxserve.client import Client, request
from jaxserve.service import room
from tests.serve.harness import ENDLESS, KEY, OPTIONS, Server, error_of
from tests.serve.test_batches import ended, rows_of, submit
from tests.sidecar.harness import eventually, png, refused
from tests.text.test_schemas import chain

RUNNING = OPTIONS["max_running_requests"]


def post_and_never_read(url, body, key=""):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", httpx2.URL(url).port))
    data = json.dumps(body).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {key}\r\n"
    connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
    return connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_request(web, stream):
    with post_and_never_read(web.url, {"prompt": "a", "n": 3, "stream": stream, **ENDLESS}, KEY):
        eventually(lambda: web.info()["running_requests"] == 3)
    web.assert_becomes_idle()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("over", ["http", "grpc"])
def test_a_request_is_aborted_by_its_id(web, stream, over):
    params = {"max_new_tokens": ENDLESS["max_tokens"], "ignore_eos": True}
    body = {"text": ["a", "b"], "rid": ["one", "two"], "sampling_params": params, "stream": stream}
    with ThreadPoolExecutor(1) as pool, Client(web.grpc_address, token=KEY) as client:

        def abort(rid):
            return (
                client.abort(rid)
                if over == "grpc"
                else web.http.post("/abort_request", json={"rid": rid}).json()["found"]
            )

        running = pool.submit(web.http.post, "/generate", json=body)
        eventually(lambda: web.info()["running_requests"] == 2)
        assert "running request" in error_of(web.http.post("/generate", json={"text": "a", "rid": "two"}), 400)
        assert [abort(rid) for rid in ("other", "one", "two")] == [False, True, True]
        assert running.result().text.count('"cancelled"') == 2
        web.assert_becomes_idle()
        assert not abort("one")


@pytest.mark.parametrize(("body", "cause"), [({}, "rid"), ({"rid": ["a"]}, "rid"), ({"abort_all": True}, "abort_all")])
def test_an_abort_names_one_request(web, body, cause):
    assert cause in error_of(web.http.post("/abort_request", json=body), 400)


def test_a_full_queue_says_when_to_come_back(caller, gate):
    with serving(caller, max_queued_requests=2) as url, ThreadPoolExecutor(1) as pool:
        post = functools.partial(httpx2.post, f"{url}/v1/completions", timeout=120)
        gate.close_after(0)
        first = pool.submit(post, json={"prompt": "a", "max_tokens": 1, "n": RUNNING + 2})
        gate.wait_until_blocked()
        assert "--max-queued-requests is 2" in error_of(turned_away := post(json={"prompt": "a"}), 429)
        gate.open()
        assert int(turned_away.headers["Retry-After"]) > 0 and len(first.result().json()["choices"]) == RUNNING + 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.slow
def test_a_stalled_reader_is_dropped_when_others_need_its_room(caller, stream, monkeypatch):
    monkeypatch.setattr(room, "STALL_SECONDS", 0.3)
    long = {"prompt": "a" * 400, "echo": True, "logprobs": 100, "max_tokens": 1, "n": RUNNING + 2, "stream": stream}
    with serving(caller, max_queued_requests=2) as url, post_and_never_read(url, long) as stalled:
        stalled.recv(1, socket.MSG_PEEK)
        post = functools.partial(
            httpx2.post, f"{url}/v1/completions", json={"prompt": "a", "max_tokens": 1}, timeout=120
        )
        eventually(lambda: post().status_code == 200)
        assert 'code="499"' in httpx2.get(f"{url}/metrics").text


def test_a_stalled_sidecar_reader_is_dropped_too(caller, monkeypatch):
    from benchmarks.sidecar import serving

    monkeypatch.setattr(room, "STALL_SECONDS", 0.3)
    small_window = {"grpc.http2.bdp_probe": 0, "grpc.use_local_subchannel_pool": 1}
    with serving(caller, max_queued_requests=2) as address, Client(address, channel_options=small_window) as stalled:
        options = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 100}
        call = stalled.inference.Generate(request("a" * 200, {"max_new_tokens": 1, "n": RUNNING + 2}, **options))
        next(call)
        time.sleep(0.2)
        with Client(address) as client:
            assert client.generate("a", {"max_new_tokens": 1})


@pytest.mark.slow
def test_the_benchmark_streams_its_workload(caller):
    (_, direct, streamed, _), (_, own, served, _) = serve.measure(caller, 256, runs=1, shrink=64)
    assert min(direct, streamed, own, served) > 0


@pytest.mark.slow
def test_five_hundred_clients_leave_nothing_behind(web):
    async def visit(session, index):
        body = {"prompt": f"client {index}", "stream": index % 2 == 0, **ENDLESS}
        if index % 3:
            async with session.post("/v1/completions", json=body | {"max_tokens": 8}) as response:
                return (await response.text()).count('"length"')
        with contextlib.suppress(TimeoutError):  # Some leave while they wait, and some while they run.
            async with asyncio.timeout(index / 500), session.post("/v1/completions", json=body) as response:
                await response.read()
        return "left"

    async def crowd():
        own = {"headers": {"Authorization": f"Bearer {KEY}"}, "connector": aiohttp.TCPConnector(limit=0)}
        async with aiohttp.ClientSession(web.url, **own) as session:
            return collections.Counter(await asyncio.gather(*(visit(session, index) for index in range(500))))

    process, sizes = psutil.Process(web.process.pid), []
    files = process.num_fds()
    for _ in range(5):
        assert asyncio.run(crowd()) == {1: 333, "left": 167}
        web.assert_becomes_idle()
        eventually(lambda: process.num_fds() <= files + 1 and web.metric("jaxserve_open_calls") == 1)
        time.sleep(1.5)  # An idle engine gives freed memory back after a second.
        sizes.append(process.memory_info().rss)
    assert sizes[-1] - sizes[1] < 10e6, sizes


@pytest.mark.slow
def test_harmful_requests_are_refused_in_seconds_and_in_little_memory_by_every_way_in(web):
    image = base64.b64encode(png(Image.new("1", (8000, 8000)))).decode()
    rows = [
        ("too long a chain", "a", {"json_schema": chain(4000)}, {}),
        ("optional parts", "a", {"regex": "a?" * 30_000}, {}),
        ("only text", "a", {}, {"image_data": [image] * 2}),
        ("pixels or more", "a", {}, {"image_data": [image] * 32}),
        ("logprobs, 2,064 for each", "a" * 4000, {"n": 16}, {"logprobs": 128, "echo": True}),
    ]
    process, bodies = psutil.Process(web.process.pid), []
    before, peaks = process.memory_info().rss, []
    with Client(web.grpc_address, token=KEY) as client, ThreadPoolExecutor(1) as watcher:
        watching = watcher.submit(
            eventually, lambda: peaks.append(process.memory_info().rss) or len(bodies) > len(rows)
        )
        try:
            for words, prompt, params, more in rows:
                started = time.monotonic()
                bodies.append({"prompt": prompt, **params, **more})
                assert words in error_of(web.http.post("/v1/completions", json=bodies[-1]), 400)
                scores = {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 128}
                with refused("INVALID_ARGUMENT", words):
                    client.generate(prompt, params, **scores if "echo" in more else more)
                assert time.monotonic() - started < 10
            batch = ended(web.sdk, submit(web.sdk, "\n".join(map(json.dumps, bodies)).encode()))
        finally:
            bodies += [None] * (len(rows) + 1)
        watching.result()
    messages = {int(row["custom_id"]): row["error"]["message"] for row in rows_of(web.sdk, batch.error_file_id)}
    assert all(words in messages[line] for line, (words, *_) in enumerate(rows, 1))
    assert max(peaks) - before < 60e6  # One of the images, decoded, is 256 MB.


@pytest.mark.slow
def test_tls_and_a_drain(caller_folder, tmp_path):
    authority, trusted = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusted)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "pem")
    flags = [f"--tls-key={pem}", f"--tls-cert={pem}", "--drain-seconds=3", "--warmup"]
    with Server(caller_folder, tmp_path, *flags, verify=trusted) as server, ThreadPoolExecutor(3) as pool:
        assert "still loading" in error_of(server.http.get("/health"), 503)
        post = functools.partial(server.ready().http.post, "/v1/completions")
        endless = {"prompt": "a", "n": 64, **ENDLESS}
        whole, streamed = (pool.submit(post, json=endless | {"stream": stream}) for stream in (False, True))
        eventually(lambda: server.metric("jaxserve_live_requests") == 128)
        with server.http.stream(
            "POST", "/v1/completions", json=endless | {"n": 1, "max_tokens": 50, "stream": True}
        ) as short:
            server.process.terminate()
            signalled = time.monotonic()
            eventually(lambda: server.http.get("/health").status_code == 503)
            assert "shutting down" in error_of(post(json={"prompt": "a"}), 503)
            assert short.read().endswith(b"data: [DONE]\n\n")
        assert "shutting down" in error_of(whole.result(), 503)
        assert "shutting down" in json.loads(streamed.result().text.rpartition("data: ")[2])["error"]["message"]
        assert server.process.wait(30) == 0 and time.monotonic() - signalled < 3 + 6
        assert "Traceback" not in server.log()

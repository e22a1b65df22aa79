"""Who may call, what they may name, and how errors look."""

import json
import select
import socket

import grpc
import httpx2
import jax
import pytest

import jaxserve
from benchmarks.serve import serving
from jaxserve.client import Client
from jaxserve.serve.options import HttpOptions
from jaxserve.v1 import sidecar_pb2 as pb
from tests.serve.harness import ADMIN_KEY, HELLO, KEY, error_of, save_caller

ADMIN = {"Authorization": f"Bearer {ADMIN_KEY}"}
PROMPT = {"prompt": "abc", "max_tokens": 1, "logprobs": 0, "temperature": 0}


def test_everything_but_health_needs_the_key(web):
    for key in ("", f"Bearer {KEY[:-1]}", f"Basic {KEY}", "Bearer \xe9".encode("latin-1")):
        assert web.http.get("/health", headers={"Authorization": key}).status_code == 200
        for path in ("/v1/models", "/metrics", "/v1/files", "/get_server_info", "/nowhere"):
            assert "API key" in error_of(web.http.get(path, headers={"Authorization": key}), 401)
    assert KEY not in web.http.get("/get_server_info", headers=ADMIN).text


def test_a_web_page_cannot_call(web, caller):
    for origin in ("https://example.com", "null", web.url):
        assert "--allowed-origins" in error_of(web.http.post("/v1/completions", headers={"Origin": origin}), 403)
    for host in ("example.com", "localhost.example.com:30000", "127.0.0.1.example.com"):
        assert "--allowed-hosts" in error_of(web.http.get("/v1/models", headers={"Host": host}), 403)
    for host in ("LOCALHOST:1", "[::1]:30000", "127.0.0.1"):
        assert web.http.get("/v1/models", headers={"Host": host}).status_code == 200

    with serving(caller, allowed_hosts=["llm.internal"], allowed_origins=["https://example.com"]) as url:
        own = {"Host": "llm.internal", "Origin": "https://example.com"}
        assert httpx2.get(f"{url}/v1/models", headers=own).headers["Access-Control-Allow-Origin"] == own["Origin"]
        assert httpx2.options(f"{url}/v1/models", headers=own | {"Access-Control-Request-Method": "GET"}).is_success
        error_of(httpx2.get(f"{url}/v1/models", headers=own | {"Origin": "https://example.org"}), 403)
        assert "--admin-api-key" in error_of(httpx2.post(f"{url}/flush_cache"), 403)
        assert "--jobs-dir" in error_of(httpx2.get(f"{url}/v1/batches"), 403)


def test_off_loopback_it_needs_a_key_or_plain_words(monkeypatch):
    for host in ("0.0.0.0", "::", "127.example.com"):
        with pytest.raises(jaxserve.InvalidArgumentError, match="--allow-anyone-without-a-key"):
            HttpOptions(host=host).keys()
    assert HttpOptions(host="0.0.0.0", allow_anyone_without_a_key=True).keys() == (None, None)
    monkeypatch.setenv("JAXSERVE_TOKEN", "a")
    assert HttpOptions(host="0.0.0.0", admin_api_key="b").keys() == ("a", "b")
    with pytest.raises(jaxserve.InvalidArgumentError, match="equals the API key"):
        HttpOptions(admin_api_key="a").keys()


def test_no_path_or_url_is_read_for_a_client(web, caller_folder):
    with socket.create_server(("127.0.0.1", 0)) as site:
        for source in (f"http://127.0.0.1:{site.getsockname()[1]}/a.png", str(caller_folder / "config.json")):
            chat = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": source}}]}]
            items = [{"role": "user", "content": [{"type": "input_image", "image_url": source}]}]
            bodies = {"/v1/chat/completions": {"messages": chat}, "/v1/responses": {"input": items}}
            bodies |= {
                "/generate": {"text": "a", "image_data": source},
                "/v1/completions": PROMPT | {"image_data": source},
            }
            for path, body in bodies.items():
                assert "only a local caller" in error_of(web.http.post(path, json=body), 400)
        assert not select.select([site], [], [], 0)[0]
    body = {"messages": HELLO, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}
    assert "only a local caller" in error_of(web.http.post("/v1/chat/completions", json=body), 400)


@pytest.mark.parametrize(
    ("path", "content", "status", "words"),
    [
        ("/v1/completions", b"{", 400, "not JSON"),
        ("/v1/completions", b"[]", 400, "a JSON object"),
        ("/v1/completions", b"[" * 100_000, 400, "nested too deeply"),
        ("/v1/completions", b'{"prompt": "\\ud800"}', 400, "surrogate"),
        ("/v1/completions", b'{"prompt": "a", "temprature": 0, "stream": true}', 400, "Did you mean 'temperature'"),
        ("/v1/completions", b'{"prompt": "a", "top_p": NaN}', 400, "top_p"),
        ("/v1/completions", json.dumps({"prompt": "a" * 9000, "stream": True}).encode(), 400, "9000 tokens"),
        ("/v1/rerank", b'{"query": "a", "documents": ["b"]}', 400, "cross-encoder"),
        ("/generate", b'{"text": "a", "sampling_params": {"n": 2000}}', 400, "the limit is 1,024"),
        ("/chat/completions", b"{}", 404, "start with /v1"),
        ("/v1/models", b"{}", 405, "Not Allowed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors_have_openais_shape(web, path, content, status, words):
    assert words in error_of(web.http.post(path, content=content), status)


def test_a_body_is_limited_whether_or_not_it_states_its_length(caller):
    with serving(caller, max_message_bytes=2 << 20) as url:
        for content in (b" " * (3 << 20), iter([b" " * (1 << 20)] * 3)):
            assert "--max-message-bytes" in error_of(httpx2.post(f"{url}/v1/completions", content=content), 413)
        saved_by_notepad = json.dumps(PROMPT).encode("utf-8-sig")
        assert httpx2.post(f"{url}/v1/completions", content=saved_by_notepad, timeout=120).is_success


def test_admin_routes_and_their_twins(web, caller, caller_folder, tmp_path):
    def answer(model="tiny"):
        body = web.http.post("/v1/completions", json=PROMPT | {"model": model}).json()
        return body["model"], round(body["choices"][0]["logprobs"]["token_logprobs"][0], 4)

    adapter = jax.tree.map(lambda array: array + 0.1, jaxserve.init_lora(caller.model, 2))
    jaxserve.save_lora(adapter, tmp_path / "adapter")
    save_caller(tmp_path / "other", seed=1)
    lora, before = {"lora_name": "mine", "lora_path": str(tmp_path / "adapter")}, answer()
    assert "admin key" in error_of(web.http.post("/load_lora_adapter", json=lora), 401)
    assert web.http.post("/load_lora_adapter", json=lora, headers=ADMIN).json()["loaded_adapters"] == ["mine"]
    assert [model.id for model in web.sdk.models.list()] == ["tiny", "mine"]
    assert answer("tiny:mine") == answer("mine") != ("mine", before[1]) and answer() == before
    assert "tiny, mine, tiny:mine" in error_of(web.http.post("/v1/completions", json=PROMPT | {"model": "mien"}), 400)

    missing = web.http.post("/update_weights_from_disk", json={"model_path": str(tmp_path)}, headers=ADMIN)
    assert "config.json" in error_of(missing, 400)
    update = {"model_path": str(tmp_path / "other"), "weight_version": "second"}
    assert web.http.post("/update_weights_from_disk", json=update, headers=ADMIN).json()["success"]
    assert answer() != before and web.http.get("/flush_cache", headers=ADMIN).is_success

    with Client(web.grpc_address, token=KEY) as client:
        with pytest.raises(grpc.RpcError, match="admin key"):
            client.admin.FlushCache(pb.FlushCacheRequest(), metadata=[("authorization", f"Bearer {KEY}")])
        as_admin = {"metadata": [("authorization", f"Bearer {ADMIN_KEY}")]}
        assert not client.admin.UnloadLoraAdapter(
            pb.UnloadLoraAdapterRequest(lora_name="mine"), **as_admin
        ).lora_adapters
        back = pb.UpdateWeightsFromDiskRequest(model_path=str(caller_folder), weight_version="first", pause=True)
        assert client.admin.UpdateWeightsFromDisk(back, **as_admin).weight_version == "first"
    assert answer("any") == before

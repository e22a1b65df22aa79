"""Downloads, against a small hub on loopback."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest

import jaxserve
from jaxserve.checkpoint.open import open_source
from tests.checkpoint.test_gguf import saved, types
from tests.fixtures import cpu_engine

FIRST, SECOND = "a" * 40, "b" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, parts = self.server, self.path.split("?")[0].strip("/").split("/")
        listing = parts[0] == "api"
        repo, revision = ("/".join(parts[2:4]), parts[-1]) if listing else ("/".join(parts[:2]), parts[3])
        kind = "list" if listing else "range" if self.headers["Range"] else f"{self.command} {parts[-1]}"
        if hub.failures.get(kind):
            return self.reply(hub.failures[kind].pop(), {})
        if repo not in ("org/open", "org/gated"):
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        if repo == "org/gated" and self.headers["Authorization"] != "Bearer secret":
            return self.reply(403, {"X-Error-Code": "GatedRepo"})
        if (commit := hub.main if revision == "main" else revision) not in (FIRST, SECOND):
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if listing:
            return self.reply(
                200,
                {},
                json.dumps(
                    {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in hub.files]}
                ).encode(),
            )
        body = hub.files[file := "/".join(parts[4:])]
        if part := self.headers["Range"]:
            first, last = map(int, part.removeprefix("bytes=").split("-"))
            return self.reply(206, {}, body[first : last + 1])
        if self.command == "GET":
            hub.downloads.append((commit, file))
            hub.main = hub.main_after_a_download
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(body).hexdigest()}"'}, body)

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.files = {file.name: file.read_bytes() for file in tiny[0].iterdir()} | {
        "pytorch_model.bin": b"x",
        "other.safetensors": b"x",
    }
    server.downloads, server.main, server.main_after_a_download = [], FIRST, FIRST
    server.failures = {}
    endpoint, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", "wrong")
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield server
    server.shutdown()
    server.server_close()


def test_only_the_needed_files_come_and_all_from_one_commit(hub):
    hub.main_after_a_download = SECOND
    with cpu_engine("org/open") as engine:
        assert engine.get_server_info()["commit"] == FIRST
    assert hub.downloads == [(FIRST, name) for name in ("config.json", "generation_config.json", "model.safetensors")]


def test_a_new_process_downloads(hub, tmp_path):
    """It has imported none of the hub client's modules, which load on demand."""
    settings = {"HF_ENDPOINT": huggingface_hub.constants.ENDPOINT, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
    program = "from jaxserve.checkpoint.io.source import HubSource; HubSource('org/open', None, 'config.json')"
    subprocess.run([sys.executable, "-c", program], env=os.environ | settings, check=True)
    assert hub.downloads == [(FIRST, "config.json")]


def test_a_cached_model_loads_with_no_network(hub):
    jaxserve.load_model("org/open")
    hub.shutdown()
    hub.server_close()
    assert jaxserve.load_model("org/open").config.vocab_size == 160
    with pytest.raises(jaxserve.CheckpointError, match="not in the local cache"):
        jaxserve.load_model("org/gated")


@pytest.fixture
def no_waiting(monkeypatch):
    monkeypatch.setattr(huggingface_hub.utils._http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again(hub, no_waiting, status):
    hub.failures = {kind: [status] for kind in ("list", "HEAD model.safetensors", "range")}
    assert open_source("org/open").read("model.safetensors", 3, 9) == hub.files["model.safetensors"][3:12]
    assert jaxserve.load_model("org/open").config.vocab_size == 160
    assert not any(hub.failures.values())


@pytest.mark.parametrize(
    ("kind", "status"), [("list", 429), ("list", 403), ("HEAD config.json", 503), ("HEAD model.safetensors", 503)]
)
def test_a_hub_that_keeps_failing_is_not_called_offline(hub, no_waiting, kind, status):
    hub.failures = {kind: [status] * 99}
    with pytest.raises(jaxserve.CheckpointError, match=f"huggingface.co answered with HTTP {status}"):
        jaxserve.load_model("org/open")


def test_the_local_copy_serves_while_the_hub_fails(hub, no_waiting, caplog):
    jaxserve.load_model("org/open")
    hub.failures = {"list": [503] * 99}
    assert jaxserve.load_model("org/open").config.vocab_size == 160
    assert "HTTP 503 Service Unavailable, so the local copy of org/open is used" in caplog.text


def test_a_home_that_cannot_be_used(hub, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.setattr(huggingface_hub.constants, "HF_TOKEN_PATH", str(tmp_path / "file" / "token"))
    assert jaxserve.load_model("org/open").config.vocab_size == 160
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "file" / "hub"))
    with pytest.raises(jaxserve.CheckpointError, match="Set HF_HOME to a writable folder"):
        jaxserve.load_model("org/open")


def test_a_split_gguf_file_is_planned_from_its_headers_and_then_cached(hub, tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    oracle = saved(folder / "x.gguf", "llama", types("F32"), tensors_each=20)
    parts = {f"F32/{file.name}": file.read_bytes() for file in sorted(folder.iterdir())}
    hub.files, name = {".gitattributes": b"x", "other.gguf": b"x", **parts}, f"org/open/{min(parts)}"
    assert jaxserve.plan_memory(name, 1e10) == jaxserve.plan_memory(min(folder.iterdir()), 1e10)
    assert hub.downloads == [(FIRST, ".gitattributes")]
    for wrong in ("org/open", "org/open/typo.gguf"):
        with pytest.raises(jaxserve.CheckpointError, match=r"GGUF files to the path: .*other\.gguf"):
            jaxserve.load_model(wrong)
    jaxserve.load_model(name)
    assert [file for _, file in hub.downloads[1:]] == list(parts)
    hub.shutdown()
    hub.server_close()
    assert (jaxserve.load_model(name, "float32").head.weight[...] == oracle.lm_head.weight.detach().numpy()).all()


def test_a_gated_model(hub, monkeypatch):
    with pytest.raises(jaxserve.CheckpointError, match=r"https://huggingface.co/org/gated, then run `hf auth login`"):
        jaxserve.load_model("org/gated")
    monkeypatch.setenv("HF_TOKEN", "secret")
    assert jaxserve.load_model("org/gated").config.vocab_size == 160


def test_no_weights_come_to_a_full_disk_or_for_a_model_too_big(hub, monkeypatch):
    with pytest.raises(jaxserve.CheckpointError, match="for its weights"):
        jaxserve.load_model("org/open", json_model_override_args={"vocab_size": 2**30})
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(jaxserve.CheckpointError, match=r"of disk.*HF_HOME"):
        jaxserve.load_model("org/open")
    assert hub.downloads == [(FIRST, "config.json")]


@pytest.mark.parametrize(
    ("path", "revision", "message"),
    [
        ("org/typo", None, "neither a folder nor a model"),
        ("not a name", None, "neither a folder nor a model"),
        ("org/open", "v9", "no such revision"),
        ("./missing", None, "no folder './missing'"),
        (__file__, None, "is a file"),
    ],
)
def test_no_such_model(hub, path, revision, message):
    with pytest.raises(jaxserve.CheckpointError, match=message):
        jaxserve.load_model(path, revision=revision)

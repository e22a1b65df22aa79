"""Server processes for tests, and the tiny Gemma that they serve: it reads text, chats and images."""

import contextlib
import io
import json
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client.parser import text_string_to_metric_families

import jaxserve
from jaxserve.client import Client
from tests.models.gemma import save_gemma

ROOT = Path(__file__).parents[2]
CONTEXT = 32768
OPTIONS = {"device": "cpu", "max_running_requests": 8, "chunked_prefill_size": 64, "max_total_tokens": CONTEXT}
ENDLESS = {"max_new_tokens": None, "ignore_eos": True}
"""It would take far longer than any test waits for it."""
COMMAND = [sys.executable, "-m", "jaxserve.sidecar"]


class Server:
    """`python -m jaxserve.sidecar` on a free port. It listens once this is made, and may still be loading."""

    def __init__(self, model, folder, *flags, **client):
        self.jobs_dir, self._log = folder / "jobs", folder / "server.log"
        own = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
        own += [f"--model={model}", "--port=0", "--metrics-port=0", f"--jobs-dir={self.jobs_dir}"]
        with self._log.open("w") as log:
            self.process = subprocess.Popen([*COMMAND, *own, *flags], cwd=ROOT, stdout=subprocess.PIPE, stderr=log)
        line = self.process.stdout.readline()
        assert line, self.log()
        self.address, self.metrics_address = map(json.loads(line).get, ("address", "metrics_address"))
        self.client = Client(self.address, timeout=120, **client)

    def log(self):
        return self._log.read_text()

    def metric(self, name, **labels):
        with urllib.request.urlopen(f"http://{self.metrics_address}/metrics") as page:
            families = text_string_to_metric_families(page.read().decode())
        return sum(
            s.value for f in families for s in f.samples if s.name == name and labels.items() <= s.labels.items()
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()


def health(client, service=""):
    status = health_pb2_grpc.HealthStub(client.channel).Check(health_pb2.HealthCheckRequest(service=service)).status
    return health_pb2.HealthCheckResponse.ServingStatus.Name(status)


def counters(client):
    return json.loads(client.model_info().server_info_json)


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return value


def assert_becomes_idle(client):
    """After few steps, so not because an `ENDLESS` request ran to its end."""
    before = counters(client)["steps"]
    eventually(lambda: not any(map(counters(client).get, ("running_requests", "queued_requests", "pages_in_use"))))
    assert counters(client)["steps"] - before < CONTEXT / 8


@contextlib.contextmanager
def refused(code, words=""):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    assert (caught.value.code().name, words in caught.value.details()) == (code, True), caught.value.details()


def png(image, **options):
    image.save(file := io.BytesIO(), "PNG", **options)
    return file.getvalue()


def job_file(count, tokens=6, name="row"):
    """Sampled rows, whose seeds come from their ids."""
    bodies = ({"prompt": f"row {index}", "max_tokens": tokens, "ignore_eos": True} for index in range(count))
    rows = ({"custom_id": f"{name}-{i}", "url": "/v1/completions", "body": body} for i, body in enumerate(bodies))
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def texts_of(rows):
    """By id, each of which must come once."""
    rows = list(rows)
    texts = {row["custom_id"]: row["response"]["body"]["choices"][0]["text"] for row in rows}
    assert len(texts) == len(rows)
    return texts


@pytest.fixture(scope="session")
def served_folder(tmp_path_factory):
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    save_gemma(folder := tmp_path_factory.mktemp("served"), max_position_embeddings=CONTEXT, **layers)
    return folder


@pytest.fixture(scope="session")
def twin(served_folder):
    """An engine in this process, like the server's."""
    with jaxserve.Engine(served_folder, **OPTIONS) as engine:
        yield engine


@pytest.fixture(scope="session")
def server(served_folder, tmp_path_factory):
    with Server(served_folder, tmp_path_factory.mktemp("server")) as server:
        server.client.wait_until_ready()
        yield server
        assert "Traceback" not in server.log(), server.log()


@pytest.fixture
def client(server):
    return server.client

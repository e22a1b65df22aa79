"""Server processes for tests, and a tiny model that reasons, calls a tool and answers from its result."""

import itertools
import json
import subprocess
import sys
from pathlib import Path

import httpx2
import openai
import pytest
import torch
import transformers
from prometheus_client.parser import text_string_to_metric_families

import jaxserve
from tests.fixtures import TINY, randomized
from tests.sidecar.harness import eventually
from tests.text.formats import byte_tokenizer

ROOT = Path(__file__).parents[2]
CONTEXT = 8192
OPTIONS = {"device": "cpu", "max_running_requests": 8, "chunked_prefill_size": 128, "max_total_tokens": CONTEXT}
ENDLESS = {"max_tokens": CONTEXT, "ignore_eos": True}
KEY, ADMIN_KEY = "for-clients", "for-operators"
THOUGHT, GREETING, ANSWER = "Let me look.", "Hello there.", "It is sunny."
WEATHER = {
    "name": "weather",
    "description": "Today's.",
    "parameters": {"type": "object", "properties": {"city": {"enum": ["Oslo", "Rome"]}}, "required": ["city"]},
}
HELLO = [{"role": "user", "content": "Hi"}]
_CALL = '\n{"name": "weather", "arguments": {"city": "Oslo"}}\n'
_SCRIPTS = [
    ["<|call|>", "<think>", THOUGHT, "</think>", "<tool_call>", _CALL, "</tool_call>", "<end>"],
    ["<|answer|>", "It is", " sunny.", "<end>"],
    ["<|greet|>", "Hello", " there.", "<end>"],
]
"""In each, a token is followed by the next."""
_TEMPLATE = (
    "{{ tools | map(attribute='function.name') | join(',') if tools }}{{ reasoning_effort }}"
    "{% for m in messages %}{{ m.role }}: {{ (m.content or '').split('</think>')[-1] }}"
    "{% for c in m.tool_calls or [] %}<tool_call>"
    '{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
    "</tool_call>{% endfor %}\n{% endfor %}{% if add_generation_prompt %}"
    "{{ '<|answer|>' if messages[-1].role == 'tool' else '<|call|>' if tools else '<|greet|>' }}{% endif %}"
)


def save_caller(folder, seed=0):
    """Random but for the rows of the scripts' tokens, whose embeddings are so long that no layer changes much."""
    pieces = dict.fromkeys(piece for script in _SCRIPTS for piece in script if piece != "<end>")
    special = [piece for piece in pieces if piece.startswith("<")]
    tokenizer = byte_tokenizer(
        folder, special, [piece for piece in pieces if piece not in special], _TEMPLATE
    ).pretrained
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": CONTEXT, "num_hidden_layers": 1}
    model = randomized(transformers.LlamaConfig(**TINY | sizes), seed)
    with torch.no_grad():
        directions = iter(torch.linalg.qr(torch.randn(48, 48))[0])
        for script in _SCRIPTS:
            for token, following in itertools.pairwise(tokenizer.convert_tokens_to_ids(script)):
                model.model.embed_tokens.weight[token] = 1000 * (direction := next(directions))
                model.lm_head.weight[following] += 5 * direction / model.model.norm.weight
    model.save_pretrained(folder)
    return model


class Server:
    """`python -m jaxserve serve` on a free port. It listens once this is made, and may still be loading."""

    def __init__(self, model, folder, *flags, key=KEY, **http):
        self.jobs_dir, self._log = folder / "jobs", folder / "server.log"
        own = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
        own += [f"--model={model}", "--port=0", f"--jobs-dir={self.jobs_dir}", f"--api-key={key}"]
        with self._log.open("w") as log:
            command = [sys.executable, "-m", "jaxserve", "serve", *own, *flags]
            self.process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=log)
        line = self.process.stdout.readline()
        assert line, self.log()
        self.address, self.url, self.grpc_address = map(json.loads(line).get, ("address", "url", "grpc_address"))
        self.http = httpx2.Client(base_url=self.url, headers={"Authorization": f"Bearer {key}"}, timeout=120, **http)
        self.sdk = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=120)

    def ready(self):
        eventually(lambda: self.http.get("/health").status_code == 200, 120)
        return self

    def log(self):
        return self._log.read_text()

    def info(self):
        return self.http.get("/get_server_info").json()

    def metric(self, name, **labels):
        samples = (
            s for family in text_string_to_metric_families(self.http.get("/metrics").text) for s in family.samples
        )
        return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())

    def assert_becomes_idle(self):
        """After few steps, so not because an `ENDLESS` request ran to its end."""
        before = self.info()["steps"]
        eventually(lambda: not any(map(self.info().get, ("running_requests", "queued_requests", "pages_in_use"))))
        eventually(lambda: not self.metric("jaxserve_live_requests"))
        assert self.info()["steps"] - before < CONTEXT / 2

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.sdk.close()
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()


def error_of(response, status):
    """The message of an error in OpenAI's shape."""
    assert response.status_code == status, response.text
    assert response.json()["error"].keys() == {"message", "type", "param", "code"}
    return response.json()["error"]["message"]


@pytest.fixture(scope="session")
def caller_folder(tmp_path_factory):
    save_caller(folder := tmp_path_factory.mktemp("caller"))
    return folder


@pytest.fixture(scope="session")
def caller(caller_folder):
    """An engine in this process, like the server's."""
    with jaxserve.Engine(caller_folder, **OPTIONS) as engine:
        yield engine


@pytest.fixture(scope="session")
def web(caller_folder, tmp_path_factory):
    flags = [f"--admin-api-key={ADMIN_KEY}", "--grpc-port=0", "--served-model-name=tiny"]
    with Server(caller_folder, tmp_path_factory.mktemp("web"), *flags) as server:
        yield server.ready()
        assert "Traceback" not in server.log(), server.log()

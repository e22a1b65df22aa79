"""Replicas behind Ray Serve."""

import socket

import pytest

from jaxserve.errors import InvalidArgumentError
from jaxserve.serve.ray_serve import ray_application
from tests.fixtures import CRAMPED, greedy
from tests.ray_cluster import run_with_ray

SCRIPT = """
import concurrent.futures, httpx2
from ray import serve
from jaxserve.serve.ray_serve import ray_application

options, port, want = given
serve.start(http_options={"host": "127.0.0.1", "port": port})
serve.run(ray_application(options, replicas=2, gpus_per_replica=0, api_key="secret"))
body = {"input_ids": [1, 2, 3], "sampling_params": {"temperature": 0, "max_new_tokens": 6}}

def post(key="secret", path="generate", **more):
    url, headers = f"http://127.0.0.1:{port}/{path}", {"authorization": f"Bearer {key}"}
    return httpx2.post(url, json=body | more, headers=headers, timeout=200, trust_env=False)

with concurrent.futures.ThreadPoolExecutor(6) as threads:
    assert [each.json()["output_ids"] for each in threads.map(post, ["secret"] * 6)] == [want] * 6
long = {"temperature": 0, "max_new_tokens": 120}  # A few tokens could all be there before the first chunk is sent.
events = post(stream=True, sampling_params=long).text.split("data: ")[1:]
ids = json.loads(events[-2])["output_ids"]
assert len(events) > 2 and (ids[:6], len(ids)) == (want, 120), events
assert (post("wrong").status_code, post(path="v1/nothing").status_code) == (401, 404)
assert serve.status().applications["default"].deployments["jaxserve"].replica_states == {"RUNNING": 2}
"""


@pytest.mark.slow
def test_two_replicas_answer_and_stream(engine, tiny, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = {"model_path": str(tiny[0]), "skip_tokenizer_init": True, "device": "cpu", **CRAMPED}
    run_with_ray(SCRIPT, [options, port, engine.generate(None, greedy(6), [1, 2, 3])["output_ids"]], tmp_path)


def test_it_needs_a_key(monkeypatch):
    monkeypatch.delenv("JAXSERVE_TOKEN", raising=False)
    with pytest.raises(InvalidArgumentError, match="could use the model"):
        ray_application({"model_path": "any"}, replicas=2)

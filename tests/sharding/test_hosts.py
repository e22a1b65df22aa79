"""Real processes on loopback, each with two CPU devices."""

import json
import os
import pickle
import signal
import socket
import ssl
import subprocess
import sys
import threading
import time
from unittest import mock

import jax
import numpy as np
import pytest
import trustme
from flax.serialization import msgpack_serialize

from jaxserve.sharding import hosts
from jaxserve.sharding.hosts import SILENCE_SECONDS
from tests.fixtures import ALL_LOGPROBS, SMOL_FLAGS, P, cpu_engine, greedy, logprobs_of, random_prompts
from tests.sharding import changes
from tests.sharding.layouts import WIDE, keywords

LIMITS = {"page_size": 4, "chunked_prefill_size": 16, "max_running_requests": 4, "max_total_tokens": 256}
SCRIPT = """
import json, sys, jaxserve
options, call = json.loads(sys.argv[1])
engine = jaxserve.Engine(**options, node_rank=int(sys.argv[2]), skip_tokenizer_init=True, device="cpu")
while True:  # With no shutdown(), which the command's test has.
    print(json.dumps(engine.generate(**call), default=lambda array: array.tolist()), flush=True)
    if len(sys.argv) < 4:
        break
"""


@pytest.fixture
def address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.fixture
def spawn():
    processes = []

    def start(*arguments):
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
        if len(processes) == 3:  # In a second round, one rank has its programs on disk and the other does not.
            environment["JAXSERVE_CACHE_DIR"] = ""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        processes.append(subprocess.Popen([sys.executable, *arguments], env=environment, text=True, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def two_ranks(spawn, address, options, call, *more, second=None):
    options = {"nnodes": 2, "dist_init_addr": address, **LIMITS, **options}
    each = (options, options | (second or {}))
    return [spawn("-c", SCRIPT, json.dumps([own, call]), str(rank), *more) for rank, own in enumerate(each)]


@pytest.mark.slow
def test_two_processes_give_what_one_does(tmp_path, spawn, address):
    WIDE["deepseek v3"](tmp_path)
    sampled = {"temperature": 1.0, "top_p": 0.9, "seed": 3, "max_new_tokens": 9, "presence_penalty": 1.0}
    call = {"input_ids": random_prompts([21, 3, 12]), "sampling_params": [greedy(7), sampled, greedy(3)]}
    call |= {"return_routed_experts": True, "top_logprobs_num": 2, **ALL_LOGPROBS}
    with cpu_engine(tmp_path, **LIMITS) as engine:
        want = engine.generate(**call)
    for _ in ("compiled", "one from the disk cache"):
        ranks = two_ranks(spawn, address, {"model_path": str(tmp_path), **keywords(4, 4, 2)}, call)
        outputs = [rank.communicate(timeout=120) for rank in ranks]
        assert [rank.returncode for rank in ranks] == [0, 0], outputs
        for got, one in zip(json.loads(outputs[0][0].splitlines()[-1]), want, strict=True):
            assert got["output_ids"] == one["output_ids"]
            assert logprobs_of(got) == pytest.approx(logprobs_of(one), abs=1e-4)
            assert got["meta_info"]["routed_experts"] == one["meta_info"]["routed_experts"].tolist()


CHANGES = """
import pickle, sys, jaxserve
from jaxserve.sharding import hosts
from tests.sharding.changes import go_through
hosts._PIECE_BYTES = 5000
options, folder = pickle.loads(open(sys.argv[1], "rb").read())
with jaxserve.Engine(**options, node_rank=int(sys.argv[2]), skip_tokenizer_init=True, device="cpu") as engine:
    open(sys.argv[1], "wb").write(pickle.dumps(go_through(engine, folder)))
"""


@pytest.fixture
def mutual_tls(tmp_path, monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own.pem")
    for name, file in (("CA", "ca.pem"), ("CERT", "own.pem"), ("KEY", "own.pem")):
        monkeypatch.setenv(f"JAX_MTLS_{name}_FILE", str(tmp_path / file))


@pytest.mark.slow
def test_adapters_updates_and_logits_over_mutual_tls(tiny, tmp_path, spawn, address, mutual_tls):
    changes.prepare(tiny[0], tmp_path)
    with cpu_engine(tiny[0], **LIMITS, enable_lora=True) as engine:
        want = changes.go_through(engine, tmp_path)
    options = {"model_path": str(tiny[0]), "nnodes": 2, "dist_init_addr": address, "enable_lora": True}
    (file := tmp_path / "work").write_bytes(pickle.dumps((options | LIMITS | keywords(4, 1, 2), tmp_path)))
    ranks = [spawn("-c", CHANGES, file, "0")]
    assert any("is waiting for the others" in line for line in ranks[0].stderr)
    assert greets(address, tmp_path, "own.pem") and not greets(address, tmp_path, None)
    ranks.append(spawn("-c", CHANGES, file, "1"))
    outputs = [rank.communicate(timeout=200) for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0], outputs
    got = pickle.loads(file.read_bytes())
    np.testing.assert_allclose(got, want, atol=1e-4, rtol=0)
    plain, adapted, _, updated, refused, restored = want
    assert min(np.abs(each - plain).max() for each in (adapted, updated)) > 0.01
    np.testing.assert_allclose([refused, restored], [updated, plain], atol=1e-5, rtol=0)


def greets(address, folder, certificate):
    """Whether rank 0 begins HTTP/2 with a client that has this certificate."""
    context, (host, port) = ssl.create_default_context(cafile=folder / "ca.pem"), address.split(":")
    context.set_alpn_protocols(["h2"])
    if certificate:
        context.load_cert_chain(folder / certificate)
    for _ in range(100):
        try:
            with context.wrap_socket(socket.create_connection((host, port), 10), server_hostname=host) as connection:
                return bool(connection.recv(1))
        except ConnectionRefusedError:
            time.sleep(0.1)
        except (ssl.SSLError, ConnectionResetError):
            return False
    raise TimeoutError("Rank 0 never listened.")


@pytest.mark.slow
@pytest.mark.optimized  # SmolLM2 would run too slowly otherwise.
def test_the_command_on_three_hosts_writes_the_same_text(smol_folder, spawn, address):
    flags = ["--model", str(smol_folder), "--tp-size=3", "--nnodes=3", f"--dist-init-addr={address}", *SMOL_FLAGS]
    own = [["--raw", "--prompt", P, "--max-new-tokens=12"], ["--node-rank=1"], ["--node-rank=2"]]
    ranks = [spawn("-m", "jaxserve.generate", *flags, *more) for more in own]
    outputs = [rank.communicate(timeout=200) for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0, 0], outputs
    assert [out for out, _ in outputs] == [" four, five, six, seven, eight, nine,\n", "", ""]


@pytest.mark.parametrize(
    ("victim", "how", "message"),
    [
        (1, signal.SIGKILL, "Restart every rank"),
        (1, signal.SIGSTOP, "Rank 1 has been silent"),  # As a host that loses power: no connection is closed.
        (0, signal.SIGKILL, "Restart every rank|distributed service"),
        (0, signal.SIGSTOP, "Restart every rank|distributed service"),
    ],
    ids=["1 killed", "1 frozen", "0 killed", "0 frozen"],
)
@pytest.mark.slow
def test_a_rank_that_dies_gives_the_other_an_error(tiny, spawn, address, victim, how, message):
    call = {"input_ids": [1, 2, 3], "sampling_params": greedy(200)}
    ranks = two_ranks(spawn, address, {"model_path": str(tiny[0]), "tp_size": 2}, call, "for ever")
    assert any("output_ids" in line for line in ranks[0].stdout), ranks[0].stderr.read()
    ranks[victim].send_signal(how)
    _, errors = ranks[1 - victim].communicate(timeout=3 * SILENCE_SECONDS)
    assert ranks[1 - victim].returncode != 0
    assert any(part in errors for part in message.split("|")), errors


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"page_size": 8}, "page_size is 4 on rank 0 and 8 on rank 1"),
        ({"model_path": "./missing"}, "There is no folder './missing'"),
    ],
    ids=["other options", "no model"],
)
@pytest.mark.slow
def test_a_rank_that_cannot_start_tells_the_other_why(tiny, spawn, address, second, message):
    for rank in two_ranks(spawn, address, {"model_path": str(tiny[0]), "tp_size": 2}, {}, second=second):
        assert message in rank.communicate(timeout=100)[1]
        assert rank.returncode == 1


def test_a_waiting_rank_asks_for_a_message_once(monkeypatch):
    """The store answers every request for a key, so polling would send a message once for each second of waiting."""
    asked, arrived = [], threading.Event()

    def get(key, milliseconds):
        asked.append(key)
        if not arrived.wait(min(milliseconds / 1000, 60)):
            raise jax.errors.JaxRuntimeError("DEADLINE_EXCEEDED")
        return msgpack_serialize(["step"])

    monkeypatch.setattr(hosts, "_join", lambda *_: None)
    monkeypatch.setattr(jax.config, "update", lambda *_: None)
    store = mock.Mock(blocking_key_value_get_bytes=get, key_value_dir_get=lambda _: [])
    monkeypatch.setattr(hosts.distributed_state(), "client", store)
    cluster = hosts.Cluster(2, 1, "unused", 60)
    threading.Timer(2.5, arrived.set).start()
    assert (cluster.receive(), len(asked)) == ("step", 1)
    cluster.leave()

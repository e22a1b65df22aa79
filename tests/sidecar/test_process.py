"""Starting, securing, draining and killing the server process."""

import collections
import contextlib
import json
import os
import random
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import trustme

from benchmarks.sidecar import serving
from jaxserve.client import Client, Completion, request
from jaxserve.jobs.runner import run_job
from jaxserve.service.service import TOKENIZING_THREADS
from tests.fixtures import greedy
from tests.sidecar import harness
from tests.sidecar.harness import (
    COMMAND,
    ENDLESS,
    ROOT,
    Server,
    assert_becomes_idle,
    eventually,
    health,
    job_file,
    refused,
    texts_of,
)


def test_bad_options_are_refused(server, tmp_path):
    (empty := tmp_path / "empty").write_text("\n")
    (tmp_path / "format.json").write_text('{"format": 2}')
    for options, words in [
        ({"metrics_port": int(server.address.rpartition(":")[2])}, "--metrics-port"),
        ({"jobs_dir": server.jobs_dir}, "Another server"),
        ({"jobs_dir": tmp_path}, "has format 2"),
        ({"jobs_dir": empty}, "cannot be used"),
        ({"token_file": empty}, "not empty"),
        ({"tls_key": empty}, "go together"),
        ({"tls_key": empty, "tls_cert": empty}, "PEM certificate"),
    ]:
        with pytest.raises(ValueError, match=words), serving(None, **options):
            pass


@pytest.mark.slow
def test_a_taken_port_or_a_bad_model_gets_one_message(server, tmp_path):
    for port, words in [(server.address.rpartition(":")[2], "the port is taken"), ("0", "config.json")]:
        command = [*COMMAND, "--model", tmp_path, "--port", port]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
        assert (done.returncode, words in done.stderr, done.stderr.count("\n")) == (2, True, 1), done.stderr


@pytest.mark.slow
def test_tls_a_token_and_a_drain(served_folder, tmp_path):
    authority = trustme.CA()
    certificate, trusted = authority.issue_cert("127.0.0.1"), authority.cert_pem.bytes()
    certificate.private_key_pem.write_to_path(tmp_path / "key")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert")
    (tmp_path / "token").write_text("secret\n")
    flags = [f"--tls-key={tmp_path}/key", f"--tls-cert={tmp_path}/cert", f"--token-file={tmp_path}/token"]
    flags.append("--warmup")  # A bucket that compiled during the drain could take all of its time.
    with Server(served_folder, tmp_path, *flags, "--drain-seconds=4", token="secret", tls=trusted) as server:
        client = server.client
        assert health(client) == "NOT_SERVING"
        with refused("UNAVAILABLE", "still loading"):
            client.generate("a")
        client.wait_until_ready()
        for token in (None, "secre"):
            with Client(server.address, tls=trusted, token=token) as stranger:
                assert health(stranger) == "SERVING"
                with refused("UNAUTHENTICATED"):
                    stranger.generate("a")
                with refused("UNAUTHENTICATED"):
                    stranger.submit_job(b"{}")
        with Client(server.address, token="secret") as plain, refused("UNAVAILABLE"):
            plain.model_info()

        job = client.submit_job(job_file(3000))
        follower = client.results(job.job_id, follow=True)
        seen = [next(follower)[0]]
        short, endless = client.stream("a", greedy(150, ignore_eos=True)), client.stream("a", ENDLESS)
        many = client.generate_many(request("a", greedy(2)) for _ in range(100_000))
        next(endless), next(many)
        pieces = [next(short)]
        server.process.terminate()
        signalled = time.monotonic()
        eventually(lambda: health(client) == "NOT_SERVING")
        with refused("UNAVAILABLE", "shutting down"):
            client.generate("a")
        assert len(Completion.join([*pieces, *short])[0].output_ids) == 150
        with refused("UNAVAILABLE", "did not run"):
            list(many)
        with refused("UNAVAILABLE", "shutting down"):
            seen += (row for row, _ in follower)
        with refused("UNAVAILABLE"):
            list(endless)
        assert server.process.wait(30) == 0
        assert time.monotonic() - signalled < 4 + 5
        assert "Traceback" not in server.log()
    record = json.loads((server.jobs_dir / job.job_id / "job.json").read_text())
    rows = [json.loads(line) for line in (server.jobs_dir / job.job_id / "output.jsonl").read_bytes().splitlines()]
    assert (record["state"], record["finished_rows"], rows[: len(seen)]) == ("queued", len(rows), seen)


def test_a_signal_while_loading_ends_the_process(served_folder, tmp_path):
    with Server(served_folder, tmp_path, "--warmup") as server:
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(5) == 0
        assert server.log() == ""


@pytest.mark.slow
def test_an_engine_that_fails_ends_the_server(served_folder, tmp_path, monkeypatch):
    script = (
        "import runpy; from jaxserve.engine.step.runner import Runner; Runner.dispatch = lambda *_: 1 / 0;"
        "runpy.run_module('jaxserve.sidecar', run_name='__main__')"
    )
    monkeypatch.setattr(harness, "COMMAND", [COMMAND[0], "-c", script])
    with Server(served_folder, tmp_path) as server:
        server.client.wait_until_ready()
        with refused("UNAVAILABLE", "ZeroDivisionError"):
            server.client.generate("a")
        assert server.process.wait(30) == 1
        assert "error: The engine failed" in server.log()


@pytest.mark.slow
def test_a_job_survives_kills_at_random_moments(served_folder, twin, tmp_path):
    (source := tmp_path / "in.jsonl").write_bytes(job_file(count := 1500, tokens=20))
    run_job(twin, source, tmp_path / "unbroken.jsonl")
    print("seed", seed := int.from_bytes(os.urandom(4)))
    moments, seen, offset = random.Random(seed), [], 0
    for life in range(4):
        with Server(served_folder, tmp_path) as server, ThreadPoolExecutor(1) as pool:
            server.client.wait_until_ready()
            job = server.client.submit_job(source) if life == 0 else server.client.list_jobs()[0]
            killing = None
            with refused("UNAVAILABLE") if life < 3 else contextlib.nullcontext():
                for row, after in server.client.results(job.job_id, offset, follow=True):
                    seen.append(row)
                    offset = after
                    if life < 3 and killing is None:
                        killing = pool.submit(lambda: time.sleep(moments.uniform(0, 0.6)) or server.process.kill())
        if life == 1:  # A kill seldom lands inside a write.
            with (server.jobs_dir / job.job_id / "output.jsonl").open("ab") as output:
                output.write(b'{"id":"batch_req_')
    assert len(seen) == count
    assert texts_of(seen) == texts_of(map(json.loads, (tmp_path / "unbroken.jsonl").read_bytes().splitlines()))


@pytest.mark.slow
def test_two_hundred_clients_leave_no_page_or_thread(server, client):
    def visit(index):
        with Client(server.address, timeout=120, channel_options={"grpc.use_local_subchannel_pool": 1}) as own:
            if index % 3:
                return len(own.generate(f"client {index}", greedy(20, ignore_eos=True))[0].output_ids)
            stream = own.stream(f"client {index}", ENDLESS)
            next(stream)
            stream.close()
            return "cancelled"

    def own_threads():
        """Without XLA's fixed pools. They start at the first compilation, which the disk cache can put off."""
        names = []
        for thread in process.threads():
            with contextlib.suppress(psutil.NoSuchProcess):
                names.append(psutil.Process(thread.id).name())
        return sum(not name.startswith(("tf_", "llvm-")) for name in names)

    process = psutil.Process(server.process.pid)
    visit(1)
    threads, files = own_threads(), process.num_fds()
    for _ in range(3):
        with ThreadPoolExecutor(200) as pool:
            assert collections.Counter(pool.map(visit, range(200))) == {20: 133, "cancelled": 67}
        assert_becomes_idle(client)
        eventually(lambda: server.metric("jaxserve_live_requests") == 0)
        # A fixed pool starts its threads on demand, and gRPC's own pool ends its spare ones after a while.
        eventually(lambda: own_threads() <= threads + TOKENIZING_THREADS and process.num_fds() <= files)

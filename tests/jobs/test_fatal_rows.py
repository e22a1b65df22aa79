"""A row that kills the process, or the engine, each time that it runs."""

import os
import signal
import subprocess
import sys
import threading
from unittest import mock

import pytest

import jaxserve
from jaxserve import batch
from jaxserve.jobs import feeder
from jaxserve.jobs.runner import run_job
from tests.fixtures import cpu_engine
from tests.jobs.files import SMALL, bodies, id_rows, read, request, write
from tests.jobs.test_command import ROOT, flags

FATAL = [9, 9, 9, 9]
ABORTS_IN_A_STEP = f"""
import os, resource, sys
from jaxserve import batch
from jaxserve.engine.scheduling.data_parallel import DataParallelScheduler

resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
add = DataParallelScheduler.add
DataParallelScheduler.add = lambda groups, request: os.abort() if request.tokens == {FATAL} else add(groups, request)
sys.exit(batch.main(sys.argv[1:]))
"""


def rows_with_fatal(*positions):
    rows = id_rows(20)
    for position in positions:
        rows[position] = request(f"r{position}", prompt=FATAL, max_tokens=4)
    return rows


def assert_only_these_failed(positions, engine, folder):
    run_job(engine, folder / "in", folder / "unbroken")
    written, unbroken = read(folder / "out"), read(folder / "unbroken")
    assert [row["custom_id"] for row in written] == [f"r{n}" for n in range(20)]
    for position in sorted(positions, reverse=True):
        row, _ = written.pop(position), unbroken.pop(position)
        assert row["response"]["status_code"] == 500 and "died twice" in row["error"]["message"]
    assert [body["choices"] for body in bodies(written)] == [body["choices"] for body in bodies(unbroken)]
    assert not (folder / "out.job.running").exists()


@pytest.fixture
def runs_out_of_memory(ids_engine, monkeypatch):
    def prepare(prompts, *more, real=ids_engine._served.prepare.generation):
        if FATAL in prompts.items:
            raise MemoryError
        return real(prompts, *more)

    monkeypatch.setattr(ids_engine._served.prepare, "generation", prepare)


@pytest.mark.slow
def test_a_row_that_aborts_the_process(ids_engine, tiny, tmp_path):
    arguments = flags(tiny[0], write(tmp_path / "in", rows_with_fatal(2)), tmp_path / "out")
    command = [sys.executable, "-c", ABORTS_IN_A_STEP, *arguments]
    codes = [subprocess.run(command, cwd=ROOT, capture_output=True).returncode for _ in range(4)]
    assert codes == [*[-signal.SIGABRT] * 3, batch.FAILED_ROWS]
    assert_only_these_failed([2], ids_engine, tmp_path)


@pytest.mark.parametrize(("positions", "cautious", "most"), [([0], 60, 3), ([5, 6, 19], 60, 9), ([11], 0, 4)])
def test_rows_that_run_out_of_memory(ids_engine, runs_out_of_memory, tmp_path, monkeypatch, positions, cautious, most):
    monkeypatch.setattr(feeder, "_CAUTIOUS_SECONDS", cautious)
    job, deaths = (write(tmp_path / "in", rows_with_fatal(*positions)), tmp_path / "out"), 0
    while True:
        try:
            run_job(ids_engine, *job)
            break
        except MemoryError:
            assert (deaths := deaths + 1) <= most
    monkeypatch.undo()
    assert_only_these_failed(positions, ids_engine, tmp_path)
    assert run_job(ids_engine, *job, retry_failed=True).failed == 0


def test_kills_just_after_each_start_do_not_blame_the_first_row(ids_engine, tmp_path, monkeypatch):
    job = write(tmp_path / "in", id_rows(20)), tmp_path / "out"
    with monkeypatch.context() as patch:
        patch.setattr(ids_engine._served.prepare, "generation", mock.Mock(side_effect=MemoryError))
        for _ in range(5):
            with pytest.raises(MemoryError):
                run_job(ids_engine, *job)
    run_job(ids_engine, *job)
    assert_only_these_failed([], ids_engine, tmp_path)


def test_deleting_the_output_forgets_the_deaths(ids_engine, runs_out_of_memory, tmp_path):
    job = write(tmp_path / "in", rows_with_fatal(0)), tmp_path / "out"
    for _ in range(5):
        with pytest.raises(MemoryError):
            run_job(ids_engine, *job)
        job[1].unlink()


def test_no_row_is_blamed_for_a_stop_or_for_an_engine_that_had_failed(ids_engine, tiny, tmp_path, gate):
    job = write(tmp_path / "in", [request("long", prompt=[1], max_tokens=100)]), tmp_path / "out"
    for _ in range(3):
        gate.close_after(2)
        stop = threading.Event()
        threading.Thread(target=lambda own=stop: gate.wait_until_blocked() or own.set()).start()
        assert not run_job(ids_engine, *job, stop=stop).finished
        gate.open()
    with cpu_engine(tiny[0], **SMALL) as engine:
        gate.close_after(0)
        threading.Thread(target=lambda: gate.wait_until_blocked() or gate.open(RuntimeError("broken"))).start()
        for _ in range(4):
            with pytest.raises(jaxserve.EngineError, match="broken"):
                run_job(engine, *job)
    gate.open()
    assert run_job(ids_engine, *job).failed == 0
    assert sorted(os.listdir(tmp_path)) == ["in", "out", "out.job.json", "out.job.rows"]

"""The command, and jobs that span processes."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from benchmarks.batch import measure_jobs, through_batch
from benchmarks.engine import in_own_process
from jaxserve import batch
from jaxserve.jobs.runner import Job, run_job
from tests.jobs.files import SMALL, answers, id_rows, write
from tests.ray_cluster import run_with_ray

ROOT = Path(__file__).parents[2]
OPTIONS = {"device": "cpu", **SMALL}


def flags(model, source, output):
    options = [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    return ["--model", str(model), "--skip-tokenizer-init", *options, "-i", str(source), "-o", str(output)]


def start(*arguments):
    command = [sys.executable, "-m", "jaxserve.batch", *arguments]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_exit_codes_and_the_summary(tiny, tmp_path, capsys):
    arguments = flags(tiny[0], write(tmp_path / "in", [*id_rows(3), b"broken"]), tmp_path / "out")
    assert batch.main(arguments) == 3
    shown = capsys.readouterr()
    assert "4 of 4 rows done: 1 failed, 3 cut by length; 9 tokens in, 12 out" in shown.err and not shown.out
    assert batch.main([*arguments, "--retry-failed"]) == 3
    assert "This run: 1 rows" in capsys.readouterr().err
    assert batch.main([*arguments, "-o", str(tmp_path / "half"), "--shard", "0/2"]) == 0


@pytest.mark.parametrize(
    ("more", "cause"), [([], "Another runner"), (["-i", "absent"], "No such file"), (["--shard", "2/2"], "I/N")]
)
@pytest.mark.quick_for(cause=["Another runner"])
def test_refusals_come_before_the_model_is_loaded(more, cause, tmp_path):
    source = write(tmp_path / "in", id_rows(1))
    with Job(source, tmp_path / "out"):
        process = start(*flags(tmp_path / "no model", source, tmp_path / "out"), *more)
        [message] = process.communicate()[1].splitlines()
    assert (process.returncode, cause in message) == (2, True)


def test_the_benchmark_runs_its_prompts(ids_engine, tmp_path):
    through_batch(ids_engine, tmp_path)([[1, 2], [3]], [2, 5], temperature=0.6)
    assert [len(ids) for _, ids in answers(*tmp_path.glob("*/*.out"))] == [2, 5]


def test_a_signal_that_lands_on_another_thread_stops_the_job(ids_engine, tmp_path, monkeypatch):
    """The system may hand a process's signal to any of its threads, but Python's handlers run on the main one."""
    monkeypatch.setattr("jaxserve.jobs.runner.SYNC_SECONDS", 0)
    stop = threading.Event()

    def signal_own_thread(summary):
        if summary.done:
            signal.pthread_kill(threading.get_ident(), signal.SIGTERM)

    source = write(tmp_path / "in", id_rows(3000, tokens=8))
    with Job(source, tmp_path / "out", stop=stop) as job, batch._stopping_on_sigterm(stop):
        assert not job.run(ids_engine, on_progress=signal_own_thread).finished


@pytest.mark.slow
def test_killed_at_random_moments(ids_engine, tiny, tmp_path):
    source, output = write(tmp_path / "in", id_rows(1500, tokens=8)), tmp_path / "out"
    run_job(ids_engine, source, tmp_path / "unbroken")
    output.touch()
    for attempt, how in enumerate([signal.SIGKILL] * 3 + [signal.SIGTERM]):
        size = output.stat().st_size + random.randint(1000, 30_000)
        with start(*flags(tiny[0], source, output)) as process:
            while output.stat().st_size < size:
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.002)
            process.send_signal(how)
            errors = process.communicate()[1]
        assert process.returncode == (-how if how == signal.SIGKILL else 143)
        if attempt == 1:
            os.truncate(output, output.stat().st_size - 100)
    assert f"{len(answers(output))} of 1,500 rows done" in errors
    assert batch.main(flags(tiny[0], source, output)) == 0
    assert answers(output) == answers(tmp_path / "unbroken")


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.exhaustive
def test_memory_is_flat_and_time_is_linear():
    """In a new process, as the command is. Resident memory says little in one whose heap other tests have used."""
    short, long = in_own_process(measure_jobs, [3000, 30_000])
    assert long.megabytes - short.megabytes < 9
    assert long.processor_seconds < 15 * short.processor_seconds


RAY_SCRIPT = """
from jaxserve.jobs.ray_data import run_on_ray

summaries = run_on_ray(*given, workers=2, shards=3, gpus_per_worker=0)
assert [(summary.done, summary.finished) for summary in summaries] == [(11, True), (10, True), (10, True)], summaries
"""


@pytest.mark.slow
def test_ray_data_spreads_a_job_and_resumes_it(ids_engine, tiny, tmp_path):
    source, folder = write(tmp_path / "in", id_rows(31)), tmp_path / "shards"
    run_job(ids_engine, source, tmp_path / "unbroken")
    folder.mkdir()
    run_job(ids_engine, source, begun := folder / "shard-00001.jsonl", shard=(1, 3))
    os.truncate(begun, 2000)
    kept = begun.read_bytes().rpartition(b"\n")[0]
    options = {"model_path": str(tiny[0]), "skip_tokenizer_init": True, **OPTIONS}
    run_with_ray(RAY_SCRIPT, [str(source), str(folder), options], tmp_path)
    assert answers(*folder.glob("*.jsonl")) == answers(tmp_path / "unbroken")
    assert begun.read_bytes().startswith(kept)

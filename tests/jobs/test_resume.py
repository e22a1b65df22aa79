"""Stopping, resuming and refusing, in one process."""

import asyncio
import json
import os
import resource
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import jaxserve
from jaxserve.jobs import runner
from jaxserve.jobs.runner import Job, JobError, RequestLimits, StorageError, run_job
from tests.fixtures import cpu_engine, wait_until_idle
from tests.jobs.files import SMALL, answers, id_rows, read, request, run, write


@pytest.fixture
def job(tmp_path):
    return write(tmp_path / "in.jsonl", id_rows(40)), tmp_path / "out.jsonl"


@pytest.fixture(scope="module")
def unbroken(ids_engine, tmp_path_factory):
    run(ids_engine, folder := tmp_path_factory.mktemp("unbroken"), id_rows(40))
    assert len({tuple(ids) for _, ids in answers(folder / "out.jsonl")}) == 40
    return answers(folder / "out.jsonl")


def test_a_torn_job_resumes_on_another_machine(ids_engine, tiny_copy, job, unbroken, tmp_path):
    whole = run_job(ids_engine, *job)
    kept = b"".join(job[1].read_bytes().splitlines(keepends=True)[:15])
    os.truncate(job[1], len(kept) + 50)
    (there := tmp_path / "there").mkdir()
    for old, new in {"in.jsonl": "a", "out.jsonl": "b", "out.jsonl.job.json": "b.job.json"}.items():
        shutil.copyfile(tmp_path / old, there / new)
    (tiny_copy / "README.md").write_text("Not a part of the model.")
    seen = []
    with cpu_engine(tiny_copy, **SMALL, disable_radix_cache=True, max_queued_requests=2) as engine:
        summary = run_job(engine, there / "a", there / "b", on_progress=seen.append)
    assert (there / "b").read_bytes().startswith(kept)
    assert answers(there / "b") == unbroken
    assert (seen[0].done, seen[0].synced_bytes, seen[0].finished, seen[-1]) == (15, len(kept), False, summary)
    assert (summary.synced_bytes, summary.completion_tokens) == ((there / "b").stat().st_size, whole.completion_tokens)


@pytest.mark.slow
@pytest.mark.optimized
def test_a_deterministic_job_in_bfloat16_resumes_to_the_same_answers_and_only_in_that_mode(tiny, job):
    options = SMALL | {"dtype": "bfloat16"}
    with cpu_engine(tiny[0], **options, enable_deterministic_inference=True) as engine:
        run_job(engine, *job)
        whole = answers(job[1])
        os.truncate(job[1], job[1].stat().st_size // 3)
        run_job(engine, *job)
    assert answers(job[1]) == whole
    with cpu_engine(tiny[0], **options) as engine, pytest.raises(JobError, match="enable_deterministic_inference"):
        run_job(engine, *job)


def test_shards_add_up_to_the_job(ids_engine, job, unbroken, tmp_path):
    async def in_a_running_loop():
        return [run_job(ids_engine, job[0], tmp_path / str(index), shard=(index, 3)).total for index in range(3)]

    assert asyncio.run(in_a_running_loop()) == [14, 13, 13]
    assert answers(*(tmp_path / name for name in "012")) == unbroken


def test_stop_aborts_what_runs_and_reports_only_synced_bytes(ids_engine, tmp_path, monkeypatch, gate):
    monkeypatch.setattr(runner, "SYNC_SECONDS", 0)
    synced, fsync, stop = [0], os.fsync, threading.Event()
    monkeypatch.setattr(os, "fsync", lambda file: fsync(file) or synced.append(os.fstat(file).st_size))

    def watch(summary):
        assert summary.synced_bytes in synced
        if summary.done:
            stop.set()

    rows = [*id_rows(1), request("long", prompt=[1], max_tokens=250)]
    steps = ids_engine.get_server_info()["steps"]
    gate.close_after(20)
    summary, written = run(ids_engine, tmp_path, rows, stop=stop, on_progress=watch, priority=-1)
    gate.open()
    assert (summary.done, summary.finished, len(written)) == (1, False, 1)
    assert wait_until_idle(ids_engine)["steps"] - steps < 25
    assert not [thread for thread in threading.enumerate() if thread.name.startswith(("jaxserve-job", "asyncio"))]
    assert run(ids_engine, tmp_path, rows)[0].completion_tokens == 254


def test_the_engine_is_kept_full_but_not_flooded(ids_engine, job, gate):
    gate.close_after(0)
    with ThreadPoolExecutor(1) as thread:
        reports = threading.Semaphore(0)
        running = thread.submit(run_job, ids_engine, *job, on_progress=lambda _: reports.release())
        gate.wait_until_blocked()
        for _ in range(3):
            assert reports.acquire(timeout=30)
        held = [ids_engine.get_server_info()[name] for name in ("running_requests", "queued_requests")]
        with pytest.raises(JobError, match="Another runner"):
            run_job(ids_engine, *job)
        gate.open()
        assert running.result().finished
    assert sum(held) == 2 * SMALL["max_running_requests"]


@pytest.mark.parametrize("how", ["fails", "is shut down"])
def test_rows_stay_unwritten_when_the_engine(ids_engine, tiny, job, unbroken, gate, how):
    gate.close_after(11)
    with cpu_engine(tiny[0], **SMALL) as engine, ThreadPoolExecutor(2) as threads:
        running = threads.submit(run_job, engine, *job)
        gate.wait_until_blocked()
        if how != "fails":
            threads.submit(engine.shutdown)
        gate.open(RuntimeError("broken") if how == "fails" else None)
        with pytest.raises(jaxserve.EngineError):
            running.result()
    assert 0 < len(answers(job[1])) < 40
    run_job(ids_engine, *job)
    assert answers(job[1]) == unbroken


def test_a_full_disk_stops_the_job_and_it_resumes(ids_engine, job, unbroken):
    before, seen = resource.getrlimit(resource.RLIMIT_FSIZE), []
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (7000, before[1]))  # Cuts a write short, as a full disk does.
        with pytest.raises(StorageError, match=r"out.jsonl cannot be written.*resume"):
            run_job(ids_engine, *job, on_progress=seen.append)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert 0 < len(answers(job[1])) == seen[-1].done < 40
    run_job(ids_engine, *job)
    assert answers(job[1]) == unbroken


def test_retry_failed_reruns_only_the_failed(ids_engine, tmp_path):
    rows = [*id_rows(2), request("wide", prompt=[1], max_tokens=2, n=2), b"broken"]
    first, before = run(ids_engine, tmp_path, rows, limits=RequestLimits(n=1))
    assert first.failed == 2
    assert run(ids_engine, tmp_path, rows) == (first, before)

    def still_locked(_):
        with pytest.raises(JobError, match="Another runner"):
            Job(tmp_path / "in.jsonl", tmp_path / "out.jsonl")

    summary, after = run(ids_engine, tmp_path, rows, retry_failed=True, on_progress=still_locked)
    assert (summary.done, summary.failed, after[:2]) == (4, 1, before[:2])
    assert [row["error"] is None for row in after] == [True, True, True, False]
    assert sorted(os.listdir(tmp_path)) == ["in.jsonl", "out.jsonl", "out.jsonl.job.json", "out.jsonl.job.rows"]


def test_another_job_is_refused_and_the_output_is_untouched(ids_engine, tiny, job, tmp_path):
    (source, output), record = job, tmp_path / "out.jsonl.job.json"
    run_job(ids_engine, *job)
    os.truncate(output, 5000)

    def refused(cause, engine=ids_engine, source=source, **options):
        before = output.read_bytes()
        with pytest.raises(JobError, match=cause):
            run_job(engine, source, output, **options)
        assert output.read_bytes() == before

    refused("input was", source=write(tmp_path / "other", id_rows(40, tokens=5)))
    refused("shard was", shard=(0, 2))
    refused("both the input and the output", source=output)
    for name, value in {"dtype": "bfloat16", "random_seed": 1, "json_model_override_args": {"rms_norm_eps": 1}}.items():
        with cpu_engine(tiny[0], **{name: value}) as engine:
            refused(f"{name} was", engine)
    weights = bytearray((tiny[0] / "model.safetensors").read_bytes())
    weights[-4] ^= 1
    (shutil.copytree(tiny[0], tmp_path / "tuned") / "model.safetensors").write_bytes(weights)
    with cpu_engine(tmp_path / "tuned") as engine:
        refused("model was", engine)
    output.write_bytes(output.read_bytes().splitlines(keepends=True)[0] * 2)
    refused("Line 2 of .* is damaged, repeated")
    record.write_text(json.dumps({"format": 3}))
    refused("format 3")
    record.unlink()
    refused("no out.jsonl.job.json")


def test_every_kind_of_row_has_the_jobs_priority(ids_engine, tmp_path, monkeypatch):
    groups, seen = ids_engine._served.worker.scheduler, []
    monkeypatch.setattr(groups, "add", lambda request, add=groups.add: seen.append(request.priority) or add(request))
    run(ids_engine, tmp_path, [*id_rows(1), request("vector", "embeddings", input=[1, 2])], priority=-1)
    assert seen == [-1, -1]


@pytest.mark.parametrize("shard", [(0, 1), (1, 2)])
def test_retry_failed_takes_corrected_rows_and_no_other_change(ids_engine, tmp_path, shard):
    good = id_rows(6)
    broken = [*good[:3], b"{", *good[4:]]
    _, before = run(ids_engine, tmp_path, broken, shard=shard)
    taking_a_later_id = [*good[:3], good[3] | {"custom_id": "r5"}, *good[4:]]
    for rows, retry, cause in [
        (good, False, "pass --retry-failed"),
        ([*good[:3], *good[4:]], True, "had 6 rows and now has 5"),
        ([*good[:5], request("r5", prompt=[9])], True, "Line 6 of the input has changed"),
        (taking_a_later_id, True, "Line 6 of the input has changed"),
    ]:
        with pytest.raises(JobError, match=cause):
            run(None, tmp_path, rows, shard=shard, retry_failed=retry)
        assert read(tmp_path / "out.jsonl") == before

    hashes = (tmp_path / "out.jsonl.job.rows").rename(tmp_path / "aside")
    with pytest.raises(JobError, match=r"no out\.jsonl\.job\.rows"):
        run(None, tmp_path, good, shard=shard, retry_failed=True)
    run(ids_engine, tmp_path, broken, shard=shard)
    assert (tmp_path / "out.jsonl.job.rows").read_bytes() == hashes.read_bytes()

    summary, after = run(ids_engine, tmp_path, good, shard=shard, retry_failed=True)
    assert summary.failed == 0 and [row for row in after if row["custom_id"] != "r3"] == [
        r for r in before if not r["error"]
    ]
    assert len(after) == len(before) and run(ids_engine, tmp_path, good, shard=shard)[1] == after

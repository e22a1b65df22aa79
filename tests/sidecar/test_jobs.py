"""The Jobs service of a real server process."""

import hashlib
import json
import queue
import shutil
from pathlib import Path

import psutil
import pytest

from benchmarks.sidecar import serving
from jaxserve.client import Client
from jaxserve.jobs.runner import run_job
from jaxserve.v1 import sidecar_pb2 as pb
from tests.fixtures import greedy
from tests.sidecar.harness import assert_becomes_idle, counters, eventually, job_file, refused, texts_of

STORED = Path(__file__).parent / "stored" / "jobs-1"
"""Written by the first release. Every later one must open it as it is."""


def rows_of(client, job, **options):
    return [row for row, _ in client.results(job.job_id, **options)]


def submit(client, *pieces):
    return client.jobs.SubmitJob(pb.SubmitJobRequest(**piece) for piece in pieces)


def test_a_job_gives_what_the_batch_runner_gives(client, twin, tmp_path):
    (source := tmp_path / "in.jsonl").write_bytes(job_file(30) + b"{broken\n")
    run_job(twin, source, tmp_path / "out.jsonl")
    want = [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]
    job = client.submit_job(source, "whole")
    rows, offsets = zip(*client.results(job.job_id, follow=True), strict=True)
    assert texts_of(row for row in rows if not row["error"]) == texts_of(row for row in want if not row["error"])
    assert [row["error"]["line"] for row in rows if row["error"]] == [31]

    job = client.get_job(job.job_id)
    assert (job.state, job.input_bytes, job.output_bytes) == (
        pb.JOB_STATE_SUCCEEDED,
        source.stat().st_size,
        offsets[-1],
    )
    assert (job.total_rows, job.finished_rows, job.failed_rows, job.truncated_rows) == (31, 31, 1, 30)
    assert rows_of(client, job, offset=offsets[9]) == list(rows[10:])
    assert rows_of(client, job, offset=offsets[-1]) == []
    with refused("INVALID_ARGUMENT", "after a line end"):
        rows_of(client, job, offset=offsets[0] + 1)
    with refused("OUT_OF_RANGE"):
        rows_of(client, job, offset=offsets[-1] + 1)
    assert client.cancel_job(job.job_id) == client.resume_job(job.job_id) == job


def test_a_key_names_one_file(server, client):
    data = job_file(3)
    job = submit(client, {"idempotency_key": "once", "data": data, "last": True})
    assert client.submit_job(data, "once").job_id == job.job_id
    assert submit(client, {"idempotency_key": "once", "data": data, "last": True}).job_id == job.job_id
    for other in (data + b"\n", data[:-1], data.replace(b"row", b"cow")):
        with refused("ALREADY_EXISTS", "another file"):
            client.submit_job(other, "once")
        with refused("ALREADY_EXISTS", "another file"):
            submit(client, {"idempotency_key": "once", "data": other, "last": True})
    assert len(rows_of(client, job, follow=True)) == 3
    client.delete_job(job.job_id)
    assert not list(server.jobs_dir.glob(f"*{job.job_id}"))
    for call in (client.get_job, client.cancel_job, client.resume_job, client.delete_job):
        with refused("NOT_FOUND"):
            call(job.job_id)
    assert client.submit_job(job_file(2), "once").job_id != job.job_id


def test_a_cut_upload_never_runs_and_can_be_continued(client):
    data, pieces = job_file(10), queue.SimpleQueue()
    cut = data.index(b"\n", 300) + 1  # What has come would be a valid job.
    call = client.jobs.SubmitJob.future(iter(pieces.get, None))
    pieces.put(pb.SubmitJobRequest(idempotency_key="cut", sha256=hashlib.sha256(data).hexdigest(), data=data[:cut]))
    [job] = eventually(lambda: [job for job in client.list_jobs() if job.idempotency_key == "cut" and job.input_bytes])
    call.cancel()
    pieces.put(None)
    rows_of(client, client.submit_job(job_file(1, name="later")), follow=True)
    client.cancel_job(job.job_id)
    job = client.resume_job(job.job_id)
    assert (job.state, job.input_bytes, job.output_bytes) == (pb.JOB_STATE_UPLOADING, cut, 0)
    with refused("FAILED_PRECONDITION", "uploading"):
        rows_of(client, job, follow=True)
    with refused("OUT_OF_RANGE", f"has {cut} bytes"):
        submit(client, {"idempotency_key": "cut", "offset": cut + 1, "data": b"x"})
    assert client.submit_job(data, "cut").job_id == job.job_id
    assert len(texts_of(rows_of(client, job, follow=True))) == 10


def test_bad_uploads(client):
    data = job_file(2)
    header = {"idempotency_key": "damaged", "sha256": hashlib.sha256(data).hexdigest()}
    with refused("DATA_LOSS", "sha256"):
        submit(client, header, {"data": data.upper(), "last": True})
    assert len(rows_of(client, client.submit_job(data, "damaged"), follow=True)) == 2
    for pieces, words in [
        ([], "no message"),
        ([{"data": data}], "no idempotency_key"),
        ([{"idempotency_key": "k", "sha256": "xyz"}], "64 hex digits"),
        ([{"idempotency_key": "k"}, {"idempotency_key": "other"}], "differs"),
    ]:
        with refused("INVALID_ARGUMENT", words):
            submit(client, *pieces)
    with refused("RESOURCE_EXHAUSTED", "--max-job-bytes"):
        submit(client, {"idempotency_key": "k", "offset": 64 << 30, "data": b"x"})
    with refused("FAILED_PRECONDITION", "failed"):
        rows_of(client, client.submit_job(b"\x1f\x8b not gzip after all"), follow=True)


def test_a_row_above_four_megabytes_reaches_a_default_client(client):
    name = "x" * 5_000_000
    job = client.submit_job(json.dumps({"prompt": "a", "max_tokens": 1, "user": name}).encode())
    [row] = rows_of(client, job, follow=True)
    assert row["response"]["body"]["user"] == name


def test_jobs_are_listed_in_pages(client):
    keys = [submit(client, {"idempotency_key": f"page-{index}"}).idempotency_key for index in range(103)]
    assert len(client.jobs.ListJobs(pb.ListJobsRequest()).jobs) == 100
    assert [job.idempotency_key for job in client.list_jobs()][-103:] == keys
    with refused("INVALID_ARGUMENT", "page_token"):
        client.jobs.ListJobs(pb.ListJobsRequest(page_token="next"))


def test_a_live_call_is_not_stuck_behind_a_job(client):
    job, waiting = client.submit_job(job_file(100, tokens=3000)), client.submit_job(job_file(1, name="waiting"))
    eventually(lambda: counters(client)["queued_requests"] and counters(client)["running_requests"] == 8)
    try:
        assert len(client.generate("live", greedy(5))[0].output_ids) == 5
        assert (client.get_job(job.job_id).finished_rows, counters(client)["queued_requests"] > 0) == (0, True)
        assert client.get_job(waiting.job_id).state == pb.JOB_STATE_QUEUED
    finally:
        client.delete_job(job.job_id)
    assert len(rows_of(client, waiting, follow=True)) == 1
    assert_becomes_idle(client)


def test_a_cancelled_job_keeps_its_rows_and_resumes(client):
    job = client.submit_job(job_file(200, tokens=30))
    eventually(lambda: client.get_job(job.job_id).finished_rows)
    job = client.cancel_job(job.job_id)
    assert_becomes_idle(client)
    early = list(client.results(job.job_id))
    assert job.state == pb.JOB_STATE_CANCELLED
    assert 0 < len(early) == job.finished_rows < 200
    with refused("FAILED_PRECONDITION", "cancelled"):
        rows_of(client, job, follow=True)
    client.resume_job(job.job_id)
    assert len(texts_of([row for row, _ in early] + rows_of(client, job, offset=early[-1][1], follow=True))) == 200


def test_a_full_disk_stops_a_job_that_resumes_later(server, client):
    rows_of(client, client.submit_job(job_file(20, name="compiled")), follow=True)
    process = psutil.Process(server.process.pid)
    limits = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (20_000, limits[1]))  # Writes past it fail as on a full disk.
    try:
        with refused("RESOURCE_EXHAUSTED", "disk is full"):
            client.submit_job(job_file(200, name="upload"))
        job = client.submit_job(job_file(100, name="disk"))
        with refused("FAILED_PRECONDITION", "output.jsonl cannot be written"):
            rows_of(client, job, follow=True)
        assert client.get_job(job.job_id).state == pb.JOB_STATE_FAILED
    finally:
        process.rlimit(psutil.RLIMIT_FSIZE, limits)
    assert len(texts_of(rows_of(client, client.resume_job(job.job_id), follow=True))) == 100
    assert len(texts_of(rows_of(client, client.submit_job(job_file(200, name="upload")), follow=True))) == 200


def test_the_folder_of_the_first_release_opens(twin, tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "jobs")
    with serving(twin, jobs_dir=str(folder)) as address, Client(address, timeout=60) as client:
        jobs = {job.idempotency_key: job for job in client.list_jobs()}
        assert list(jobs) == ["succeeded", "cancelled", "uploading", "started", "queued"]
        assert (jobs["succeeded"].state, jobs["cancelled"].state) == (pb.JOB_STATE_SUCCEEDED, pb.JOB_STATE_CANCELLED)
        assert sorted(texts_of(rows_of(client, jobs["succeeded"]))) == ["row-0", "row-1"]
        assert (jobs["uploading"].state, jobs["uploading"].input_bytes) == (pb.JOB_STATE_UPLOADING, 50)
        for job in (jobs["queued"], client.submit_job(job_file(2), "uploading")):
            assert len(texts_of(rows_of(client, job, follow=True))) == 2
        with refused("FAILED_PRECONDITION", "model was"):  # Another model began it.
            rows_of(client, jobs["started"], follow=True)
        assert len(rows_of(client, jobs["started"])) == 1


@pytest.mark.parametrize("job_id", ["", "..", "lock"])
def test_a_job_id_is_never_a_path(client, job_id):
    with refused("NOT_FOUND"):
        client.delete_job(job_id)
    with refused("NOT_FOUND"):
        list(client.results(job_id))

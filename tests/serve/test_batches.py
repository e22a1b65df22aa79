"""Files and batches through the openai package."""

import json
import random
import time

import openai
import pytest
from openai.types import Batch, FileObject

from benchmarks.serve import serving
from jaxserve.client import Client
from jaxserve.jobs.runner import run_job
from jaxserve.service import job_queue
from tests.jobs.files import request
from tests.serve.harness import GREETING, KEY, Server, error_of
from tests.sidecar.harness import eventually, job_file, texts_of


def submit(sdk, data, endpoint="/v1/completions", **more):
    file = sdk.files.create(file=("rows.jsonl", data), purpose="batch")
    return sdk.batches.create(input_file_id=file.id, endpoint=endpoint, completion_window="24h", **more)


def ended(sdk, batch):
    eventually(lambda: sdk.batches.retrieve(batch.id).status != "in_progress", 120)
    return Batch.model_validate(sdk.batches.retrieve(batch.id).to_dict(), strict=True)


def rows_of(sdk, file_id):
    return [json.loads(line) for line in sdk.files.content(file_id).content.splitlines()]


def test_a_batch_from_upload_to_deletion(web):
    sdk, rows = web.sdk, [request("good", "responses", input="Hi", temperature=0), request("other", prompt="a")]
    data, firsts = "\n".join(map(json.dumps, rows)).encode(), web.metric("jaxserve_time_to_first_token_seconds_count")
    begun = submit(sdk, data, "/v1/responses", metadata={"run": "1"})
    file = FileObject.model_validate(sdk.files.retrieve(begun.input_file_id).to_dict(), strict=True)
    assert (file.bytes, sdk.files.content(file.id).content, sdk.files.list().data[0].id) == (len(data), data, file.id)
    assert sdk.files.delete(file.id).deleted

    batch = ended(sdk, begun)
    assert (batch.status, batch.metadata, batch.completed_at >= batch.created_at) == ("completed", {"run": "1"}, True)
    assert batch.request_counts.to_dict() == {"total": 2, "completed": 1, "failed": 1}
    [good], [other] = rows_of(sdk, batch.output_file_id), rows_of(sdk, batch.error_file_id)
    assert good["response"]["body"]["output"][0]["content"][0]["text"] == GREETING
    assert "the batch's endpoint is /v1/responses" in other["error"]["message"]
    assert sdk.files.retrieve(batch.error_file_id).bytes == len(sdk.files.content(batch.error_file_id).content)
    assert web.metric("jaxserve_time_to_first_token_seconds_count") == firsts + 1
    with Client(web.grpc_address, token=KEY) as client:
        assert len(list(client.results(batch.id))) == 2

    assert web.http.delete(f"/v1/batches/{batch.id}").json()["deleted"]
    for path in (f"batches/{batch.id}", f"files/{file.id}", f"files/{batch.output_file_id}/content", "files/..%2Flock"):
        error_of(web.http.get(f"/v1/{path}"), 404)


def test_a_wrong_file_fails_and_a_long_batch_can_be_cancelled(web):
    wrong = ended(web.sdk, submit(web.sdk, b"%PDF-1.7"))
    assert (wrong.status, wrong.output_file_id) == ("failed", None) and "is a PDF" in wrong.errors.data[0].message
    long = submit(web.sdk, job_file(5000))
    eventually(lambda: web.sdk.batches.retrieve(long.id).request_counts.completed)
    cancelled = web.sdk.batches.cancel(long.id)
    assert cancelled.status == "cancelled"
    assert 0 < len(rows_of(web.sdk, cancelled.output_file_id)) == cancelled.request_counts.completed < 5000
    assert [batch.id for batch in web.sdk.batches.list(limit=1)][:2] == [long.id, wrong.id]
    with pytest.raises(openai.BadRequestError, match="purpose"):
        web.sdk.files.create(file=b"a", purpose="fine-tune")


def test_a_long_job_gives_way_to_a_short_one(caller, tmp_path, monkeypatch):
    monkeypatch.setattr(job_queue, "TURN_SECONDS", 0)
    with serving(caller, jobs_dir=tmp_path) as url, openai.OpenAI(base_url=f"{url}/v1", api_key="none") as sdk:
        long, short = submit(sdk, job_file(3000, tokens=100)), submit(sdk, job_file(2))
        assert ended(sdk, short).status == "completed"
        done = sdk.batches.retrieve(long.id).request_counts.completed
        eventually(lambda: 3000 > sdk.batches.retrieve(long.id).request_counts.completed > done)
        assert len(texts_of(rows_of(sdk, sdk.batches.cancel(long.id).output_file_id))) > done


@pytest.mark.slow
def test_a_batch_survives_sigkill_with_each_id_once(caller, caller_folder, tmp_path):
    (source := tmp_path / "in.jsonl").write_bytes(job_file(count := 1500, tokens=12))
    run_job(caller, source, tmp_path / "unbroken.jsonl")
    with Server(caller_folder, tmp_path) as server:  # Killed as soon as it has answered.
        batch = submit(server.ready().sdk, source.read_bytes())
    with Server(caller_folder, tmp_path) as server:
        eventually(lambda: server.ready().sdk.batches.retrieve(batch.id).request_counts.completed)
        time.sleep(random.uniform(0, 0.3))
        assert server.sdk.batches.retrieve(batch.id).status == "in_progress"
    with Server(caller_folder, tmp_path) as server:
        rows = rows_of(server.sdk, ended(server.ready().sdk, batch).output_file_id)
        assert server.sdk.files.content(batch.input_file_id).content == source.read_bytes()
    assert len(rows) == count
    assert texts_of(rows) == texts_of(map(json.loads, (tmp_path / "unbroken.jsonl").read_bytes().splitlines()))

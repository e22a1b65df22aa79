"""Input files as people save them."""

import gzip
import json
import threading

import pytest

from jaxserve.jobs.rows import Input
from jaxserve.jobs.runner import JobError, RequestLimits, run_job
from tests.jobs.files import request, write

ROWS = [request("é", prompt="café \u2028 🙂"), request(7, prompt="b"), {"prompt": "c"}]
TEXT = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
SAME_JOB = {
    "mark": TEXT.encode("utf-8-sig"),
    "joined marks": b"".join(f"{line}\n".encode("utf-8-sig") for line in TEXT.split("\n")[:-1]),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16 unmarked": TEXT.encode("utf-16-be"),
    "no last newline": TEXT[:-1].encode(),
    "blank last lines": f"{TEXT}\n  \n".encode(),
    "gzip": gzip.compress(TEXT.encode("utf-16")),
    "array": json.dumps(ROWS, ensure_ascii=False).encode("utf-8-sig"),
}


def opened(path, data):
    path.write_bytes(data)
    source = Input(path, RequestLimits(), threading.Event())
    rows = source.rows(bytearray([1]) * source.count)
    return source.sha256, [(row.custom_id, row.body.get("prompt"), row.problem) for row in rows]


@pytest.mark.parametrize("form", SAME_JOB)
def test_a_file_saved_another_way_is_the_same_job(tmp_path, form):
    digest, rows = opened(tmp_path / "in", SAME_JOB[form])
    assert rows == [("é", "café \u2028 🙂", None), (7, "b", None), ("3", "c", None)]
    assert digest == opened(tmp_path / "plain", TEXT.encode())[0]


def test_bare_rows_are_numbered_by_line_or_by_item(tmp_path):
    assert opened(tmp_path / "in", b'\n{"prompt":"a"}\n\n{"prompt":"b"}')[1] == [("2", "a", None), ("4", "b", None)]
    indented = json.dumps([{"prompt": "a"}, {"custom_id": 5.0, "prompt": "b"}], indent=2).encode()
    assert opened(tmp_path / "in", indented)[1] == [("1", "a", None), (5, "b", None)]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (gzip.compress(TEXT.encode())[:-12], "cannot be read"),
        (b'[{"prompt": "a"},', "starts as a JSON array"),
        (b"\n", "no rows"),
    ],
)
def test_a_file_that_was_cut_short_is_refused_before_the_output_exists(tmp_path, data, cause):
    (tmp_path / "in").write_bytes(data)
    with pytest.raises(JobError, match=cause):
        run_job(None, tmp_path / "in", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("rows", [ROWS[:2], [*ROWS, ROWS[2]], ROWS[::-1]])
def test_a_change_between_the_two_readings_is_caught(tmp_path, rows):
    source = Input(write(tmp_path / "in", ROWS), RequestLimits(), threading.Event())
    write(tmp_path / "in", rows)
    with pytest.raises(JobError, match="changed while the job ran"):
        list(source.rows(bytearray([1, 1, 1])))

"""Writing a job's input and reading its output."""

import json

from jaxserve.jobs.runner import run_job

SMALL = {"page_size": 16, "chunked_prefill_size": 16, "max_running_requests": 4, "max_total_tokens": 256}
"""Engine options that need few programs."""


def request(custom_id, url="completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": f"/v1/{url}", "body": body}


def id_rows(count, tokens=4):
    """Sampled, with no seed."""
    return [request(f"r{n}", prompt=[n % 150, n % 7, 3], max_tokens=tokens) for n in range(count)]


def write(path, rows):
    path.write_bytes(b"".join((row if isinstance(row, bytes) else json.dumps(row).encode()) + b"\n" for row in rows))
    return path


def read(path):
    """In the input's order. NaN and infinities, which are not JSON, fail."""

    def refuse(constant):
        raise AssertionError(constant)

    text = path.read_text("utf-8")
    assert text.endswith("\n") or not text
    rows = [json.loads(line, parse_constant=refuse) for line in text.splitlines()]
    return sorted(rows, key=lambda row: int(row["id"].removeprefix("batch_req_")))


def bodies(rows):
    assert [row["error"] for row in rows] == [None] * len(rows)
    return [row["response"]["body"] for row in rows]


def answers(*paths):
    """Sorted pairs of an id and its tokens, so that a repeated row shows."""
    rows = [row for path in paths for row in read(path)]
    return sorted((r["custom_id"], b["choices"][0]["token_ids"]) for r, b in zip(rows, bodies(rows), strict=True))


def run(engine, folder, rows, **options):
    """The summary and the output's rows."""
    summary = run_job(engine, write(folder / "in.jsonl", rows), folder / "out.jsonl", **options)
    return summary, read(folder / "out.jsonl")

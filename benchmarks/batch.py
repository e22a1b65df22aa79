"""The batch runner's own costs: memory and time as a job grows, and resuming a long one."""

import argparse
import ctypes
import gc
import itertools
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from benchmarks.common import runners
from benchmarks.common.report import print_table
from benchmarks.common.shapes import SHAPES
from benchmarks.common.workloads import Generate, Timer, offline
from jaxserve.jobs.runner import Summary, run_job


def through_batch(engine: Any, folder: str | Path) -> Generate:
    """Each call is a new job in `folder`. Writing its input and checking its counts are part of the call."""
    folder, calls = Path(tempfile.mkdtemp(dir=folder)), itertools.count()

    def generate(prompts: list[list[int]], new_tokens: list[int], **sampling: float) -> None:
        source = folder / f"{next(calls)}.jsonl"
        with source.open("w") as file:
            for index, (prompt, count) in enumerate(zip(prompts, new_tokens, strict=True)):
                print(_row(index, prompt, {"temperature": 0, **sampling, "max_tokens": count}), file=file)
        summary = run_job(engine, source, source.with_suffix(".out"))
        if summary.failed or not summary.finished or summary.completion_tokens != sum(new_tokens):
            raise RuntimeError(f"Rows failed or ended early: {summary}")

    return generate


def _row(index: int, prompt: list[int], params: dict[str, Any]) -> str:
    body = {"prompt": prompt, "ignore_eos": True, **params}
    return json.dumps({"custom_id": f"request-{index}", "method": "POST", "url": "/v1/completions", "body": body})


def _write_short_rows(path: Path, count: int) -> None:
    with path.open("w") as file:
        for index in range(count):
            print(_row(index, [index % 509, index % 503, 7, 8], {"max_tokens": 1, "temperature": 0}), file=file)


def small_engine() -> Any:
    """With few programs, all compiled beforehand."""
    sizes = {"context_length": 16, "max_running_requests": 32, "chunked_prefill_size": 128}
    engine = runners.dummy_engine(SHAPES["tiny"], device="cpu", **sizes)
    for count in (1, 2, 3, 5, 9, 17, 32):
        engine.generate(None, {"max_new_tokens": 1, "temperature": 0}, [[1, 2, 3, 4]] * count)
    return engine


class Cost(NamedTuple):
    seconds: float
    processor_seconds: float
    megabytes: float
    """How far the resident memory rose, at its peak."""


def _cost(engine: Any, source: Path, output: Path, first: int, last: int) -> Cost:
    """Of a job that goes from `first` rows done to `last`. Needs Linux with glibc."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Else the job would grow, unseen, into what earlier work has freed.
    process, seen, programs = psutil.Process(), list[Summary](), engine.get_server_info()["programs"]
    before = peak = process.memory_info().rss
    started, busy = time.perf_counter(), time.process_time()
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(run_job, engine, source, output, on_progress=seen.append)
        while wait([job], 0.02).not_done:
            peak = max(peak, process.memory_info().rss)
    if (job.result().failed, seen[0].done, seen[-1].done) != (0, first, last):
        raise RuntimeError(f"The job went from {seen[0]} to {seen[-1]}")
    if engine.get_server_info()["programs"] != programs:
        raise RuntimeError("A program was compiled while the job was measured")
    return Cost(time.perf_counter() - started, time.process_time() - busy, (peak - before) / 1e6)


def measure_job(engine: Any, rows: int) -> Cost:
    with tempfile.TemporaryDirectory() as folder:
        _write_short_rows(source := Path(folder, "in.jsonl"), rows)
        return _cost(engine, source, Path(folder, "out.jsonl"), 0, rows)


def measure_jobs(sizes: list[int]) -> list[Cost]:
    with small_engine() as engine:
        return [measure_job(engine, rows) for rows in sizes]


def measure_resume(engine: Any, rows: int) -> Cost:
    """Of a job with `rows` done and 100 to go. The finished rows are copies of one real result, with their own ids."""
    with tempfile.TemporaryDirectory() as folder:
        source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
        _write_short_rows(source, rows + 100)
        run_job(engine, source, output, shard=(0, rows + 100))
        record = Path(f"{output}.job.json")
        record.write_text(record.read_text().replace(f"0/{rows + 100}", "0/1"))
        result = json.loads(output.read_bytes())
        with output.open("w") as file:
            for index in range(rows):
                print(json.dumps(result | {"id": f"batch_req_{index}", "custom_id": f"request-{index}"}), file=file)
        return _cost(engine, source, output, rows, rows + 100)


def compare_offline(shape: str, shrink: int, runs: int) -> None:
    """The two take turns, after one untimed run each."""
    with runners.dummy_engine(SHAPES[shape]) as engine, tempfile.TemporaryDirectory() as folder:
        ways = {"Engine.generate": runners.engine_generate(engine), "run_job": through_batch(engine, folder)}
        timers = [Timer(way, SHAPES[shape]["vocab_size"], seed) for seed, way in enumerate(ways.values())]
        table = []
        for run in range(runs + 1):
            programs = engine.get_server_info()["programs"]
            direct, batch = (offline(shrink=shrink).measure(timer) for timer in timers)
            compiled = engine.get_server_info()["programs"] - programs
            table += [[direct, batch, batch / direct, str(compiled)]] if run else []
        print_table([*(f"{name}, tokens/s" for name in ways), "Ratio", "Programs compiled"], table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--offline", choices=SHAPES, help="Instead, compare this shape with Engine.generate.")
    parser.add_argument("--shrink", type=int, default=1, help="Divides the offline lengths, for a dry run.")
    parser.add_argument("--runs", type=int, default=3, help="Of the offline workload.")
    arguments = parser.parse_args()
    if arguments.offline:
        compare_offline(arguments.offline, arguments.shrink, arguments.runs)
        return
    with small_engine() as engine:
        table = [[f"{rows:,} rows", *measure_job(engine, rows)] for rows in (10_000, 100_000)]
        table.append(["resume past 1,000,000 rows", *measure_resume(engine, 1_000_000)])
    print_table(["Job", "Seconds", "Processor seconds", "Added MB"], table)


if __name__ == "__main__":
    main()

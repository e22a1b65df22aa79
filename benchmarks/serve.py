"""Streams over HTTP beside the engine's own calls: the offline workload's throughput, and the time to a first token."""

import argparse
import asyncio
import json
import multiprocessing
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

from benchmarks.common import runners
from benchmarks.common.http_client import stream_all
from benchmarks.common.report import print_table
from benchmarks.common.shapes import SHAPES
from benchmarks.common.workloads import Timer, offline
from benchmarks.sidecar import running
from jaxserve.serve.options import HttpOptions
from jaxserve.serve.server import HttpServer

_FIRST_TOKENS = 30


@contextmanager
def serving(engine: Any, **options: Any) -> Iterator[str]:
    """Serves `engine` from a thread of this process, and yields the URL."""
    own = HttpOptions(port=0, **options)
    with running(engine, own, lambda service: HttpServer(service, own)) as address:
        yield f"http://{address}"


def measure(engine: Any, vocab_size: int, runs: int, shrink: int) -> list[list[Any]]:
    """The clients have a process of their own, as real ones do."""
    workload, spawn = offline(shrink=shrink), multiprocessing.get_context("spawn")
    with serving(engine) as url, ProcessPoolExecutor(1, spawn) as clients:

        def over_http(prompts: list[list[int]], new_tokens: list[int], **sampling: float) -> list[float]:
            return clients.submit(stream_all, url, prompts, new_tokens, sampling).result()

        async def in_process(prompt: list[int]) -> float:
            started = time.perf_counter()
            params = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
            stream = await engine.async_generate(None, params, prompt, stream=True)
            return min([time.perf_counter() async for _ in stream]) - started

        ways: list[Any] = [runners.engine_generate(engine), over_http]
        timers = [Timer(way, vocab_size, seed) for seed, way in enumerate(ways)]
        for timer in timers:
            timer([8] * 64, [4] * 64)
        rates = zip(*([workload.measure(timer) for timer in timers] for _ in range(runs)), strict=True)
        prompts = [[start % vocab_size] * 128 for start in range(_FIRST_TOKENS)]
        own = statistics.median(asyncio.run(in_process(prompt)) for prompt in prompts)
        engine.flush_cache()
        served = statistics.median(over_http([prompt], [4])[0] for prompt in prompts)
    direct, streamed = map(statistics.median, rates)
    return [
        [f"Offline, {workload.unit}", direct, streamed, f"{streamed / direct:.1%}"],
        ["First token, ms", 1000 * own, 1000 * served, f"{1000 * (served - own):+.2f}"],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--runs", type=int, default=3, help="Each figure is the median of this many, taken in turn.")
    parser.add_argument("--shrink", type=int, default=1, help="Divides every length, for a dry run.")
    parser.add_argument("--options", type=json.loads, default={}, help="Engine keywords, as a JSON object.")
    arguments = parser.parse_args()
    shape = SHAPES[arguments.shape]
    with runners.dummy_engine(shape, **arguments.options) as engine:
        engine.warmup()
        rows = measure(engine, shape["vocab_size"], arguments.runs, arguments.shrink)
    print_table(["Workload", "Engine", "Streamed over HTTP", "Difference"], rows)


if __name__ == "__main__":
    main()

"""The engine workloads on a named shape with random weights, beside their limits and beside SGLang."""

import argparse
import asyncio
import contextlib
import functools
import importlib.util
import json
import multiprocessing
import os
import platform
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.common import runners, streams
from benchmarks.common.limits import Costs
from benchmarks.common.report import print_table
from benchmarks.common.shapes import SHAPES
from benchmarks.common.workloads import Timer, further_workloads, workloads

_COLD_ROWS = ("start", "warmup", "pause")
_LOAD = 0.8
"""Requests arrive at this part of jaxserve's offline rate, for both engines."""


def in_own_process[T](function: Callable[..., T], *arguments: Any) -> T:
    """Each framework wants the whole GPU, and gives it back only when its process ends."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def first_token_time(shape: str) -> float:
    engine = runners.dummy_engine(SHAPES[shape])
    engine.generate(input_ids=list(range(32)), sampling_params={"max_new_tokens": 1})
    return time.time()


def seconds_to_start(shape: str) -> float:
    started = time.time()
    return in_own_process(first_token_time, shape) - started


def seconds_to_warm_up(shape: str) -> float:
    with runners.dummy_engine(SHAPES[shape]) as engine:
        return engine.warmup()["seconds"]


def longest_pause(shape: str, shrink: int) -> float:
    with runners.dummy_engine(SHAPES[shape]) as engine:
        return asyncio.run(streams.longest_pause(engine, SHAPES[shape]["vocab_size"], shrink)) / 1e3


def measure_cold(name: str, shape: str, shrink: int) -> dict[str, float]:
    """In seconds, each in a new process whose caches of programs are empty."""
    with (
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, JAXSERVE_CACHE_DIR=empty, CUDA_CACHE_PATH=empty),
    ):
        if name == "start":
            return {f"start, {state}": seconds_to_start(shape) for state in ("cold", "warm")}
        if name == "warmup":
            return {"warmup(), cold": in_own_process(seconds_to_warm_up, shape)}
        return {"longest pause, cold": in_own_process(longest_pause, shape, shrink)}


def steady(engine: Any, measure: Callable[[], float], runs: int) -> float:
    """The median of so many runs in which nothing was compiled."""
    values: list[float] = []
    while len(values) < runs:
        programs, value = engine.get_server_info()["programs"], measure()
        while (info := engine.get_server_info())["programs_pending"]:
            time.sleep(0.05)
        values += [value] * (info["programs"] == programs)
    return statistics.median(values)


@contextlib.contextmanager
def on_one_core() -> Iterator[None]:
    def hold(cores: set[int]) -> None:
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cores)

    hold({max(cores := os.sched_getaffinity(0))})
    try:
        yield
    finally:
        hold(cores)


def measure_jaxserve(names: list[str], arguments: argparse.Namespace) -> dict[str, float]:
    config, shrink, figures = SHAPES[arguments.shape], arguments.shrink, dict[str, float]()
    with runners.dummy_engine(config, **arguments.options) as engine:
        print(
            "{device_kind}, {dtype}, kernels {kernels}, cache of {max_total_tokens:,} tokens".format(
                **engine.get_server_info()
            )
        )
        timer = Timer(runners.engine_generate(engine), config["vocab_size"])
        if not arguments.lazy:
            print("warmup(): {programs} programs in {seconds:.1f} s".format(**engine.warmup()), flush=True)
        for name in names:
            measure = functools.partial((workloads(shrink) | further_workloads(shrink))[name].measure, timer)
            figures[name] = steady(engine, measure, arguments.runs)
            print(f"jaxserve {name}: {figures[name]:.5g}", file=sys.stderr, flush=True)
            if arguments.one_core and name.startswith("decode"):
                with on_one_core():
                    figures[f"{name}, one core"] = steady(engine, measure, arguments.runs)
        if "arrivals" in arguments.only:
            figures |= asyncio.run(streams.arrivals(engine, config["vocab_size"], _LOAD * figures["offline"], shrink))
        if engine.model.experts_per_token:
            runners.print_distinct_experts("jaxserve", engine, config, shrink)
        return figures


def measure_sglang(names: list[str], rate: float, arguments: argparse.Namespace) -> tuple[str, dict[str, float]]:
    """Its version, or why it has no figures; and those."""
    if not (python := arguments.sglang_python) or not names:
        return "not run", {}
    job = {"names": names, "rate": rate, "options": arguments.sglang_options}
    job |= {name: getattr(arguments, name) for name in ("shape", "shrink", "runs")}
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "job.json")).write_text(json.dumps(job))
        subprocess.run([*shlex.split(python), "-m", "benchmarks.common.sglang_peer", file], check=False)
        result = json.loads(file.read_text())
    return result.get("version", "failed"), result.get("figures", {})


def host() -> str:
    with contextlib.suppress(OSError):
        if found := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return f"{found[1]}, {os.cpu_count()} cores"
    return f"{platform.machine()}, {os.cpu_count()} cores"


def main() -> None:
    usual, installed = [*workloads(), "arrivals", *_COLD_ROWS], importlib.util.find_spec("sglang")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--only", nargs="+", choices=[*usual, *further_workloads()], default=usual, help="The rows.")
    parser.add_argument("--runs", type=int, default=3, help="A workload's figure is the median of this many.")
    parser.add_argument("--shrink", type=int, default=1, help="Divides every length, for a dry run.")
    parser.add_argument("--lazy", action="store_true", help="Leave out warmup().")
    parser.add_argument("--one-core", action="store_true", help="Also time the decode rows on one core of the host.")
    parser.add_argument("--options", type=json.loads, default={}, help="Engine keywords, as a JSON object.")
    parser.add_argument(
        "--sglang-python",
        default=shlex.quote(sys.executable) if installed else "",
        help="The command of a Python that has SGLang; by default this one, if it does. Empty leaves SGLang out.",
    )
    parser.add_argument("--sglang-options", type=json.loads, default={}, help="Its engine's keywords.")
    arguments = parser.parse_args()
    if "arrivals" in arguments.only and "offline" not in arguments.only:
        parser.error("arrivals takes its rate from the offline row, so name that too")
    shape, table = arguments.shape, workloads(arguments.shrink) | further_workloads(arguments.shrink)
    names = [name for name in arguments.only if name in table]

    ours = in_own_process(measure_jaxserve, names, arguments) if names else {}
    version, theirs = measure_sglang(names, _LOAD * ours["offline"] if "arrivals" in arguments.only else 0, arguments)
    costs, rows = Costs.of(SHAPES[shape]), []
    for name, value in ours.items():
        unit, limit = (table[name].unit, table[name].limit(costs)) if name in table else ("ms", None)
        peer = theirs.get(name)
        rows.append([name, unit, value, limit, peer, peer and (value / peer if unit == "tokens/s" else peer / value)])
    for name in (name for name in arguments.only if name in _COLD_ROWS):
        rows += [[row, "s", value, *[None] * 3] for row, value in measure_cold(name, shape, arguments.shrink).items()]
    print(f"{shape}, on a host with {host()}")
    print_table(["Workload", "Unit", "jaxserve", "H100 limit", f"SGLang {version}", "Speed over SGLang's"], rows)


if __name__ == "__main__":
    main()

"""The engine workloads on a named shape with random weights, beside their limits and beside transformers."""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import numpy as np

from benchmarks import runners
from benchmarks.report import print_table
from benchmarks.shapes import SHAPES, Costs
from benchmarks.workloads import Timer, growth_workloads, workloads


def in_own_process[T](function: Callable[..., T], *arguments: Any) -> T:
    """Each framework wants the whole GPU, and gives it back only when its process ends."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def first_token_time(shape: str) -> float:
    engine = runners.dummy_engine(SHAPES[shape])
    engine.generate(input_ids=list(range(32)), sampling_params={"max_new_tokens": 1})
    return time.time()


def measure_start(shape: str) -> float:
    started = time.time()
    return in_own_process(first_token_time, shape) - started


def cold_and_warm_starts(shape: str, runs: int) -> dict[str, float]:
    times: dict[str, list[float]] = {"cold": [], "warm": []}
    for _ in range(runs):
        with (
            tempfile.TemporaryDirectory() as empty,
            mock.patch.dict(os.environ, JAXSERVE_CACHE_DIR=empty, CUDA_CACHE_PATH=empty),
        ):
            for values in times.values():
                values.append(measure_start(shape))
        print(f"start: {times['cold'][-1]:.1f} s, then {times['warm'][-1]:.1f} s", file=sys.stderr, flush=True)
    return {state: statistics.median(values) for state, values in times.items()}


def distinct_experts(engine: Any, shrink: int) -> list[int]:
    """How many experts each layer uses in the last step of `decode-64`. Lopsided routing would flatter the times."""
    prompts = np.random.default_rng(0).integers(0, engine.model.config.vocab_size, (64, 896 // shrink))
    results = engine.generate(
        None, {"temperature": 0, "max_new_tokens": 256 // shrink + 1}, prompts, return_routed_experts=True
    )
    last = np.stack([result["meta_info"]["routed_experts"][-1] for result in results], axis=1)
    return [len(np.unique(layer)) for layer in last if layer.min() >= 0]


def measure_jaxserve(names: list[str], arguments: argparse.Namespace) -> dict[str, float]:
    shape = arguments.shape
    with runners.dummy_engine(SHAPES[shape], **arguments.options) as engine:
        info = engine.get_server_info()
        print(
            f"{info['device_kind']}, {info['dtype']}, kernels {info['kernels']}, cache of "
            f"{info['max_total_tokens']:,} tokens"
        )
        timer = Timer(runners.engine_generate(engine), SHAPES[shape]["vocab_size"])
        if not arguments.lazy:
            print("warmup(): {programs} programs in {seconds:.1f} s".format(**engine.warmup()), flush=True)
            timer([8] * 64, [4] * 64)
        figures = {}
        for name in names:
            workload = (workloads(arguments.shrink) | growth_workloads(arguments.shrink))[name]
            if arguments.lazy:
                workload.measure(timer)
            programs = engine.get_server_info()["programs"]
            values = [workload.measure(timer) for _ in range(arguments.runs)]
            if engine.get_server_info()["programs"] != programs:
                raise RuntimeError(f"A program was compiled while {name} was timed")
            print(f"jaxserve {name}: {', '.join(f'{value:.5g}' for value in values)}", file=sys.stderr, flush=True)
            figures[name] = statistics.median(values)
        if engine.model.experts_per_token:
            print(f"distinct experts a layer at batch 64: {distinct_experts(engine, arguments.shrink)}", flush=True)
        return figures


def measure_transformers(shape: str, names: list[str], shrink: int) -> dict[str, float | str]:
    import torch

    timer = Timer(runners.transformers_generate(runners.dummy_transformers(SHAPES[shape])), SHAPES[shape]["vocab_size"])
    # cuDNN's attention plans again for every new length, which in decode is every step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    figures: dict[str, float | str] = {}
    for name in names:
        workload = workloads(shrink, for_transformers=True)[name]
        try:
            workload.measure(
                lambda lengths, counts, **sampling: timer(lengths, [min(n, 2) for n in counts], **sampling)
            )
            figures[name] = workload.measure(timer)
        except torch.OutOfMemoryError:
            figures[name] = "out of memory"
        torch.cuda.empty_cache()
        print(f"transformers {name}: {figures[name]}", file=sys.stderr, flush=True)
    return figures


def main() -> None:
    every = [*workloads(), "start"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument(
        "--only", nargs="+", choices=[*every, *growth_workloads()], default=every, help="The rows to measure."
    )
    parser.add_argument(
        "--peer", nargs="*", choices=workloads(), help="The rows that transformers runs; all by default."
    )
    parser.add_argument("--runs", type=int, default=3, help="jaxserve's figure is the median of this many.")
    parser.add_argument("--shrink", type=int, default=1, help="Divides every length, for a dry run.")
    parser.add_argument("--lazy", action="store_true", help="Run each row once untimed, in place of warmup().")
    parser.add_argument("--options", type=json.loads, default={}, help="Engine keywords, as a JSON object.")
    arguments = parser.parse_args()
    shape, shrink = arguments.shape, arguments.shrink
    names = [name for name in arguments.only if name != "start"]

    starts = cold_and_warm_starts(shape, arguments.runs) if "start" in arguments.only else {}
    rows = [[f"start, {state} cache", "s", seconds, None, None] for state, seconds in starts.items()]
    ours = in_own_process(measure_jaxserve, names, arguments) if names else {}
    peer_names = [name for name in names if name in every] if arguments.peer is None else arguments.peer
    theirs = in_own_process(measure_transformers, shape, peer_names, shrink) if peer_names else {}
    costs, table = Costs.of(SHAPES[shape]), workloads(shrink) | growth_workloads(shrink)
    rows[:0] = [[name, table[name].unit, ours[name], table[name].limit(costs), theirs.get(name)] for name in names]
    print_table(["Workload", "Unit", "jaxserve", "H100 limit", "transformers"], rows)


if __name__ == "__main__":
    main()

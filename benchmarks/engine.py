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

import numpy as np

from benchmarks import runners
from benchmarks.report import print_table
from benchmarks.shapes import SHAPES, Costs
from benchmarks.workloads import Timer, workloads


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


def distinct_experts(engine: Any, batch: int = 64) -> list[int]:
    """How many experts each layer uses in the last of a few decode steps. Lopsided routing would flatter the times."""
    prompts = np.random.default_rng(0).integers(0, engine.model.config.vocab_size, (batch, 64))
    results = engine.generate(None, {"temperature": 0, "max_new_tokens": 64}, prompts, return_routed_experts=True)
    last = np.stack([result["meta_info"]["routed_experts"][-1] for result in results], axis=1)
    return [len(np.unique(layer)) for layer in last if layer.min() >= 0]


def measure_jaxserve(shape: str, names: list[str], runs: int, shrink: int, options: dict[str, Any]) -> dict[str, float]:
    with runners.dummy_engine(SHAPES[shape], **options) as engine:
        warmup, info = engine.warmup(), engine.get_server_info()
        print(
            f"{info['device_kind']}, {info['dtype']}, kernels {info['kernels']}, cache of "
            f"{info['max_total_tokens']:,} tokens"
        )
        print(
            f"warmup(): {warmup['programs']} programs, {info['compilations']} compiled, {warmup['seconds']:.1f} s",
            flush=True,
        )
        timer = Timer(runners.engine_generate(engine), SHAPES[shape]["vocab_size"])
        timer([8] * 64, [4] * 64)
        if engine.model.experts_per_token:
            print(f"distinct experts a layer at batch 64: {distinct_experts(engine)}", flush=True)
        figures = {}
        for name in names:
            values = [workloads(shrink)[name].measure(timer) for _ in range(runs)]
            print(f"jaxserve {name}: {', '.join(f'{value:.5g}' for value in values)}", file=sys.stderr, flush=True)
            figures[name] = statistics.median(values)
        if engine.get_server_info()["compilations"] != info["compilations"]:
            raise RuntimeError("A program was compiled after warmup()")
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
    parser.add_argument("--only", nargs="+", choices=every, default=every, help="The rows to measure.")
    parser.add_argument(
        "--peer", nargs="*", choices=workloads(), help="The rows that transformers runs; all by default."
    )
    parser.add_argument("--runs", type=int, default=3, help="jaxserve's figure is the median of this many.")
    parser.add_argument("--shrink", type=int, default=1, help="Divides every length, for a dry run.")
    parser.add_argument("--options", type=json.loads, default={}, help="Engine keywords, as a JSON object.")
    arguments = parser.parse_args()
    shape, shrink = arguments.shape, arguments.shrink
    names = [name for name in arguments.only if name != "start"]

    rows = []
    if "start" in arguments.only:
        with tempfile.TemporaryDirectory() as empty:
            before = dict(os.environ)
            os.environ.update(JAXSERVE_CACHE_DIR=empty, CUDA_CACHE_PATH=empty)
            rows = [[f"start, {state} cache", "s", measure_start(shape), None, None] for state in ("cold", "warm")]
            os.environ.clear()
            os.environ.update(before)
        print(f"start: {rows[0][2]:.1f} s, then {rows[1][2]:.1f} s", file=sys.stderr, flush=True)
    ours = in_own_process(measure_jaxserve, shape, names, arguments.runs, shrink, arguments.options) if names else {}
    peer_names = names if arguments.peer is None else arguments.peer
    theirs = in_own_process(measure_transformers, shape, peer_names, shrink) if peer_names else {}
    costs, table = Costs.of(SHAPES[shape]), workloads(shrink)
    rows[:0] = [[name, table[name].unit, ours[name], table[name].limit(costs), theirs.get(name)] for name in names]
    print_table(["Workload", "Unit", "jaxserve", "H100 limit", "transformers"], rows)


if __name__ == "__main__":
    main()

"""A long prefix that comes back from the host's memory, beside one that is computed; and what offloading costs."""

import argparse
import functools
import statistics
import time

import numpy as np

from benchmarks.common import runners
from benchmarks.common.report import print_table
from benchmarks.common.shapes import SHAPES
from benchmarks.common.workloads import Timer, offline
from benchmarks.engine import in_own_process, steady


def restored(arguments: argparse.Namespace) -> tuple[float, float, float]:
    """Milliseconds to compute a prompt and to bring it back; and how far its logprobs then are from a device hit's."""
    config, length, random = SHAPES[arguments.shape], 32_768 // arguments.shrink, np.random.default_rng(0)
    options = {"max_total_tokens": length + 128, "hicache_size": arguments.gigabytes}
    with runners.dummy_engine(config, **options) as engine:

        def first_token(prompt: list[int]) -> tuple[float, float]:
            started = time.perf_counter()
            result = engine.generate(None, {"temperature": 0, "max_new_tokens": 1}, prompt, return_logprob=True)
            return 1e3 * (time.perf_counter() - started), result["meta_info"]["output_token_logprobs"][0][0]

        def run() -> tuple[float, float, float]:
            engine.flush_cache()
            prompt, evicting = random.integers(0, config["vocab_size"], (2, length + 1)).tolist()
            (computed, _), (_, want) = first_token(prompt), first_token(prompt)
            first_token(evicting)
            back, got = first_token(prompt)
            return computed, back, abs(got - want)

        engine.warmup()
        computed, back, errors = zip(*(run() for _ in range(arguments.runs)), strict=True)
        return statistics.median(computed), statistics.median(back), max(errors)


def offline_rate(arguments: argparse.Namespace, gigabytes: float | None) -> float:
    """The first two runs fill the device's cache, so that later ones evict."""
    config, workload = SHAPES[arguments.shape], offline(arguments.shrink)
    with runners.dummy_engine(config, hicache_size=gigabytes) as engine:
        measure = functools.partial(workload.measure, Timer(runners.engine_generate(engine), config["vocab_size"]))
        steady(engine, measure, 1)
        return steady(engine, measure, arguments.runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--gigabytes", type=float, default=32, help="Of the host's cache.")
    parser.add_argument("--runs", type=int, default=3, help="Each figure is the median of this many.")
    parser.add_argument("--shrink", type=int, default=1, help="Divides every length, for a dry run.")
    arguments = parser.parse_args()
    computed, back, error = in_own_process(restored, arguments)
    plain, offloading = (in_own_process(offline_rate, arguments, size) for size in (None, arguments.gigabytes))
    rows = [
        ["A long prefix, ms", computed, back, computed / back],
        ["Offline, tokens/s", plain, offloading, offloading / plain],
    ]
    print_table(["Workload", "Without the host's cache", "With it", "Speed ratio"], rows)
    print(f"The first logprob differs by at most {error:.2g} from that after a hit on the device.")


if __name__ == "__main__":
    main()

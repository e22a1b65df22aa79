"""Where a workload's GPU time goes, kernel by kernel."""

import argparse
import re
from collections import Counter
from collections.abc import Callable

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from benchmarks.common import runners
from benchmarks.common.report import print_table
from benchmarks.common.shapes import SHAPES
from benchmarks.common.workloads import Timer


def print_hotspots(work: Callable[[], object], steps: int, top: int = 25) -> None:
    """Profiles `work`, and prints times divided by `steps`. A kernel that starts early is not charged for its wait.

    PyTorch's profiler sees every kernel of the process. JAX's own cannot start with CUDA 13.0's CUPTI.
    """
    with profile(activities=[ProfilerActivity.CUDA]) as profiled:
        work()
    on_device = (event for event in profiled.profiler.kineto_results.events() if event.device_type() == DeviceType.CUDA)
    events = sorted((event.start_ns(), event.duration_ns(), event.name()) for event in on_device)
    times, counts, reached = Counter[str](), Counter[str](), 0
    for start, duration, whole_name in events:
        name = re.sub(r"[_.]+\d+$", "", whole_name)[:70]
        times[name] += max(start + duration - max(start, reached), 0)
        counts[name] += 1
        reached = max(reached, start + duration)
    each = 1e3 * steps
    rows = [[name, ns / each, counts[name] / steps, ns / 1e3 / counts[name]] for name, ns in times.most_common(top)]
    rows += [
        ["all kernels", times.total() / each, counts.total() / steps, None],
        ["first start to last end", (reached - events[0][0]) / each, None, None],
    ]
    print_table(["Kernel", "µs a step", "Launches a step", "µs each"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--batch", type=int, nargs="*", default=[1, 64], help="Decode batches to profile.")
    parser.add_argument("--prompt", type=int, default=1024)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("it needs an NVIDIA GPU, and a PyTorch that sees it")
    with runners.dummy_engine(SHAPES[arguments.shape]) as engine:
        profile_engine(engine, arguments.batch, arguments.prompt)


def profile_engine(engine: object, batches: list[int], prompt: int, steps: int = 64) -> None:
    generate, vocab_size = runners.engine_generate(engine), engine.model.config.vocab_size
    for batch in batches:

        def work(batch: int = batch) -> None:
            # The same prompts each time: they come from the prefix cache, which leaves only decode steps.
            Timer(generate, vocab_size, seed=batch)([prompt + 1] * batch, [steps] * batch)

        work()
        work()
        print(f"\nDecode, batch {batch}")
        print_hotspots(work, steps)
    timer = Timer(generate, vocab_size, seed=0)
    timer([2 * prompt] * 4, [1] * 4)
    print(f"\nPrefill, 4 x {2 * prompt}")
    print_hotspots(lambda: timer([2 * prompt] * 4, [1] * 4), 1)


if __name__ == "__main__":
    main()

"""Where a workload's GPU time goes, kernel by kernel."""

import argparse
import re
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import jax

from benchmarks.common import runners
from benchmarks.common.report import print_table
from benchmarks.common.shapes import SHAPES
from benchmarks.common.workloads import Timer


def print_hotspots(work: Callable[[], object], steps: int, top: int = 25) -> None:
    """Profiles `work`, and prints times divided by `steps`."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            work()
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    planes = [plane for plane in profile.planes if "GPU" in plane.name] or profile.planes
    events = [event for plane in planes for line in plane.lines if "XLA " not in line.name for event in line.events]
    times: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for event in events:
        name = re.sub(r"[_.]\d+$", "", event.name)[:70]
        times[name] += event.duration_ns / 1e3 / steps
        counts[name] += 1
    span = (max(event.end_ns for event in events) - min(event.start_ns for event in events)) / 1e3 / steps
    rows = [[name, time, counts[name] / steps, time * steps / counts[name]] for name, time in times.most_common(top)]
    rows += [
        ["all kernels", times.total(), counts.total() / steps, None],
        ["first start to last end", span, None, None],
    ]
    print_table(["Kernel", "µs a step", "Launches a step", "µs each"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--batch", type=int, nargs="*", default=[1, 64], help="Decode batches to profile.")
    parser.add_argument("--prompt", type=int, default=1024)
    arguments = parser.parse_args()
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

"""What adapters, a weight update and a training step cost, in one process with one default-sized engine."""

import argparse
import functools
import gc
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxserve
from benchmarks.runners import dummy_engine, engine_generate
from benchmarks.shapes import SHAPES
from benchmarks.workloads import Timer, decode

RANK, ADAPTERS, BATCH = 16, 4, 64


def adapter_cost(engine: Any, shrink: int, runs: int) -> dict[str, float]:
    """Milliseconds a decode step, without adapters and with them spread over the batch."""
    workload, vocab_size = decode(BATCH, 896 // shrink, 256 // shrink), engine.model.config.vocab_size

    def measure(served: Any, seed: int) -> float:
        timer = Timer(engine_generate(served), vocab_size, seed)
        workload.measure(timer)  # Compiles.
        return statistics.median(workload.measure(timer) for _ in range(runs))

    plain = measure(engine, 101)
    print(f"Decode at batch {BATCH}: {plain:.2f} ms a step", flush=True)
    names, fresh = [f"random-{index}" for index in range(ADAPTERS)], jaxserve.init_lora(engine.model, RANK)
    for seed, name in enumerate(names):
        engine.load_lora_adapter_from_tensors(name, _randomized(fresh, seed))
    adapted = measure(_WithAdapters(engine, names), 102)
    slower = f"{adapted / plain - 1:.1%} more time, {1 - plain / adapted:.1%} less speed"
    print(f"With {ADAPTERS} adapters of rank {RANK}: {adapted:.2f} ms a step, {slower}", flush=True)
    for name in names:
        engine.unload_lora_adapter(name)
    return {"plain_ms": plain, "adapted_ms": adapted}


class _WithAdapters:
    def __init__(self, engine: Any, names: list[str]) -> None:
        self.generate = functools.partial(engine.generate, lora_path=names * (BATCH // len(names)))


def _randomized(adapter: Any, seed: int) -> Any:
    random = np.random.default_rng(seed)
    return jax.tree.map(lambda array: 0.01 * random.standard_normal(array.shape, np.float32), adapter)


def update_time(engine: Any) -> dict[str, float]:
    """Seconds for a whole update, twice, since the first time compiles."""
    figures = {}
    for run in ("first", "second"):
        started = time.perf_counter()
        engine.release_memory_occupation()
        try:
            new = jax.block_until_ready(jax.tree.map(_perturbed, engine.model))
            figures["update_s"] = _seconds(functools.partial(engine.update_weights_from_tensor, new))
            del new
        finally:
            engine.resume_memory_occupation()
        figures["cycle_s"] = time.perf_counter() - started
        update, cycle = figures["update_s"], figures["cycle_s"]
        print(f"Release, perturb, update, resume, {run} time: {cycle:.3f} s, the update {update:.3f} s", flush=True)
    return figures


@jax.jit
def _perturbed(weight: jax.Array) -> jax.Array:
    return weight * 1.01 if jnp.issubdtype(weight.dtype, jnp.floating) else weight


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def training_step(engine: Any, tokens: int = 2048) -> dict[str, float]:
    """Seconds for an AdamW step on a LoRA adapter through `jaxserve.train`, and the bytes that it takes."""
    engine.release_memory_occupation()
    try:
        return _train(engine.model, tokens)
    finally:
        gc.collect()
        engine.resume_memory_occupation()


def _train(model: Any, tokens: int) -> dict[str, float]:
    from jaxserve.training.loop import _split, _step

    ids, times = np.random.default_rng(0).integers(0, model.config.vocab_size, (1, tokens)), []

    def loss(adapter: Any, model: Any, ids: Any) -> jax.Array:
        return -jaxserve.token_logprobs(model, ids, lora=adapter).mean()

    def batches() -> Iterator[np.ndarray]:
        for _ in range(4):
            started = time.perf_counter()
            yield ids  # `train` waits for a step's loss before it asks again.
            times.append(time.perf_counter() - started)

    optimizer = optax.adamw(1e-4)
    adapter, losses = jaxserve.train(loss, jaxserve.init_lora(model, RANK), optimizer, batches(), frozen=model)
    seconds, first = statistics.median(times[1:]), f"the first {times[0]:.1f} s"
    print(f"LoRA step on {tokens:,} tokens: {seconds:.3f} s ({first}); losses {np.round(losses, 3)}", flush=True)
    # The peak that the device reports would be that of the pools, so ask the program.
    trained, fixed = _split(adapter)
    moments = jax.device_put(optimizer.init(trained), jax.tree.leaves(trained)[0].sharding)
    memory: Any = _step.lower(loss, optimizer, (trained, moments), fixed, model, ids).compile().memory_analysis()
    temporary, held = memory.temp_size_in_bytes, memory.argument_size_in_bytes
    print(f"It takes {temporary / 1e9:.3f} GB beside {held / 1e9:.3f} GB of weights and optimizer state", flush=True)
    return {"step_s": seconds, "temporary_bytes": temporary, "argument_bytes": held}


def main() -> None:
    parts = ("update", "adapters", "training")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--runs", type=int, default=3, help="Each decode figure is the median of this many.")
    parser.add_argument("--shrink", type=int, default=1, help="Divides every length, for a dry run.")
    arguments = parser.parse_args()
    with dummy_engine(SHAPES[arguments.shape]) as engine:
        print("{device_kind}, {dtype}, cache of {max_total_tokens:,} tokens".format(**engine.get_server_info()))
        if "update" in arguments.only:
            update_time(engine)
        if "adapters" in arguments.only:
            adapter_cost(engine, arguments.shrink, arguments.runs)
        if "training" in arguments.only:
            training_step(engine, 2048 // arguments.shrink)


if __name__ == "__main__":
    main()

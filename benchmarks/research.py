"""What adapters, a hook, a weight update and a training step cost, with one default-sized engine, and beside PEFT."""

import argparse
import functools
import gc
import statistics
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxserve
from benchmarks.common.runners import dummy_engine, engine_generate
from benchmarks.common.shapes import SHAPES, config_folder
from benchmarks.common.workloads import Timer, decode
from benchmarks.engine import in_own_process, steady

RANK, BATCH = 16, 64


def decode_milliseconds(engine: Any, shrink: int, runs: int, **options: Any) -> float:
    """Of a step at batch 64, whose requests have these options."""
    served = SimpleNamespace(generate=functools.partial(engine.generate, **options))
    timer = Timer(engine_generate(served), engine.model.config.vocab_size)
    engine.flush_cache()
    return steady(engine, functools.partial(decode(BATCH, 896 // shrink, 256 // shrink).measure, timer), runs)


def _report(what: str, own: float, plain: float) -> None:
    print(f"Decode at batch {BATCH} with {what}: {own:.2f} ms, {own / plain - 1:.1%} over {plain:.2f}", flush=True)


def adapter_cost(engine: Any, shrink: int, runs: int, count: int = 4) -> dict[str, float]:
    """With so many adapters spread over the batch."""
    plain = decode_milliseconds(engine, shrink, runs)
    names, fresh = [f"random-{index}" for index in range(count)], jaxserve.init_lora(engine.model, RANK)
    for seed, name in enumerate(names):
        engine.load_lora_adapter_from_tensors(name, _randomized(fresh, seed))
    adapted = decode_milliseconds(engine, shrink, runs, lora_path=(names * BATCH)[:BATCH])
    _report(f"{count} adapters of rank {RANK}", adapted, plain)
    for name in names:
        engine.unload_lora_adapter(name)
    return {"plain_ms": plain, "adapted_ms": adapted}


def hook_cost(engine: Any, shrink: int, runs: int) -> None:
    """It takes one direction out of the stream that enters the middle layer."""
    config = engine.model.config
    direction = jnp.full(config.hidden_size, config.hidden_size**-0.5, engine.model.dtype)
    engine.load_hooks("ablate", {f"layers.{config.num_layers // 2}.input": lambda x: x - (x @ direction) * direction})
    _report("a hook", *(decode_milliseconds(engine, shrink, runs, **own) for own in ({"hooks": "ablate"}, {})))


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


def peft_step(shape: str, tokens: int) -> float:
    """The same step in transformers with PEFT, which also computes each layer again for the gradient."""
    import peft
    import torch
    import transformers

    with config_folder(SHAPES[shape]) as folder, torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        ids = torch.randint(config.vocab_size, (1, tokens))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([each for each in adapted.parameters() if each.requires_grad], 1e-4)

    def step() -> float:
        (loss := adapted(input_ids=ids, labels=ids, use_cache=False).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return statistics.median([_seconds(step) for _ in range(4)][1:])


def measure(arguments: argparse.Namespace) -> None:
    sizes = arguments.shrink, arguments.runs
    with dummy_engine(SHAPES[arguments.shape], max_loras_per_batch=arguments.adapters) as engine:
        print("{device_kind}, {dtype}, cache of {max_total_tokens:,} tokens".format(**engine.get_server_info()))
        if "update" in arguments.only:
            update_time(engine)
        if "adapters" in arguments.only:
            adapter_cost(engine, *sizes, arguments.adapters)
        if "hook" in arguments.only:
            hook_cost(engine, *sizes)
        if "training" in arguments.only:
            training_step(engine, arguments.tokens // arguments.shrink)


def main() -> None:
    parts = ("update", "adapters", "hook", "training", "peft")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--adapters", type=int, default=4, help="How many are spread over the batch.")
    parser.add_argument("--tokens", type=int, default=2048, help="Of a training step.")
    parser.add_argument("--runs", type=int, default=3, help="Each decode figure is the median of this many.")
    parser.add_argument("--shrink", type=int, default=1, help="Divides every length, for a dry run.")
    arguments = parser.parse_args()
    in_own_process(measure, arguments)
    if "peft" in arguments.only:
        seconds = in_own_process(peft_step, arguments.shape, arguments.tokens // arguments.shrink)
        print(f"The same step in transformers with PEFT: {seconds:.3f} s")


if __name__ == "__main__":
    main()

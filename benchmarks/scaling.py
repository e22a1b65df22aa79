"""Each way to use this machine's devices: whether it gives what one device does, and how fast it is."""

import argparse
import json
import sys
import tempfile
from typing import Any

import numpy as np

import jaxserve
from benchmarks.common.report import print_table
from benchmarks.common.runners import engine_generate
from benchmarks.common.shapes import SHAPES, config_folder
from benchmarks.common.workloads import Timer, workloads
from benchmarks.engine import in_own_process

_ROWS = ("decode-1", "decode-64", "offline")
_TOLERANCES = {"float32": 1e-4, "bfloat16": 0.1, "float16": 0.02}
"""For the median difference of a logprob. In 16 bits, rounding sends a few tokens to other experts."""


def layouts(devices: int, has_experts: bool) -> list[dict[str, Any]]:
    split: dict[str, Any] = {"tp_size": devices}
    grouped = split | {"ep_size": devices, "dp_size": devices, "enable_dp_attention": True}
    mixtures = [split | {"ep_size": devices}, grouped, grouped | {"moe_a2a_backend": "ragged"}]
    return [{"dp_size": devices}, split, *mixtures * has_experts]


def save_random(config: dict[str, Any], folder: str) -> None:
    """Once, since `load_format="dummy"` makes other weights for each layout."""
    with config_folder(config) as source:
        jaxserve.save_model(jaxserve.load_model(source, load_format="dummy"), folder)


def count_devices() -> int:
    import jax

    return jax.local_device_count()


def measure(model: str, layout: dict[str, Any], shrink: int) -> tuple[np.ndarray, float, bool, list[float]]:
    """Some prompts' logprobs, the tolerance for them, whether the model has experts, and the figures of the rows."""
    with jaxserve.Engine(model, skip_tokenizer_init=True, **layout) as engine:
        vocab_size, has_experts = engine.model.config.vocab_size, bool(engine.model.experts_per_token)
        prompts = np.random.default_rng(0).integers(0, vocab_size, (16, 512 // shrink))
        results = engine.generate(None, {"max_new_tokens": 0}, prompts, return_logprob=True, logprob_start_len=1)
        logprobs = np.array([[entry[0] for entry in each["meta_info"]["input_token_logprobs"]] for each in results])
        timer, figures = Timer(engine_generate(engine), vocab_size), []
        for workload in (workloads(shrink)[name] for name in _ROWS):
            workload.measure(timer)  # Compiles.
            figures.append(workload.measure(timer))
        return logprobs, _TOLERANCES[engine.get_server_info()["dtype"]], has_experts, figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="A checkpoint that fits one device. By default, random weights of a shape.")
    parser.add_argument("--shape", choices=SHAPES, default="deepseek-v2-lite")
    parser.add_argument("--config", type=json.loads, default={}, help="A JSON object that changes the shape's keys.")
    parser.add_argument("--shrink", type=int, default=1, help="Divides every length, for a dry run.")
    arguments = parser.parse_args()
    devices, rows, wrong = in_own_process(count_devices), list[list[Any]](), False
    if devices == 1:
        parser.error("There is only one device. On a CPU, set JAX_NUM_CPU_DEVICES.")
    with tempfile.TemporaryDirectory() as scratch:
        if (model := arguments.model) is None:
            in_own_process(save_random, SHAPES[arguments.shape] | arguments.config, model := f"{scratch}/model")
        wanted, tolerance, has_experts, figures = in_own_process(measure, model, {}, arguments.shrink)
        rows.append(["One device", "", *figures])
        for layout in layouts(devices, has_experts):
            name = ", ".join(f"{key}={value}" for key, value in layout.items())
            try:
                logprobs, _, _, figures = in_own_process(measure, model, layout, arguments.shrink)
            except jaxserve.InvalidArgumentError as error:  # Such as heads that the devices do not divide.
                print(f"{name} is left out: {error}", file=sys.stderr)
                continue
            agrees = (difference := np.median(np.abs(logprobs - wanted))) <= tolerance
            rows.append([name, f"{'yes' if agrees else 'NO'} ({difference:.1e})", *figures])
            print(*rows[-1], file=sys.stderr, flush=True)
            wrong |= not agrees
    print_table(["Layout", "Agrees", *(f"{name}, {workloads()[name].unit}" for name in _ROWS)], rows)
    sys.exit(wrong)


if __name__ == "__main__":
    main()

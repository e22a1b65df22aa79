"""A real checkpoint on the CPU in float32, beside transformers: the best of interleaved runs in one process."""

import argparse

import numpy as np
import torch
import transformers

import jaxserve
from benchmarks.common import runners
from benchmarks.common.report import print_table
from benchmarks.common.workloads import Timer, decode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--runs", type=int, default=5)
    arguments = parser.parse_args()

    def timer_of(**options: object) -> Timer:
        engine = jaxserve.Engine(arguments.model, device="cpu", **options)
        return Timer(runners.engine_generate(engine), model.config.vocab_size)

    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    ours, theirs = timer_of(), Timer(runners.transformers_generate(model), model.config.vocab_size)
    small = timer_of(max_total_tokens=256, context_length=256)
    long = timer_of(json_model_override_args={"max_position_embeddings": 2**20})

    random = np.random.default_rng(0)
    prompts, outputs = random.integers(16, 257, 32).tolist(), random.integers(16, 129, 32).tolist()
    step = decode(1, prompt=128, steps=64).measure
    cases = {
        "decode at batch 1, ms a step": (step, ours, theirs),
        "32 mixed requests, s": (lambda timer: timer(prompts, outputs), ours, theirs),
        "decode with a 256-token cache and context, ms": (step, small),
        "decode with a declared context of 2**20, ms": (step, long),
    }
    for measure, timer, *_ in cases.values():
        measure(timer)  # Compiles.
    times = [
        {name: [measure(timer) for timer in timers] for name, (measure, *timers) in cases.items()}
        for _ in range(arguments.runs)
    ]
    rows = []
    for name in cases:
        best = np.min([run[name] for run in times], axis=0).tolist()
        rows.append([name, *best, best[1] / best[0]] if len(best) == 2 else [name, *best, None, None])
    print_table(["Workload", "jaxserve", "transformers", "Speed-up"], rows)


if __name__ == "__main__":
    main()

"""The engine workloads, written once for jaxserve and for transformers."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from benchmarks.shapes import Costs


class Generate(Protocol):
    def __call__(self, prompts: list[list[int]], new_tokens: list[int], **sampling: float) -> None:
        """Generates exactly this many tokens for each prompt, and waits for them."""


class Timer:
    """Times `generate` on prompts that it has never seen, so that no prefix cache helps."""

    def __init__(self, generate: Generate, vocab_size: int, seed: int = 1) -> None:
        self._generate, self._vocab_size = generate, vocab_size
        self._random = np.random.default_rng(seed)

    def __call__(self, lengths: list[int], new_tokens: list[int], **sampling: float) -> float:
        prompts = [self._random.integers(0, self._vocab_size, length).tolist() for length in lengths]
        started = time.perf_counter()
        self._generate(prompts, new_tokens, **sampling)
        return time.perf_counter() - started


@dataclass(frozen=True)
class Workload:
    unit: str
    measure: Callable[[Timer], float]
    limit: Callable[[Costs], float]


def decode(batch: int, prompt: int = 896, steps: int = 256) -> Workload:
    def measure(timer: Timer) -> float:
        return 1e3 * (timer([prompt] * batch, [steps + 1] * batch) - timer([prompt] * batch, [1] * batch)) / steps

    return Workload("ms a step", measure, lambda costs: 1e3 * costs.decode_seconds([prompt + steps / 2] * batch))


def prefill(batch: int, prompt: int) -> Workload:
    tokens = batch * prompt
    if batch == 1:
        return Workload(
            "ms", lambda timer: 1e3 * timer([prompt], [1]), lambda costs: 1e3 * costs.prefill_seconds(tokens)
        )
    return Workload(
        "tokens/s",
        lambda timer: tokens / timer([prompt] * batch, [1] * batch),
        lambda costs: 1 / costs.prefill_seconds(1),
    )


def offline(requests: int = 256, shrink: int = 1, **sampling: float) -> Workload:
    """The first `requests` of 256 whose prompts and outputs have 100 to 1,024 tokens."""
    random = np.random.default_rng(0)
    prompts, outputs = ((random.integers(100, 1025, 256) // shrink)[:requests] for _ in range(2))

    def limit(costs: Costs) -> float:
        steps = sum(costs.decode_seconds(prompts[outputs > step] + step) for step in range(1, outputs.max()))
        return outputs.sum() / (costs.prefill_seconds(prompts.sum()) + steps)

    return Workload(
        "tokens/s",
        lambda timer: outputs.sum() / timer(prompts.tolist(), outputs.tolist(), temperature=0.6, **sampling),
        limit,
    )


def workloads(shrink: int = 1, *, for_transformers: bool = False) -> dict[str, Workload]:
    """`shrink` divides every length, for a dry run.

    A padded batch of all 256 offline requests does not fit in 80 GB.
    """
    requests = 64 if for_transformers else 256
    return {
        **{f"decode-{batch}": decode(batch, 896 // shrink, 256 // shrink) for batch in (1, 64, 256)},
        "prefill-64x896": prefill(64, 896 // shrink),
        "prefill-32x2048": prefill(32, 2048 // shrink),
        "prefill-1x8192": prefill(1, 8192 // shrink),
        "offline": offline(requests, shrink),
        "offline-top-p": offline(requests, shrink, top_p=0.9),
    }

"""The engine workloads, written once for jaxserve and for its peers."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from benchmarks.common.limits import Costs


class Generate(Protocol):
    def __call__(self, prompts: list[list[int]], new_tokens: list[int], **sampling: float) -> None:
        """Generates exactly this many tokens for each prompt, and waits for them."""


class Timer:
    """Times `generate` on prompts that it has never seen, so that no prefix cache helps."""

    def __init__(self, generate: Generate, vocab_size: int, seed: int = 1) -> None:
        self._generate, self._vocab_size = generate, vocab_size
        self._random = np.random.default_rng(seed)

    def __call__(self, lengths: list[int], new_tokens: list[int], **sampling: float) -> float:
        return self.of(self.prompts(lengths), new_tokens, **sampling)

    def prompts(self, lengths: list[int]) -> list[list[int]]:
        return [self._random.integers(0, self._vocab_size, length).tolist() for length in lengths]

    def of(self, prompts: list[list[int]], new_tokens: list[int], **sampling: float) -> float:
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


def long_decode(batch: int, prompt: int, steps: int) -> Workload:
    """Both timed calls find their prompts in the prefix cache, so the noise of a long prefill stays out."""
    prompts: list[list[int]] = []

    def measure(timer: Timer) -> float:
        if not prompts:
            prompts.extend(timer.prompts([prompt] * batch))
            timer.of(prompts, [1] * batch)
        return 1e3 * (timer.of(prompts, [steps + 1] * batch) - timer.of(prompts, [1] * batch)) / steps

    return replace(decode(batch, prompt, steps), measure=measure)


def shared_prefix(requests: int, shared: int, own: int) -> Workload:
    """One call, with a prefix that is new to the cache. Compare it with `disable_radix_cache`."""

    def measure(timer: Timer) -> float:
        [prefix] = timer.prompts([shared])
        return 1e3 * timer.of([prefix + rest for rest in timer.prompts([own] * requests)], [1] * requests)

    return Workload("ms", measure, lambda costs: 1e3 * costs.prefill_seconds(shared + requests * own))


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


def offline(shrink: int = 1, repeats: int = 1, **sampling: float) -> Workload:
    prompts, outputs = offline_lengths(shrink)

    def limit(costs: Costs) -> float:
        steps = sum(costs.decode_seconds(prompts[outputs > step] + step) for step in range(1, outputs.max()))
        return outputs.sum() / (costs.prefill_seconds(prompts.sum()) + steps)

    def measure(timer: Timer) -> float:
        seconds = timer(prompts.tolist() * repeats, outputs.tolist() * repeats, temperature=0.6, **sampling)
        return repeats * outputs.sum() / seconds

    return Workload("tokens/s", measure, limit)


def rollout(requests: int, length: int) -> Workload:
    """As many new tokens as the prompts have, each with its logprob."""

    def limit(costs: Costs) -> float:
        steps = sum(costs.decode_seconds([length + step] * requests) for step in range(1, length))
        return requests * length / (costs.prefill_seconds(requests * length) + steps)

    def measure(timer: Timer) -> float:
        return requests * length / timer([length] * requests, [length] * requests, temperature=1, return_logprob=True)

    return Workload("tokens/s", measure, limit)


def first_token(length: int, calls: int = 7) -> Workload:
    return Workload(
        "ms",
        lambda timer: 1e3 * float(np.median([timer([length], [1]) for _ in range(calls)])),
        lambda costs: 1e3 * max(costs.prefill_seconds(length), costs.reading_seconds(length)),
    )


def offline_lengths(shrink: int) -> tuple[np.ndarray, np.ndarray]:
    """256 prompts and their outputs, of 100 to 1,024 tokens each."""
    random = np.random.default_rng(0)
    return random.integers(100, 1025, 256) // shrink, random.integers(100, 1025, 256) // shrink


def workloads(shrink: int = 1) -> dict[str, Workload]:
    """`shrink` divides every length, for a dry run."""
    return {
        **{f"decode-{batch}": decode(batch, 896 // shrink, 256 // shrink) for batch in (1, 16, 64, 256)},
        **{f"first-token-{length}": first_token(length // shrink) for length in (128, 1024)},
        "prefill-32x2048": prefill(32, 2048 // shrink),
        "offline": offline(shrink),
        "rollout": rollout(128, 256 // shrink),
    }


def further_workloads(shrink: int = 1) -> dict[str, Workload]:
    """These run only when they are named."""
    long = ((1, 32_768), (8, 32_768), (16, 65_536))
    return {
        **{f"decode-{batch}": decode(batch, 896 // shrink, 256 // shrink) for batch in (4, 128)},
        **{f"decode-{batch}x{length}": long_decode(batch, length // shrink, 256 // shrink) for batch, length in long},
        "prefill-64x896": prefill(64, 896 // shrink),
        "prefill-1x8192": prefill(1, 8192 // shrink),
        "offline-top-p": offline(shrink, top_p=0.9),
        "offline-2560": offline(shrink, repeats=10),
        "shared-prefix": shared_prefix(256, 2048 // shrink, 64 // shrink),
    }

"""How long streams wait while other requests come and go. jaxserve's engine and SGLang's take the same calls."""

import asyncio
import time
from typing import Any

import numpy as np

from benchmarks.common.workloads import offline_lengths

ARRIVAL_ROWS = [
    f"{wait}, {rank}" for wait in ("first token", "between tokens") for rank in ("median", "99th percentile")
]


async def _waits(engine: Any, prompt: list[int], tokens: int, at: float) -> np.ndarray:
    """Sends a request at this time. Returns the milliseconds before each of its chunks."""
    await asyncio.sleep(at - time.perf_counter())
    params = {"temperature": 0.6, "max_new_tokens": tokens, "ignore_eos": True}
    stream = await engine.async_generate(input_ids=prompt, sampling_params=params, stream=True)
    return 1e3 * np.diff([at, *[time.perf_counter() async for _ in stream]])


async def arrivals(engine: Any, vocab_size: int, tokens_per_second: float, shrink: int) -> dict[str, float]:
    """The offline workload's requests, sent at random times so that on average they ask for this rate of output."""
    random, (lengths, outputs) = np.random.default_rng(2), offline_lengths(shrink)
    prompts = [random.integers(0, vocab_size, length).tolist() for length in lengths]
    times = time.perf_counter() + random.exponential(outputs.mean() / tokens_per_second, len(outputs)).cumsum()
    waits = await asyncio.gather(*map(_waits, [engine] * len(times), prompts, outputs.tolist(), times))
    kinds = [each[0] for each in waits], np.concatenate([each[1:] for each in waits])
    return dict(zip(ARRIVAL_ROWS, (float(np.percentile(k, rank)) for k in kinds for rank in (50, 99)), strict=True))


async def longest_pause(engine: Any, vocab_size: int, shrink: int, seconds: float = 6) -> float:
    """In ms, between the tokens of any stream, while the load on a new engine rises from 1 to 256 requests."""
    random, (lengths, _) = np.random.default_rng(3), offline_lengths(shrink)
    prompts = [random.integers(0, vocab_size, length).tolist() for length in lengths]
    await _waits(engine, prompts[0][:8], 2, time.perf_counter())
    times = time.perf_counter() + np.linspace(0, seconds, len(prompts))
    waits = await asyncio.gather(
        *(_waits(engine, prompt, 640 // shrink, at) for prompt, at in zip(prompts, times, strict=True))
    )
    return max(each[1:].max() for each in waits)

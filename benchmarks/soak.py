"""Minutes of mixed load with aborts. It fails if the device's or the process's memory grows, or a page is lost."""

import argparse
import asyncio
import gc
import json
import random
import sys
import time
from collections import Counter
from typing import Any

import jax
import psutil

from benchmarks.common.report import print_table
from benchmarks.common.runners import dummy_engine
from benchmarks.common.shapes import SHAPES
from jaxserve.engine.worker import TRIM_AFTER

SAMPLING = [
    {"temperature": 0},
    {"temperature": 0.7},
    {"top_p": 0.9, "top_k": 50, "n": 2},
    {"frequency_penalty": 0.5, "logit_bias": {7: 1.0}, "min_new_tokens": 1},
]
OPTIONS = [{}, {}, {"return_logprob": True, "top_logprobs_num": 3}, {"return_logprob": True, "logprob_start_len": 0}]
SLACK = {"device": 8e6, "process": 64e6}
"""Bytes that may be added after the first round, in which the allocators find their size."""


async def client(engine: Any, chance: random.Random, stems: list[list[int]], until: float, ends: Counter[str]) -> None:
    """Sends one request after another. A third are aborted, dropped or cancelled part-way."""
    longest = len(stems[0])
    while time.monotonic() < until:
        ids = chance.choice(stems)[: chance.randrange(longest)] + chance.choices(stems[0], k=chance.randint(1, longest))
        params = chance.choice(SAMPLING) | {"max_new_tokens": chance.randint(2, longest // 4), "ignore_eos": True}
        rid, fate = f"{chance.getrandbits(64):x}", chance.choice(["aborted", "dropped", "cancelled", *["finished"] * 6])
        call = {"input_ids": ids, "sampling_params": params, "rid": rid, **chance.choice(OPTIONS)}
        call["priority"] = chance.randint(0, 1)
        ends[fate] += 1
        if fate == "cancelled":
            task = asyncio.create_task(engine.async_generate(**call))
            await asyncio.sleep(chance.random() / 5)
            task.cancel()
            continue
        async for chunk in await engine.async_generate(**call, stream=True):
            if fate == "dropped":
                break
            if fate == "aborted":
                engine.abort(rid)
            elif (reason := chunk["meta_info"]["finish_reason"]) and reason["type"] != "length":
                raise RuntimeError(f"A request ended with {reason}.")


async def one_round(engine: Any, seed: int, arguments: argparse.Namespace) -> Counter[str]:
    chance, ends, until = random.Random(seed), Counter[str](), time.monotonic() + arguments.seconds / arguments.rounds
    stems = [chance.choices(range(SHAPES[arguments.shape]["vocab_size"]), k=arguments.tokens) for _ in range(8)]
    seeds = [random.Random(chance.random()) for _ in range(arguments.clients)]
    await asyncio.gather(*(client(engine, own, stems, until, ends) for own in seeds))
    return ends


def memory_when_idle(engine: Any) -> dict[str, int]:
    gc.collect()
    deadline = time.monotonic() + 30
    while (info := engine.get_server_info())["running_requests"] or info["queued_requests"] or info["pages_in_use"]:
        if time.monotonic() > deadline:
            sys.exit(f"{info['running_requests']} requests and {info['pages_in_use']} pages were left behind.")
        time.sleep(0.05)
    time.sleep(TRIM_AFTER + 1)
    stats = jax.devices()[0].memory_stats()  # A CPU has none.
    device = stats["bytes_in_use"] if stats else sum(array.nbytes for array in jax.live_arrays())
    return {"device": device, "process": psutil.Process().memory_info().rss}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--rounds", type=int, default=10, help="Memory is read after each, with nothing running.")
    parser.add_argument("--clients", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=1024, help="Half of the longest prompt.")
    parser.add_argument("--cache", type=int, default=32_768, help="Its tokens. So few that requests are preempted.")
    parser.add_argument("--options", type=json.loads, default={}, help="Engine keywords, as a JSON object.")
    arguments = parser.parse_args()
    rows, readings = [], []
    with dummy_engine(SHAPES[arguments.shape], **{"max_total_tokens": arguments.cache} | arguments.options) as engine:
        engine.warmup()
        for seed in range(arguments.rounds):
            ends = asyncio.run(one_round(engine, seed, arguments))
            readings.append(memory := memory_when_idle(engine))
            info = engine.get_server_info()
            counts = (ends.total(), ends.total() - ends["finished"], info["preemptions"], info["programs"])
            rows.append([*map(str, counts), *(f"{size / 1e6:,.1f}" for size in memory.values())])
            print(*rows[-1], file=sys.stderr, flush=True)
    print_table(["Requests", "Cut short", "Preemptions so far", "Programs", "Device, MB", "Process, MB"], rows)
    if not counts[2]:
        sys.exit("No request was preempted. Lower --cache.")
    for name, slack in SLACK.items():
        if (growth := readings[-1][name] - readings[0][name]) > slack:
            sys.exit(f"The {name}'s memory grew by {growth / 1e6:,.1f} MB.")


if __name__ == "__main__":
    main()

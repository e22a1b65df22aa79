"""The offline workload through the sidecar's two-way stream, beside `Engine.generate` on the same engine."""

import argparse
import asyncio
import json
import statistics
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from benchmarks.common import runners
from benchmarks.common.report import print_table
from benchmarks.common.shapes import SHAPES
from benchmarks.common.workloads import Generate, Timer, offline
from jaxserve.client import Client, request
from jaxserve.service.options import ServerOptions
from jaxserve.service.service import Front, Service
from jaxserve.sidecar.server import Sidecar


@contextmanager
def running(engine: Any, options: ServerOptions, front: Callable[[Service], Front]) -> Iterator[str]:
    """Serves `engine` from a thread of this process, and yields the address."""

    async def start() -> tuple[Service, Any]:
        service = Service(options)
        addresses = await service.listen(front(service))
        await service.serve(engine)
        return service, addresses["address"]

    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="server", daemon=True)
    thread.start()
    try:
        service, address = asyncio.run_coroutine_threadsafe(start(), loop).result()
        try:
            yield address
        finally:
            asyncio.run_coroutine_threadsafe(service.drain(), loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def serving(engine: Any, **options: Any) -> AbstractContextManager[str]:
    return running(engine, ServerOptions(**options), lambda service: Sidecar(service, 0))


@contextmanager
def through_sidecar(engine: Any) -> Iterator[Generate]:
    """The client shares this process, and so the interpreter's lock, with the server and the engine."""
    with serving(engine) as address, Client(address) as client:

        def generate(prompts: list[list[int]], new_tokens: list[int], **sampling: float) -> None:
            requests = (
                request(prompt, {"temperature": 0, **sampling, "max_new_tokens": count, "ignore_eos": True})
                for prompt, count in zip(prompts, new_tokens, strict=True)
            )
            outcomes = dict(client.generate_many(requests))
            for item, count in enumerate(new_tokens):
                if not isinstance(outcome := outcomes[item], list) or len(outcome[0].output_ids) != count:
                    raise RuntimeError(f"Request {item} failed or ended early: {outcome}")

        client.wait_until_ready()
        yield generate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="llama-3.1-8b")
    parser.add_argument("--runs", type=int, default=3, help="Each figure is the median of this many, taken in turn.")
    parser.add_argument("--shrink", type=int, default=1, help="Divides every length, for a dry run.")
    parser.add_argument("--options", type=json.loads, default={}, help="Engine keywords, as a JSON object.")
    arguments = parser.parse_args()
    shape, workload = SHAPES[arguments.shape], offline(shrink=arguments.shrink)

    with runners.dummy_engine(shape, **arguments.options) as engine, through_sidecar(engine) as generate:
        engine.warmup()
        ways = {"Engine.generate": runners.engine_generate(engine), "GenerateMany": generate}
        timers = {name: Timer(way, shape["vocab_size"], seed) for seed, (name, way) in enumerate(ways.items())}
        values: dict[str, list[float]] = {name: [] for name in ways}
        for timer in timers.values():
            timer([8] * 64, [4] * 64)
        for _ in range(arguments.runs):
            for name, timer in timers.items():
                values[name].append(workload.measure(timer))
                print(f"{name}: {values[name][-1]:.5g}", file=sys.stderr, flush=True)
    medians = {name: statistics.median(runs) for name, runs in values.items()}
    rows = [[name, value, f"{value / medians['Engine.generate']:.1%}"] for name, value in medians.items()]
    print_table(["Through", workload.unit, "Share"], rows)


if __name__ == "__main__":
    main()

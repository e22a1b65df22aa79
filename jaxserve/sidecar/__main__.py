"""Serves a model and batch jobs over gRPC."""

import argparse
import asyncio
import dataclasses
import json
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import jaxserve
from jaxserve import cli
from jaxserve.engine.options import EngineOptions
from jaxserve.sidecar.options import SidecarOptions

if TYPE_CHECKING:
    from jaxserve.engine.engine import Engine

_SHUTDOWN_SECONDS = 3


def _parser() -> argparse.ArgumentParser:
    parser = cli.Parser("sidecar", __doc__)
    cli.add_engine_flags(parser)
    # --max-queued-requests is the server's here. The engine would count a job's rows, and so turn live calls away.
    parser.conflict_handler = "resolve"
    paths = {name: {"metavar": "PATH"} for name in ("jobs_dir", "tls_cert", "tls_key", "token_file")}
    cli.add_flags(parser, "server", SidecarOptions, **paths)
    return parser


def main(argv: list[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    options = SidecarOptions(**cli.given(arguments, SidecarOptions))
    keywords = cli.given(arguments, EngineOptions)
    for spec in dataclasses.fields(options):
        keywords.pop(spec.name, None)
    if EngineOptions.parse(keywords).node_rank:
        jaxserve.Engine(**keywords)  # Runs rank 0's steps, and never returns.
    cli.reserve_stdout()
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # It would repeat our errors, and log each client that misbehaves.
    return asyncio.run(_serve(options, keywords))


async def _serve(options: SidecarOptions, keywords: dict[str, Any]) -> int:
    from jaxserve.sidecar.server import Sidecar

    def load() -> "Engine":
        engine = jaxserve.Engine(**keywords)
        if options.warmup:
            engine.warmup()
        return engine

    loop = asyncio.get_running_loop()
    signalled: asyncio.Future[Any] = loop.create_future()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, lambda: os._exit(130) if signalled.done() else signalled.set_result(None))
    sidecar = Sidecar(options)
    addresses = await sidecar.listen()
    try:
        print(json.dumps(addresses), flush=True)
        loading = _in_background(load)
        await asyncio.wait([loading, signalled], return_when=asyncio.FIRST_COMPLETED)
        if not signalled.done():
            await sidecar.serve(loading.result())
            print(f"Serving {keywords['model_path']} on {addresses['address']}.", file=sys.stderr)
            await asyncio.wait([sidecar.failure, signalled], return_when=asyncio.FIRST_COMPLETED)
    finally:
        await sidecar.drain()
    if failed := sidecar.failure.done():
        print(f"error: {sidecar.failure.result()}", file=sys.stderr)
    if loading.done():
        stopped, _ = await asyncio.wait([_in_background(loading.result().shutdown)], timeout=_SHUTDOWN_SECONDS)
        if stopped:
            return int(failed)
    os._exit(int(failed))  # A load or a compilation cannot be interrupted, and all that matters is on disk.


def _in_background[T](function: Callable[[], T]) -> asyncio.Future[T]:
    """Unlike `asyncio.to_thread`, on a thread that nothing waits for."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(future)


if __name__ == "__main__":
    sys.exit(cli.run(main))

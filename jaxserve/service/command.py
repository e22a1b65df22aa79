"""The process of a server: its flags, its signals and its exit code."""

import argparse
import asyncio
import contextlib
import dataclasses
import json
import os
import resource
import signal
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jaxserve
from jaxserve import cli
from jaxserve.api.options import EngineOptions
from jaxserve.service.options import ServerOptions
from jaxserve.service.service import Front, Service, in_background

if TYPE_CHECKING:
    from jaxserve.engine.engine import Engine

type Fronts = Callable[[Service], Sequence[Front]]

_SHUTDOWN_SECONDS = 3


def parse[O: ServerOptions](
    parser: argparse.ArgumentParser, declared: type[O], argv: list[str] | None, **special: dict[str, Any]
) -> tuple[O, dict[str, Any]]:
    """The server's options, and the engine's keywords."""
    cli.add_engine_flags(parser)
    # --max-queued-requests is the server's here. The engine would count a job's rows, and so turn live calls away.
    parser.conflict_handler = "resolve"
    special |= {name: {"metavar": "PATH"} for name in ("jobs_dir", "tls_cert", "tls_key")}
    cli.add_flags(parser, "server", declared, token_file={"metavar": "PATH", "aliases": ["--api-key-file"]}, **special)
    arguments = parser.parse_args(argv)
    own = {spec.name for spec in dataclasses.fields(declared)}
    keywords = {name: value for name, value in cli.given(arguments, EngineOptions).items() if name not in own}
    return declared(**cli.given(arguments, declared)), keywords


def run(options: ServerOptions, keywords: dict[str, Any], fronts: Fronts) -> int:
    if EngineOptions.parse(keywords).node_rank:
        jaxserve.Engine(**keywords)  # Runs rank 0's steps, and never returns.
    cli.reserve_stdout()
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # It would repeat our errors, and log each client that misbehaves.
    with contextlib.suppress(ValueError):  # Each client takes a file, and the usual soft limit is 1,024.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    return asyncio.run(_serve(options, keywords, fronts))


async def _serve(options: ServerOptions, keywords: dict[str, Any], fronts: Fronts) -> int:
    def load() -> "Engine":
        engine = jaxserve.Engine(**keywords)
        if options.warmup:
            engine.warmup()
        return engine

    loop = asyncio.get_running_loop()
    signalled: asyncio.Future[Any] = loop.create_future()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, lambda: os._exit(130) if signalled.done() else signalled.set_result(None))
    service = Service(options)
    try:
        addresses = await service.listen(*fronts(service))
        print(json.dumps(addresses), flush=True)
        loading = in_background(load)
        await asyncio.wait([loading, signalled], return_when=asyncio.FIRST_COMPLETED)
        if not signalled.done():
            await service.serve(loading.result())
            print(f"Serving {keywords['model_path']} on {addresses.get('url', addresses['address'])}.", file=sys.stderr)
            await asyncio.wait([service.failure, signalled], return_when=asyncio.FIRST_COMPLETED)
    finally:
        await service.drain()
    if failed := service.failure.done():
        print(f"error: {service.failure.result()}", file=sys.stderr)
    if loading.done():
        stopped, _ = await asyncio.wait([in_background(loading.result().shutdown)], timeout=_SHUTDOWN_SECONDS)
        if stopped:
            return int(failed)
    os._exit(int(failed))  # A load or a compilation cannot be interrupted, and all that matters is on disk.

"""Puts calls through an engine. It runs as a script on each of several hosts, and so imports no PyTorch."""

import contextlib
import pickle
import sys
import threading
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp

import jaxserve
from jaxserve.engine import limits
from jaxserve.engine.step.catalogue import CompiledPrograms
from jaxserve.engine.step.programs.trunk import TRUNK
from jaxserve.engine.step.runner import Runner
from tests.compiling import deepest_drafts


class Call(NamedTuple):
    arguments: dict
    aborted: bool


def compiling_less():
    """Every step is padded to the largest bucket. Compiling is most of a run's time."""
    return mock.patch.object(limits, "_up_to", lambda largest, _: [largest])


@contextlib.contextmanager
def crossing_an_edge():
    """A step's tokens have two buckets, and both must be used."""
    two = property(lambda own: [own.step_tokens // 2, own.step_tokens])
    with (
        compiling_less(),
        mock.patch.object(limits.Limits, "token_buckets", two),
        mock.patch.object(CompiledPrograms, "get", autospec=True, side_effect=CompiledPrograms.get) as get,
    ):
        yield
    assert len({call.args[2] for call in get.call_args_list if call.args[1] is TRUNK}) == 2


def serve(engine, calls, updates):
    """The results of each call, and the server's counters. The last call runs alone, on what the rest left cached."""
    if updates:
        _disturb(engine, calls)
    results = [*_at_once(engine, calls[:-1]), *_at_once(engine, calls[-1:])]
    engine.flush_cache()  # It waits for the worker.
    return results, engine.get_server_info()


def _disturb(engine, calls):
    """Fills the prefix cache from other weights, and then puts the right ones back."""
    engine.release_memory_occupation()
    if several_hosts := (info := engine.get_server_info())["nnodes"] > 1:
        engine.update_weights_from_disk(info["model_path"], "dummy")
    else:
        right = engine.model
        engine.update_weights_from_tensor(jax.tree.map(lambda w: w / 2 if w.dtype == jnp.float32 else w, right))
    engine.resume_memory_occupation()
    _at_once(engine, calls[:2])
    if several_hosts:
        engine.update_weights_from_disk(info["model_path"])
    else:
        engine.update_weights_from_tensor(right)


@contextlib.contextmanager
def _held():
    """No step runs meanwhile. Otherwise a quick device could finish each call before the next arrives."""
    opened, dispatch = threading.Event(), Runner.dispatch
    with mock.patch.object(Runner, "dispatch", lambda *arguments: opened.wait() and dispatch(*arguments)):
        try:
            yield
        finally:
            opened.set()


def _at_once(engine, calls):
    with _held():
        streams = [engine.generate(**call.arguments, stream=True, rid=f"call{n}") for n, call in enumerate(calls)]
    chunks = [[] for _ in calls]
    for number, call in enumerate(calls):
        if call.aborted:
            chunks[number] += [next(streams[number])] if number % 2 else []
            engine.abort(f"call{number}")
    latest = ({c.get("index", 0): c for c in (*read, *stream)} for read, stream in zip(chunks, streams, strict=True))
    return [[by_sample[index] for index in sorted(by_sample)] for by_sample in latest]


if __name__ == "__main__":
    file = Path(sys.argv[1])
    options, buckets, *work = pickle.loads(file.read_bytes())
    with buckets(), deepest_drafts(), jaxserve.Engine(**options, node_rank=int(sys.argv[2])) as served:
        file.with_suffix(".out").write_bytes(pickle.dumps(serve(served, *work)))

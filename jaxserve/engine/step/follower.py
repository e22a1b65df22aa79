"""What every rank but 0 does: it runs the steps that rank 0 sends, and nothing else."""

import queue
import threading
from typing import Any

import jax

from jaxserve.engine.step.runner import Runner
from jaxserve.errors import EngineError
from jaxserve.sharding.hosts import Hosts

WARM_UP, STOP = "warm up", "stop"
"""Rank 0's messages besides a `StepInput` and its masks."""


def follow(runner: Runner, hosts: Hosts) -> None:
    """Returns when rank 0 shuts down. The steps run on a thread, since one can hang when another rank dies."""
    outcome: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def masks(_: object) -> Any:
        return hosts.receive()

    def run_steps() -> None:
        try:
            before = None
            while (message := hosts.receive()) != STOP:
                latest = runner.warm_up() if message == WARM_UP else runner.dispatch(message, masks)  # type: ignore[func-returns-value]
                jax.block_until_ready(before)  # This is where a step's error shows.
                before = latest
            jax.block_until_ready(before)
            runner.close()
            outcome.put(None)
        except BaseException as error:
            outcome.put(error)

    hosts.on_failure(outcome.put)
    threading.Thread(target=run_steps, name="jaxserve-follower", daemon=True).start()
    if isinstance(error := outcome.get(), EngineError):
        raise error
    if error is not None:
        raise EngineError(f"A step failed on rank {hosts.rank}: {error} Restart every rank.") from error

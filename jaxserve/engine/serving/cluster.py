"""An engine on several hosts. Rank 0 decides; the others repeat its steps, and whatever else touches the devices.

A change is sent from the worker's thread at its turn, so every rank makes it between the same two steps.
"""

import contextlib
import functools
import os
import queue
import threading
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxserve.api import checks
from jaxserve.api.options import EngineOptions
from jaxserve.checkpoint.drafts import DraftCheckpoint
from jaxserve.checkpoint.lora.adapters import Adapter
from jaxserve.checkpoint.mapping import replace
from jaxserve.engine.adapters import Adapters, Loaded
from jaxserve.engine.serving.updates import Updates, chosen_tags
from jaxserve.engine.step.messages import STOP, WARM_UP, with_adapters
from jaxserve.engine.step.runner import Runner
from jaxserve.engine.worker import Worker
from jaxserve.errors import EngineError, InvalidArgumentError, JaxserveError
from jaxserve.models.layers.decoder import LayerStack
from jaxserve.sharding.hosts import Hosts


class ClusterUpdates(Updates):
    """Rank 0's. It checks what only it can know, and then has every rank make the same call of `Updates`."""

    _worker: Worker

    def from_tensors(self, weights: Any, draft: bool, version: object, pause: bool) -> str:
        served = self._served(draft)
        pairs = [*(replace.pairs_of if isinstance(weights, LayerStack) else replace.published)(served, weights)]
        replace.from_pairs(served, pairs)  # Its refusals need no other rank.
        del served
        return self._update("from_tensors", draft, version, pause, arrays=dict(pairs))

    def from_disk(
        self,
        path: str | os.PathLike[str],
        load_format: str | None,
        revision: str | None,
        draft: bool,
        version: object,
        pause: bool,
    ) -> str:
        source = {"path": os.fspath(path) if isinstance(path, os.PathLike) else path}
        for name, value in (given := source | {"load_format": load_format, "revision": revision}).items():
            if not isinstance(value, str) and (value is not None or name == "path"):
                raise checks.refuse(name, value, "a string")
        return self._update("from_disk", checks.flag("draft", draft), version, pause, **given)

    def release(self, tags: object) -> None:
        if "weights" in (chosen := chosen_tags(tags)):
            raise InvalidArgumentError("With nnodes above 1, only the cache can be released. Leave out 'weights'.")
        self._worker.when_idle(functools.partial(self._everywhere, "release", tags=sorted(chosen)))

    def resume(self, tags: object) -> None:
        self._worker.when_idle(functools.partial(self._everywhere, "resume", tags=sorted(chosen_tags(tags))))

    def prepare_adapter(self, adapter: Adapter, pinned: bool) -> Loaded:
        arrays = {f"{name}:{key}": array for name, own in adapter.modules.items() for key, array in own.items()}
        given = {"scales": [list(pair) for pair in adapter.scales], "pinned": pinned}
        loaded = self._worker.run(functools.partial(self._everywhere, "prepare_adapter", arrays, **given))
        self._worker.messenger.watch(loaded)
        return loaded

    def _update(self, method: str, draft: bool, version: object, pause: bool, **given: Any) -> str:
        def update() -> str:
            self.check_can_replace(draft, version)
            return self._everywhere(method, draft=draft, version=version, pause=False, **given)

        return (self._worker.while_paused if checks.flag("pause", pause) else self._worker.when_idle)(update)

    def _everywhere(self, method: str, arrays: Mapping[str, Any] | None = None, **arguments: Any) -> Any:
        arrays = {name: np.asarray(array) for name, array in (arrays or {}).items()}
        self._hosts.send({"call": method, "arguments": arguments})
        self._hosts.send_arrays(arrays)
        return _call(self, method, arrays, arguments)


def _call(updates: Updates, method: str, arrays: dict[str, np.ndarray], arguments: dict[str, Any]) -> Any:
    if method == "prepare_adapter":
        modules: dict[str, dict[str, Any]] = {}
        for name, _, key, array in ((*name.rpartition(":"), array) for name, array in arrays.items()):
            modules.setdefault(name, {})[key] = array
        adapter = Adapter(modules, tuple(map(tuple, arguments["scales"])))
        return Updates.prepare_adapter(updates, adapter, arguments["pinned"])
    return getattr(Updates, method)(updates, *[arrays] * (method == "from_tensors"), **arguments)


class _Follower:
    """It stands in for a worker, whose turn has always come."""

    def __init__(self, runner: Runner, hosts: Hosts, options: EngineOptions, draft: DraftCheckpoint | None) -> None:
        self.runner, self.weight_version, self._hosts = runner, "", hosts
        adapters = Adapters(options.max_lora_rank, runner.shapes.limits.lora_slots)
        self._updates, self._loaded = Updates(self, adapters, options, draft, None, hosts), dict[int, Loaded]()

    def when_idle[T](self, function: Callable[[], T]) -> T:
        return function()

    run = while_paused = when_idle

    def forget(self) -> None:
        """Only rank 0 knows what is cached."""

    def run_steps(self) -> None:
        before = None
        while (message := self._next_message()) != STOP:
            if message == WARM_UP:
                self.runner.warm_up()
                continue
            latest = self.runner.dispatch(with_adapters(message, self._loaded), self._next_message)
            jax.block_until_ready(before)  # This is where a step's error shows.
            before = latest
        jax.block_until_ready(before)
        self.runner.close()

    def _next_message(self, _: object = None) -> Any:
        """Makes the calls that come first. One for logits can come between a step and its masks."""
        while isinstance(message := self._hosts.receive(), dict) and "call" in message:
            if message["call"] == "unembed":
                list(self.runner.unembed(message["states"], self._loaded.get(message["adapter"]), None))
                continue
            arrays = self._hosts.receive_arrays()
            with contextlib.suppress(JaxserveError):  # Rank 0 has the same error, and gives it to the caller.
                if isinstance(result := _call(self._updates, message["call"], arrays, message["arguments"]), Loaded):
                    self._loaded[result.number] = result
        return message


def follow(runner: Runner, hosts: Hosts, options: EngineOptions, draft: DraftCheckpoint | None) -> None:
    """Returns when rank 0 shuts down. The steps run on a thread, since one can hang when another rank dies."""
    outcome: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def run_steps() -> None:
        try:
            _Follower(runner, hosts, options, draft).run_steps()
            outcome.put(None)
        except BaseException as error:
            outcome.put(error)

    hosts.on_failure(outcome.put)
    threading.Thread(target=run_steps, name="jaxserve-follower", daemon=True).start()
    if isinstance(error := outcome.get(), EngineError):
        raise error
    if error is not None:
        raise EngineError(f"A step failed on rank {hosts.rank}: {error} Restart every rank.") from error

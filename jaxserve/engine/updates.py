"""Changing what a running engine serves: its weights, its adapters, and whether it holds its pools."""

import functools
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxserve.checkpoint import replace
from jaxserve.checkpoint.adapters import Adapter
from jaxserve.checkpoint.drafts import DraftCheckpoint
from jaxserve.checkpoint.load import Checkpoint
from jaxserve.checkpoint.peft import from_peft, load_lora
from jaxserve.engine import checks
from jaxserve.engine.adapters import Adapters
from jaxserve.engine.extras import lora_types
from jaxserve.engine.options import EngineOptions
from jaxserve.engine.startup import load_target
from jaxserve.engine.worker import Worker
from jaxserve.errors import EngineError, InvalidArgumentError, JaxserveError, gigabytes
from jaxserve.models.layers.decoder import LayerStack
from jaxserve.models.layers.draft import Draft
from jaxserve.models.splitting import weight_bytes_each
from jaxserve.sharding.devices import memory_of

_STILL_RELEASED = (
    "They stay released, and any new weights are in place. Drop the arrays that training left on the device, and older "
    "copies of engine.model, then call resume_memory_occupation()."
)


class Updates:
    """Runs on callers' threads. What touches the device waits its turn on the worker's."""

    def __init__(
        self, worker: Worker, adapters: Adapters, options: EngineOptions, draft: DraftCheckpoint | None
    ) -> None:
        self._worker, self._runner, self._adapters = worker, worker.runner, adapters
        self._options, self._draft = options, draft
        self._count = 0

    def from_tensors(self, weights: Any, draft: bool, version: object) -> str:
        draft = checks.flag("draft", draft) or isinstance(weights, Draft)
        served = self._served(draft)
        changes = (replace.from_module if isinstance(weights, LayerStack) else replace.from_pairs)(served, weights)
        del served  # The old arrays must be free to go before the pools come back.
        return self._replace(lambda: changes, draft, version)

    def from_disk(self, path: str | os.PathLike[str], revision: str | None, draft: bool, version: object) -> str:
        options, layout, target = self._options, self._runner.layout, self._served(False)
        self._served(checks.flag("draft", draft))
        new: Any
        if draft and self._draft is not None:
            source = DraftCheckpoint(self._draft.algorithm, self._draft.target, os.fspath(path), revision)
            new = source.build(target, options.sizes, *options.arrangement)
            load = functools.partial(source.load, new, target, layout)
        else:
            checkpoint = Checkpoint(path, revision, options.json_model_override_args, options.quantization)
            new = checkpoint.splitter(target.dtype, True, *options.arrangement).build(options.sizes)
            load = functools.partial(load_target, checkpoint, new, layout, options, "auto")
        del target

        def read() -> replace.Changes:
            load()
            return replace.from_module(self._served(draft), new, copy=False)

        return self._replace(read, draft, version)

    def load_adapter(self, name: object, source: Any, config: Mapping[str, Any] | None = None) -> None:
        """`source` is a path, an `Adapter`, or PEFT's tensors that go with `config`."""
        if not isinstance(name, str) or not name:
            raise checks.refuse("lora_name", name, "a string that is not empty")
        if isinstance(source, Mapping) != isinstance(config, Mapping):
            raise InvalidArgumentError("config_dict goes with a dict of PEFT's tensors, and only with one.")
        model, layout = self._served(False), self._runner.layout
        adapter = (
            source
            if isinstance(source, Adapter)
            else load_lora(source)
            if config is None
            else from_peft(config, source)
        )
        loaded = self._adapters.prepare(model, adapter)
        if (ranks := self._adapters.widest(loaded)) != self._adapters.widest() and not self._runner.released:
            needed = _bytes_each(lora_types(model, layout, ranks, self._options.max_loras_per_batch))
            if 2 * needed > (free := memory_of(layout.devices).free):
                raise InvalidArgumentError(
                    f"The slots for this adapter need {gigabytes(needed)}, and as much to fill them, but a device has "
                    f"{gigabytes(free)} free. Lower max_loras_per_batch or mem_fraction_static."
                )
        self._adapters[name] = loaded

    def release(self) -> None:
        self._served(False)
        self._worker.when_idle(self._release)

    def resume(self) -> None:
        self._served(False)
        self._worker.when_idle(self._resume)

    def _release(self) -> None:
        self._worker.groups.flush()
        self._runner.release()

    def _resume(self) -> None:
        types = self._runner.programs.recipes
        needed = _bytes_each((types.state.pools, types.memory and types.memory.pools))
        if self._runner.released and needed > (free := memory_of(self._runner.layout.devices).free):
            raise EngineError(f"The pools need {gigabytes(needed)}, and {gigabytes(free)} is free. {_STILL_RELEASED}")
        try:
            self._runner.resume()
        except jax.errors.JaxRuntimeError as error:
            raise EngineError(f"The pools do not fit in the gaps of the device's memory. {_STILL_RELEASED}") from error

    def _served(self, draft: bool) -> Any:
        if self._options.nnodes > 1:
            raise InvalidArgumentError("With nnodes above 1, weights, adapters and pools cannot change. Start anew.")
        if draft and self._draft is None:
            raise InvalidArgumentError("This engine has no draft model. Start it with NEXTN, EAGLE or EAGLE3.")
        return self._runner.module(draft)

    def _replace(self, changes: Callable[[], replace.Changes], draft: bool, version: object) -> str:
        """The cache is stale afterwards anyway, so its memory serves to hold the old and the new weights at once."""
        if not isinstance(version, str | None):
            raise checks.refuse("weight_version", version, "a string")

        def swap() -> str:
            layout = self._runner.layout
            needed = 1.5 * weight_bytes_each(self._served(draft), layout)
            if borrows := not self._runner.released and memory_of(layout.devices).free < needed:
                self._release()
            try:
                self._runner.replace(replace.changed(self._served(draft), changes()), draft)
                self._worker.forget()
                self._count += not draft
                if version is not None or not draft:
                    self._worker.weight_version = version or str(self._count)
            except jax.errors.JaxRuntimeError as error:
                raise EngineError(f"The weights are unchanged, since the new ones failed: {error}") from None
            except JaxserveError as error:
                raise type(error)(f"The weights are unchanged. {error}") from None
            finally:
                if borrows:
                    self._resume()
            return self._worker.weight_version

        return self._worker.when_idle(swap)


def _bytes_each(types: Any) -> int:
    return sum(math.prod(t.sharding.shard_shape(t.shape)) * t.dtype.itemsize for t in jax.tree.leaves(types))

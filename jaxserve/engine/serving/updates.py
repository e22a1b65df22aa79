"""Changing what a running engine serves: its weights, its adapters, and whether it holds its memory."""

import os
from collections.abc import Callable, Collection, Mapping
from typing import Any, Protocol

import jax

from jaxserve.api import checks
from jaxserve.api.options import EngineOptions
from jaxserve.checkpoint.drafts import DraftCheckpoint
from jaxserve.checkpoint.load import Checkpoint
from jaxserve.checkpoint.lora.adapters import Adapter
from jaxserve.checkpoint.lora.peft import from_peft, load_lora
from jaxserve.checkpoint.mapping import replace
from jaxserve.checkpoint.mapping.cache_scales import read_scale_file
from jaxserve.checkpoint.overrides import parse_overrides
from jaxserve.checkpoint.sentence_files import Declared, read_for_decoder
from jaxserve.engine.adapters import Adapters, Loaded
from jaxserve.engine.step.programs.state import bytes_each
from jaxserve.engine.step.runner import Runner
from jaxserve.engine.step.weights import Parked
from jaxserve.errors import CheckpointError, EngineError, InvalidArgumentError, JaxserveError, gigabytes
from jaxserve.models.determinism import check_adapter_has_fixed_order
from jaxserve.models.layers.decoder import LayerStack
from jaxserve.models.splitting import weight_bytes_each
from jaxserve.sharding.devices import memory_of
from jaxserve.sharding.hosts import Hosts

_TAGS = ("kv_cache", "weights", "cuda_graph")
"""SGLang's names for the pools, the weights, and what compiled programs keep between steps."""
_MAKE_ROOM = "Drop the arrays that training left on the device, and older copies of engine.model"
_STILL_RELEASED = f"They stay released. {_MAKE_ROOM}, then call resume_memory_occupation()."
_FAILURES = (jax.errors.JaxRuntimeError, MemoryError, OSError)


class Turns(Protocol):
    """What `Updates` needs of a worker."""

    runner: Runner
    weight_version: str

    def run[T](self, function: Callable[[], T]) -> T: ...
    def when_idle[T](self, function: Callable[[], T]) -> T: ...
    def while_paused[T](self, function: Callable[[], T]) -> T: ...
    def forget(self) -> None: ...


class Updates:
    """Runs on callers' threads. What touches the device waits its turn on the worker's.

    On several hosts every rank makes the same call, and they agree on whatever could differ between them.
    """

    def __init__(
        self,
        worker: Turns,
        adapters: Adapters,
        options: EngineOptions,
        draft: DraftCheckpoint | None,
        declared: Declared | None,
        hosts: Hosts,
    ) -> None:
        self._worker, self._runner, self._adapters = worker, worker.runner, adapters
        self._options, self._draft, self._declared, self._hosts = options, draft, declared, hosts
        self.count = 0
        self.fingerprint: str | None = None
        """Of the last update, if that came from a checkpoint with the cache scales in it."""

    def from_tensors(self, weights: Any, draft: bool, version: object, pause: bool) -> str:
        served = self._served(draft)
        changes = (replace.from_module if isinstance(weights, LayerStack) else replace.from_pairs)(served, weights)
        del served  # The old arrays must be free to go before the pools come back.
        return self._replace(lambda: changes, draft, version, pause)

    def from_disk(
        self,
        path: str | os.PathLike[str],
        load_format: str | None,
        revision: str | None,
        draft: bool,
        version: object,
        pause: bool,
    ) -> str:
        options, layout, form = self._options, self._runner.layout, "auto" if load_format is None else load_format
        self._served(checks.flag("draft", draft))
        loaded: str | None = None
        # The new module is made inside `read`, so that nothing holds its arrays after a failure.
        if draft and self._draft is not None:
            if form != "auto":
                raise checks.refuse("load_format", form, "'auto' for a draft, whose files decide")
            first = self._draft
            source = self._agreed(lambda: DraftCheckpoint(first.algorithm, first.target, os.fspath(path), revision))

            def read() -> replace.Changes:
                target = self._served(False)
                source.load(new := source.build(target, options.sizes, *options.arrangement), target, layout)
                return replace.from_module(self._served(True), new, copy=False)
        else:
            overrides = options.json_model_override_args
            checkpoint = self._agreed(lambda: Checkpoint(path, revision, overrides, options.quantization))
            self._agreed(lambda: self._check_declared(checkpoint))

            def read() -> replace.Changes:
                nonlocal loaded
                target = self._served(False)
                new = checkpoint.splitter(target.dtype, True, *options.arrangement).build(options.sizes)
                file = options.quantization_param_path
                scales = None if file is None else read_scale_file(file, len(new.layers))
                identify = Hosts() if scales is None and self._hosts.count == 1 else None
                loaded = checkpoint.load(new, layout, form, scales, identify=identify)
                return replace.from_module(target, new, copy=False)

        return self._replace(read, draft, version, pause, lambda: loaded)

    def copy_from(self, other: "Updates", draft: bool, pause: bool) -> None:
        """Takes another replica's weights, with their version."""
        changes = replace.from_module(self._served(draft), other._served(draft))
        self._replace(lambda: changes, draft, other._worker.weight_version, pause)
        self.count, self.fingerprint = other.count, other.fingerprint

    def load_adapter(
        self, name: object, source: Any, config: Mapping[str, Any] | None = None, *, pinned: object = False
    ) -> None:
        """`source` is a path, an `Adapter`, or PEFT's tensors that go with `config`."""
        if not isinstance(name, str) or not name:
            raise checks.refuse("lora_name", name, "a string that is not empty")
        if isinstance(source, Mapping) != isinstance(config, Mapping):
            raise InvalidArgumentError("config_dict goes with a dict of PEFT's tensors, and only with one.")
        adapter = (
            source
            if isinstance(source, Adapter)
            else load_lora(source)
            if config is None
            else from_peft(config, source)
        )
        loaded = self.prepare_adapter(adapter, checks.flag("pinned", pinned))
        if self._options.enable_deterministic_inference:
            check_adapter_has_fixed_order("enable_deterministic_inference", loaded.layers, loaded.own)
        if (ranks := self._adapters.widest(loaded)) != self._adapters.widest() and not self._runner.pools_released:
            needed = bytes_each(self._runner.shapes.adapters(ranks))
            if 2 * needed > (free := memory_of(self._runner.layout.local_devices).free):
                raise InvalidArgumentError(
                    f"The slots for this adapter need {gigabytes(needed)}, and as much to fill them, but a device has "
                    f"{gigabytes(free)} free. Lower max_loras_per_batch or mem_fraction_static."
                )
        self._adapters[name] = loaded

    def prepare_adapter(self, adapter: Adapter, pinned: bool) -> Loaded:
        return self._adapters.prepare(self._served(False), adapter, pinned)

    def release(self, tags: object) -> None:
        chosen = chosen_tags(tags) or {"kv_cache"}

        def release() -> None:
            if "weights" in chosen:
                try:
                    self._runner.weights.release()
                except _FAILURES as error:
                    raise EngineError(f"The weights stay, since copying them to the host failed: {error!r}") from None
            if "kv_cache" in chosen:
                self._release_pools()
            if "cuda_graph" in chosen:
                self._runner.release_buffers()

        self._worker.when_idle(release)

    def resume(self, tags: object) -> None:
        chosen = chosen_tags(tags) or set(_TAGS)

        def resume() -> None:
            if problem := self._resume(chosen):
                raise EngineError(f"{problem} {_STILL_RELEASED}")

        self._worker.when_idle(resume)

    def _release_pools(self) -> None:
        self._worker.forget()
        self._runner.release_pools()

    def _resume(self, tags: Collection[str]) -> str | None:
        """Returns what stood in the way, if anything did."""
        if "weights" in tags:
            try:
                self._runner.weights.resume()
            except _FAILURES:
                return "The weights wait on the host, and do not fit in the device's memory."
        return self._resume_pools() if "kv_cache" in tags else None

    def _resume_pools(self) -> str | None:
        types = self._runner.shapes.state
        needed = bytes_each((types.pools, types.drafter_pools))
        if self._runner.pools_released and needed > (free := self._free_memory()):
            return f"The pools need {gigabytes(needed)}, and {gigabytes(free)} is free."
        try:
            self._agreed(self._runner.resume_pools)
        except (CheckpointError, *_FAILURES):
            self._runner.release_pools()
            return "The pools do not fit in the gaps of the device's memory."
        return None

    def _free_memory(self) -> int:
        return min(self._hosts.exchange(memory_of(self._runner.layout.local_devices).free))

    def _agreed[T](self, function: Callable[[], T]) -> T:
        """If it fails on any host, it does on all. It must not wait for the others itself."""
        try:
            result = function()
        except (JaxserveError, *_FAILURES) as error:
            self._hosts.exchange(str(error))
            raise
        for rank, problem in enumerate(self._hosts.exchange(None)):
            if problem is not None:
                raise CheckpointError(f"On rank {rank}: {problem}")
        return result

    def _check_declared(self, checkpoint: Checkpoint) -> None:
        """A checkpoint with no `modules.json`, as a trainer saves it, keeps the served one's pooling."""
        if self._declared is None:
            return
        overridden = parse_overrides(self._options.json_model_override_args)
        if read_for_decoder(checkpoint.source, self._served(False), overridden) not in (None, self._declared):
            raise CheckpointError(
                f"The sentence-transformers modules or settings of {checkpoint.source.name} differ from the served "
                "ones, and an update replaces only the model's weights. Start a new engine."
            )

    def _served(self, draft: bool) -> Any:
        if draft and self._draft is None:
            raise InvalidArgumentError("This engine has no draft model. Start it with NEXTN, EAGLE, EAGLE3 or DFLASH.")
        return self._runner.weights.module(draft)

    def check_can_replace(self, draft: bool, version: object) -> None:
        if not isinstance(version, str | None):
            raise checks.refuse("weight_version", version, "a string")
        if not draft and (stale := self._adapters.from_weights()):
            raise InvalidArgumentError(
                f"The adapter {stale[0]} was computed from the present weights. Unload it before the update, and load "
                "it again after."
            )

    def _replace(
        self,
        changes: Callable[[], replace.Changes],
        draft: bool,
        version: object,
        pause: bool,
        fingerprint: Callable[[], str | None] = lambda: None,
    ) -> str:
        """The cache is stale afterwards anyway, so its memory serves to hold the old and the new weights at once."""

        def swap() -> str:
            self.check_can_replace(draft, version)
            layout = self._runner.layout
            needed = 1.5 * weight_bytes_each(self._served(draft), layout)
            if borrows := not self._runner.pools_released and self._free_memory() < needed:
                self._release_pools()
            try:
                self._install(changes, draft, borrows)
            except _FAILURES as error:
                kind, message = EngineError, f"The weights are unchanged, since the new ones failed: {error}"
            except JaxserveError as error:
                kind, message = type(error), f"The weights are unchanged. {error}"  # type: ignore[assignment]
            else:
                self._worker.forget()
                if not draft:
                    self.count, self.fingerprint = self.count + 1, fingerprint()
                if version is not None or not draft:
                    self._worker.weight_version = str(version or self.count)
                return self._worker.weight_version
            # Only here is the exception gone, and with it the frames that hold the new arrays.
            if borrows and (problem := self._resume(_TAGS)):
                message += f" {problem} {_STILL_RELEASED}"
            raise kind(message)

        return (self._worker.while_paused if checks.flag("pause", pause) else self._worker.when_idle)(swap)

    def _install(self, changes: Callable[[], replace.Changes], draft: bool, borrows: bool) -> None:
        """Serves the new weights, with pools if those were borrowed. A failure leaves the old ones.

        Old weights whose memory the pools need wait on the host until the pools exist, if there is one host.
        """
        old: list[Any] = jax.tree.leaves(self._served(draft))
        new = jax.tree.leaves(replace.changed(self._served(draft), self._agreed(changes)))
        self._runner.weights.replace(new, draft)
        if not borrows:
            return
        replaced = [index for index in range(len(old)) if old[index] is not new[index]]
        eighths = [part for start in range(8) if (part := replaced[start::8]) and self._hosts.count == 1]
        try:
            while problem := self._resume_pools():
                if not eighths:
                    raise EngineError(f"Beside the new ones there is no room. {problem} {_MAKE_ROOM}, and try again.")
                for index in eighths.pop():
                    old[index] = Parked(old[index])
        except BaseException:
            self._runner.weights.replace(old, draft)
            raise


def chosen_tags(tags: object) -> set[str]:
    if not isinstance(tags, list | tuple | set | None):
        raise checks.refuse("tags", tags, f"a list of some of {', '.join(_TAGS)}")
    return {checks.choice("A tag", tag, _TAGS) for tag in tags or ()}

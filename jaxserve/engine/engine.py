"""The public `Engine`."""

import logging
import os
from collections.abc import Callable, Collection, Mapping
from types import SimpleNamespace
from typing import Any, Self

from jaxserve.api import checks
from jaxserve.api.capabilities import Capabilities
from jaxserve.api.options import EngineOptions
from jaxserve.checkpoint.load import Checkpoint
from jaxserve.engine.encoder.encoder import Encoder
from jaxserve.engine.generator import Generator
from jaxserve.engine.request_methods import RequestMethods
from jaxserve.engine.serving.cluster import follow
from jaxserve.engine.serving.updates import Updates
from jaxserve.engine.startup import start
from jaxserve.models.drafts.base import Draft
from jaxserve.sharding.hosts import Cluster, Hosts


class Engine(RequestMethods):
    """Serves one model in this process, on a worker thread for each replica. Any thread or event loop may call it.

    `model_path` is a hub id or a folder. The keywords are listed in docs/python.md and by
    `python -m jaxserve.generate --help`.

    With a `node_rank` above 0 the constructor never returns. It runs rank 0's steps until that engine shuts down, and
    then raises `SystemExit(0)`, so every host can run the same script.
    """

    def __init__(self, model_path: str | os.PathLike[str] | None = None, **keywords: Any) -> None:
        options = EngineOptions.parse({"model_path": model_path, **keywords})
        if options.log_level is not None:
            _set_log_level(options.log_level)
        self._served = _serve(options)
        self._open = True

    def update_weights_from_tensor(
        self,
        named_tensors: Any,
        load_format: None = None,
        flush_cache: bool = True,
        *,
        draft: bool = False,
        weight_version: str | None = None,
        pause: bool = False,
    ) -> tuple[bool, str]:
        """Serves a copy of a module's weights, or of some `(checkpoint name, array)` pairs. `draft` is for its pairs.

        Earlier requests finish on the old weights, and later ones wait; with `pause`, they go on with the new ones.
        A failure raises, and changes nothing.
        `flush_cache=False` says that more updates follow. Either way, nothing that the old weights computed is reused.
        """
        if load_format is not None:
            raise checks.refuse("load_format", load_format, "None, with a module or (checkpoint name, array) pairs")
        checks.flag("flush_cache", flush_cache)
        draft = checks.flag("draft", draft) or isinstance(named_tensors, Draft)
        version = self._generator("update_weights_from_tensor").replicas.update(
            lambda first: first.from_tensors(named_tensors, draft, weight_version, pause), draft, pause
        )
        return True, f"The weights are at version {version}."

    def update_weights_from_disk(
        self,
        model_path: str | os.PathLike[str],
        load_format: str | None = None,
        *,
        revision: str | None = None,
        draft: bool = False,
        weight_version: str | None = None,
        pause: bool = False,
    ) -> tuple[bool, str]:
        """`update_weights_from_tensor` for a checkpoint of the same shapes and formats."""
        version = self._generator("update_weights_from_disk").replicas.update(
            lambda first: first.from_disk(model_path, load_format, revision, draft, weight_version, pause), draft, pause
        )
        return True, f"The weights are at version {version}."

    def load_lora_adapter(self, lora_name: str, lora_path: str | os.PathLike[str], pinned: bool = False) -> None:
        """Loads a PEFT adapter, for requests that pass its name as `lora_path`. It replaces one of that name.

        A `pinned` one has a slot on the device to itself.
        """
        self._updates("load_lora_adapter").load_adapter(lora_name, lora_path, pinned=pinned)

    def load_lora_adapter_from_tensors(
        self, lora_name: str, tensors: Any, config_dict: Mapping[str, Any] | None = None
    ) -> None:
        """The same for a copy of what `init_lora` gave, or for PEFT's tensors with their config."""
        self._updates("load_lora_adapter_from_tensors").load_adapter(lora_name, tensors, config_dict)

    def unload_lora_adapter(self, lora_name: str) -> None:
        """Requests that have it already finish with it."""
        self._generator("unload_lora_adapter").adapters.unload(lora_name)

    def load_hooks(self, name: str, hooks: Mapping[str, Callable[[Any], Any]]) -> None:
        """Compiles functions, by site, into the steps of requests that pass `hooks=name`.

        Each takes one token's value, and returns its replacement, or a pair of that and an array for the caller.
        """
        self._generator("load_hooks").load_hooks(name, hooks)

    def unload_hooks(self, name: str) -> None:
        """Requests that have them already finish with them."""
        self._generator("unload_hooks").prepare.intake.hooks.unload(name)

    def release_memory_occupation(self, tags: Collection[str] | None = None) -> None:
        """Frees memory once running requests have ended. By default only the cache's: the weights stay, as `model`.

        Of the `tags`, `kv_cache` is that, `weights` moves those to the host, and `cuda_graph` frees programs' buffers.
        """
        self._generator("release_memory_occupation").replicas.on_each(lambda _, updates: updates.release(tags))

    def resume_memory_occupation(self, tags: Collection[str] | None = None) -> None:
        """Takes back what `tags` names, or by default all that was released."""
        self._generator("resume_memory_occupation").replicas.on_each(lambda _, updates: updates.resume(tags))

    def flush_cache(self) -> None:
        """Empties the prefix cache. Running requests go on, and add nothing more to it."""
        if isinstance(self._served, Generator):
            self._served.replicas.on_each(lambda worker, _: worker.run(worker.scheduler.flush))

    def warmup(self) -> dict[str, Any]:
        """Compiles every program, so that no later request waits for one. Returns their count and the seconds taken."""
        return self._served.warmup()

    def get_server_info(self) -> dict[str, Any]:
        """The options as resolved, the kernels chosen, and counters. Never waits for the worker."""
        info = self._served.info()
        return info | {"served_model_name": info["served_model_name"] or info["model_path"]}

    def shutdown(self) -> None:
        """Ends running requests with `abort`, and frees the device's memory. Calling it again does nothing."""
        self._served.shutdown()
        self._open = False

    @property
    def capabilities(self) -> Capabilities:
        """Which methods and inputs this model takes."""
        return self._served.capabilities

    @property
    def model(self) -> Any:
        """The Flax module being served, for `jaxserve.forward`.

        Each read gives a new module over the served arrays, so assigning to it changes nothing here. Do not donate
        them.
        """
        return self._served.model

    @property
    def draft_model(self) -> Any:
        """As `model`, for NextN's or EAGLE's draft; else None."""
        return self._served.module(draft=True) if isinstance(self._served, Generator) else None

    @property
    def tokenizer(self) -> Any:
        """A transformers tokenizer; None with `skip_tokenizer_init`."""
        return self._served.tokenizer

    @property
    def tokenizer_manager(self) -> SimpleNamespace:
        """Where SGLang scripts look for `tokenizer` and `context_len`."""
        return SimpleNamespace(tokenizer=self.tokenizer, context_len=self.get_server_info()["context_length"])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def __repr__(self) -> str:
        info = self.get_server_info()
        state = f"{info['dtype']} on {info['device_kind']}" if self._open else "shut down"
        return f"<Engine {info['model_path']}: {state}, context {info['context_length']}>"

    def _updates(self, method: str) -> Updates:
        return self._generator(method).updates


def _serve(options: EngineOptions) -> Generator | Encoder:
    hosts = Hosts()
    if options.dist_init_addr is not None:
        hosts = Cluster(options.nnodes, options.node_rank, options.dist_init_addr, options.dist_timeout)
    try:
        checkpoint = Checkpoint(
            options.model_path, options.revision, options.json_model_override_args, options.quantization
        )
        if checkpoint.is_encoder:
            return Encoder(checkpoint, options)
        started = start(checkpoint, options, hosts)
        if not hosts.rank:
            return Generator(checkpoint, started, options, hosts)
        follow(started.runners[0], hosts, options, started.draft)
    except BaseException as error:
        hosts.leave(error)
        raise
    hosts.leave()
    raise SystemExit(0)


def _set_log_level(level: str) -> None:
    logger = logging.getLogger("jaxserve")
    logger.setLevel(level.upper())
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())

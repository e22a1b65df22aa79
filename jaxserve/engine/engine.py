"""The public `Engine`."""

import asyncio
import atexit
import dataclasses
import logging
import os
import time
import weakref
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, Self

import jax

from jaxserve.engine import checks
from jaxserve.engine.calls import Call, Stream
from jaxserve.engine.follower import follow
from jaxserve.engine.groups import Groups
from jaxserve.engine.intake import Intake, Prompts
from jaxserve.engine.options import EngineOptions
from jaxserve.engine.packing import Packer
from jaxserve.engine.pages import PageCache
from jaxserve.engine.startup import start
from jaxserve.engine.worker import Worker
from jaxserve.errors import EngineError
from jaxserve.models.layers.decoder import Decoder
from jaxserve.sharding.hosts import Cluster, Hosts


class Engine:
    """Serves one model in this process, on one worker thread. Any thread or event loop may call it.

    `model_path` is a hub id or a folder. The keywords are listed in docs/python.md and by
    `python -m jaxserve.generate --help`.

    With a `node_rank` above 0 the constructor never returns. It runs rank 0's steps until that engine shuts down, and
    then raises `SystemExit(0)`, so every host can run the same script.
    """

    def __init__(self, model_path: str | os.PathLike[str] | None = None, **keywords: Any) -> None:
        self._options = options = EngineOptions.parse({"model_path": model_path, **keywords})
        if options.log_level is not None:
            _set_log_level(options.log_level)

        hosts = Hosts()
        if options.dist_init_addr is not None:
            hosts = Cluster(options.nnodes, options.node_rank, options.dist_init_addr, options.dist_timeout)
        try:
            model, runner, limits, self._tokenizer, eos_ids, self._facts = start(options, hosts)
            if hosts.rank:
                follow(runner, hosts)
        except BaseException as error:
            hosts.leave(error)
            raise
        if hosts.rank:
            hosts.leave()
            raise SystemExit(0)

        self._model: Decoder | None = model
        self._limits = limits
        self._intake = Intake(model, limits, self._tokenizer, eos_ids, options.random_seed)
        reuse = not options.disable_radix_cache
        caches = [PageCache(limits.kinds, limits.page_size, reuse) for _ in range(options.dp_size)]
        self._worker = Worker(
            Groups(caches, limits.max_running, limits.chunk),
            Packer(limits, model.config.vocab_size),
            runner,
            hosts,
            options.max_queued_requests,
        )
        self._stop = weakref.finalize(self, self._worker.stop)  # Also runs at exit.
        if hosts.count > 1:
            atexit.register(self._stop)  # Registered last, so that it runs while the hosts are still connected.

    def generate(
        self,
        prompt: Any = None,
        sampling_params: Any = None,
        input_ids: Any = None,
        image_data: Any = None,
        *,
        stream: bool = False,
        **options: Any,
    ) -> Any:
        """Continues a text or a list of ids, or several of either.

        Returns `{"text", "output_ids", "meta_info"}`; for several prompts or `n` > 1, a list of them ordered by prompt,
        then sample; with `stream=True`, an iterator of cumulative ones. `sampling_params` and the options
        `return_logprob`, `logprob_start_len`, `top_logprobs_num`, `token_ids_logprob`, `return_routed_experts` and
        `rid` each take one value, or one for each prompt.
        """
        options |= {"sampling_params": sampling_params, "image_data": image_data}
        return self._run(self._prepare(self._intake.plain(prompt, input_ids), stream, options))

    def chat(
        self,
        messages: Any,
        sampling_params: Any = None,
        *,
        tools: Any = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        stream: bool = False,
        **options: Any,
    ) -> Any:
        """`generate` for one conversation of OpenAI-style messages, or a list of them.

        It runs to the end by default.
        """
        options |= {"sampling_params": sampling_params}
        return self._run(self._prepare(self._intake.chat(messages, tools, chat_template_kwargs), stream, options))

    async def async_generate(
        self,
        prompt: Any = None,
        sampling_params: Any = None,
        input_ids: Any = None,
        image_data: Any = None,
        *,
        stream: bool = False,
        **options: Any,
    ) -> Any:
        """`generate` for an event loop. Read a stream with `async for`. Cancelling the task aborts the requests."""
        options |= {"sampling_params": sampling_params, "image_data": image_data}
        return await self._async_run(self._intake.plain(prompt, input_ids), stream, options)

    async def async_chat(
        self,
        messages: Any,
        sampling_params: Any = None,
        *,
        tools: Any = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        stream: bool = False,
        **options: Any,
    ) -> Any:
        """`chat` for an event loop."""
        options |= {"sampling_params": sampling_params}
        return await self._async_run(self._intake.chat(messages, tools, chat_template_kwargs), stream, options)

    def abort(self, rid: str) -> None:
        """Ends with `abort` every sample of this request, or the one sample with this id.

        Does nothing if it has ended.
        """
        if not isinstance(rid, str):
            raise checks.refuse("rid", rid, "a string")
        self._worker.abort(rid)

    def flush_cache(self) -> None:
        """Empties the prefix cache. Running requests go on, and add nothing more to it."""
        self._worker.run(self._worker.groups.flush)

    def warmup(self) -> dict[str, Any]:
        """Compiles every program, so that no later request waits for one. Returns their count and the seconds taken."""
        started = time.perf_counter()
        self._worker.warm_up()
        return {"programs": len(self._worker.runner.programs), "seconds": time.perf_counter() - started}

    def get_server_info(self) -> dict[str, Any]:
        """The options as resolved, the kernels chosen, and counters. Never waits for the worker."""
        limits, groups, programs = self._limits, self._worker.groups, self._worker.runner.programs
        pools = [pool for scheduler in groups.schedulers for pool in scheduler.cache.pools]
        return {
            **dataclasses.asdict(self._options),
            **self._facts,
            "context_length": limits.context_length,
            "max_total_tokens": limits.total_tokens,
            "max_running_requests": limits.max_running * len(groups.schedulers),
            "chunked_prefill_size": limits.chunk * len(groups.schedulers),
            "page_size": limits.page_size,
            "pages_total": sum(pool.size for pool in pools),
            "pages_in_use": sum(pool.size - pool.available for pool in pools),
            "pages_cached": sum(len(pool.evictable) for pool in pools),
            "running_requests": groups.running,
            "queued_requests": self._worker.queued,
            "steps": self._worker.steps,
            "preemptions": sum(scheduler.preemptions for scheduler in groups.schedulers),
            "programs": len(programs),
            "compilations": programs.compilations,
        }

    def shutdown(self) -> None:
        """Ends running requests with `abort`, and frees the device's memory. Calling it again does nothing."""
        self._stop()
        self._model = None

    @property
    def model(self) -> Decoder:
        """The Flax module being served, for `jaxserve.forward`.

        Each read gives a new module over the served arrays, so assigning to it changes nothing here. Do not donate
        them.
        """
        if self._options.nnodes > 1:
            raise EngineError("With nnodes above 1 the weights lie on several hosts, so there is no model to return.")
        if self._model is None:
            raise EngineError("The engine was shut down. Create a new one, or use jaxserve.load_model.")
        return jax.tree.map(lambda array: array, self._model)

    @property
    def tokenizer(self) -> Any:
        """A transformers tokenizer; None with `skip_tokenizer_init`."""
        return None if self._tokenizer is None else self._tokenizer.pretrained

    @property
    def tokenizer_manager(self) -> SimpleNamespace:
        """Where SGLang scripts look for `tokenizer` and `context_len`."""
        return SimpleNamespace(tokenizer=self.tokenizer, context_len=self._limits.context_length)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def __repr__(self) -> str:
        state = f"{self._facts['dtype']} on {self._facts['device_kind']}" if self._stop.alive else "shut down"
        return f"<Engine {self._options.model_path}: {state}, context {self._limits.context_length}>"

    def _prepare(self, prompts: Prompts, stream: bool, options: Mapping[str, Any]) -> Call:
        requests = self._intake.requests(prompts, checks.flag("stream", stream), options)
        return Call(requests, single=prompts.single and len(requests) == 1, streams=stream, owner=self)

    def _submit(self, call: Call) -> None:
        call.on_drop(self._worker.drop)
        self._worker.submit(call.requests, call.mailbox)

    def _run(self, call: Call) -> Any:
        self._submit(call)
        return Stream(call) if call.streams else call.results(call.wait())

    async def _async_run(self, prompts: Prompts, stream: bool, options: Mapping[str, Any]) -> Any:
        call = await asyncio.to_thread(self._prepare, prompts, stream, options)  # Tokenizing must not block the loop.
        self._submit(call)
        return Stream(call) if call.streams else call.results(await call.async_wait())


def _set_log_level(level: str) -> None:
    logger = logging.getLogger("jaxserve")
    logger.setLevel(level.upper())
    if not logger.hasHandlers():
        logger.addHandler(logging.StreamHandler())

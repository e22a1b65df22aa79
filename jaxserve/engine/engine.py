"""The public `Engine`."""

import asyncio
import dataclasses
import logging
import os
import time
import weakref
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, Self

from jaxserve.checkpoint.load import Checkpoint
from jaxserve.checkpoint.source import open_source
from jaxserve.checkpoint.tokenizer import Tokenizer
from jaxserve.engine import checks
from jaxserve.engine.calls import Call, Stream
from jaxserve.engine.intake import Intake, Prompts
from jaxserve.engine.limits import gpu_share, plan_limits
from jaxserve.engine.options import EngineOptions
from jaxserve.engine.pages import PageCache
from jaxserve.engine.runner import Runner
from jaxserve.engine.scheduler import Scheduler
from jaxserve.engine.worker import Worker
from jaxserve.errors import CheckpointError, EngineError
from jaxserve.kernels.ops import choose_ops
from jaxserve.models.layers.decoder import Decoder
from jaxserve.models.layers.moe import FUSION_KEY
from jaxserve.sharding.devices import find_device, memory_of
from jaxserve.sharding.mesh import Layout


class Engine:
    """Serves one model in this process, on one worker thread. Any thread or event loop may call it.

    `model_path` is a hub id or a folder. The keywords are listed in docs/python.md and by
    `python -m jaxserve.generate --help`.
    """

    def __init__(self, model_path: str | os.PathLike[str] | None = None, **keywords: Any) -> None:
        self._options = options = EngineOptions.parse({"model_path": model_path, **keywords})
        if options.log_level is not None:
            _set_log_level(options.log_level)

        # All that can be refused is settled before the weights are downloaded.
        checkpoint = Checkpoint(options.model_path, options.revision, options.json_model_override_args)
        if options.disable_shared_experts_fusion:
            checkpoint.config[FUSION_KEY] = True
        self._device = device = find_device(options.device, gpu_share(options))
        model = checkpoint.build(options.dtype, device)
        self._limits = limits = plan_limits(model, options, memory_of(device), device.platform == "cpu")
        ops = choose_ops(model.kernel_needs, device, options.kernel_backend)
        self._tokenizer = _load_tokenizer(checkpoint, options)
        generation = checkpoint.generation_config()
        eos_ids = _eos_ids(generation, checkpoint.config, self._tokenizer, model.config.vocab_size)

        layout = Layout.over([device])
        checkpoint.load(model, layout, options.load_format)
        self._model: Decoder | None = model
        self._facts = {
            "dtype": str(model.dtype),
            "commit": checkpoint.source.commit,
            "kernels": ops.report(model.kernel_needs),
            "generation_config": generation,
        }
        self._intake = Intake(model, limits, self._tokenizer, eos_ids, options.random_seed)
        cache = PageCache(limits.kinds, limits.page_size, reuse=not options.disable_radix_cache)
        self._worker = Worker(
            Runner(model, ops, layout, limits),
            Scheduler(cache, limits.max_running, limits.chunk),
            options.max_queued_requests,
        )
        self._stop = weakref.finalize(self, self._worker.stop)  # Also runs at exit.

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
        """Ends every sample of this request with `abort`. Does nothing if it has ended."""
        if not isinstance(rid, str):
            raise checks.refuse("rid", rid, "a string")
        self._worker.abort(rid)

    def flush_cache(self) -> None:
        """Empties the prefix cache. Running requests go on, and add nothing more to it."""
        self._worker.run(self._worker.scheduler.cache.flush)

    def warmup(self) -> dict[str, Any]:
        """Compiles every program, so that no later request waits for one. Returns their count and the seconds taken."""
        started = time.perf_counter()
        self._worker.run(self._worker.runner.warm_up)
        return {"programs": len(self._worker.runner.programs), "seconds": time.perf_counter() - started}

    def get_server_info(self) -> dict[str, Any]:
        """The options as resolved, the kernels chosen, and counters. Never waits for the worker."""
        limits, scheduler, programs = self._limits, self._worker.scheduler, self._worker.runner.programs
        pools = scheduler.cache.pools
        return {
            **dataclasses.asdict(self._options),
            **self._facts,
            "device": f"{self._device.platform}:{self._device.id}",
            "device_kind": self._device.device_kind,
            "context_length": limits.context_length,
            "max_total_tokens": limits.total_tokens,
            "max_running_requests": limits.max_running,
            "chunked_prefill_size": limits.chunk,
            "page_size": limits.page_size,
            "pages_total": sum(pool.size for pool in pools),
            "pages_in_use": sum(pool.size - pool.available for pool in pools),
            "pages_cached": sum(len(pool.evictable) for pool in pools),
            "running_requests": len(scheduler.running),
            "queued_requests": self._worker.queued,
            "steps": self._worker.steps,
            "preemptions": scheduler.preemptions,
            "programs": len(programs),
            "compilations": programs.compilations,
        }

    def shutdown(self) -> None:
        """Ends running requests with `abort`, and frees the device's memory. Calling it again does nothing."""
        self._stop()
        self._model = None

    @property
    def model(self) -> Decoder:
        """The Flax module being served, for `jaxserve.forward`."""
        if self._model is None:
            raise EngineError("The engine was shut down. Create a new one, or use jaxserve.load_model.")
        return self._model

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
        state = f"{self._facts['dtype']} on {self._device.device_kind}" if self._stop.alive else "shut down"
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


def _load_tokenizer(checkpoint: Checkpoint, options: EngineOptions) -> Tokenizer | None:
    if options.skip_tokenizer_init:
        return None
    if options.tokenizer_path in (None, options.model_path):
        return Tokenizer(checkpoint.source, options.chat_template)
    return Tokenizer(open_source(options.tokenizer_path or "", first_file="tokenizer.json"), options.chat_template)


def _eos_ids(
    generation: Mapping[str, Any], config: Mapping[str, Any], tokenizer: Tokenizer | None, vocab_size: int
) -> frozenset[int]:
    """Every end token that the checkpoint names anywhere. One outside the vocabulary can never be drawn."""
    ids = [] if tokenizer is None or tokenizer.eos_id is None else [tokenizer.eos_id]
    for file, settings in (("generation_config.json", generation), ("config.json", config)):
        value = settings.get("eos_token_id")
        ids += [] if value is None else value if isinstance(value, list) else [value]
        if not all(type(token) is int for token in ids):
            raise CheckpointError(f"{file}: eos_token_id is {value!r}, but must be an id or a list of ids. Correct it.")
    return frozenset(token for token in ids if 0 <= token < vocab_size)

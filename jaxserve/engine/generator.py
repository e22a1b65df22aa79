"""Serves a decoder: what `Engine` delegates to for a model that generates."""

import atexit
import dataclasses
import time
import weakref
from collections.abc import Mapping
from typing import Any, cast

from jaxserve.engine import checks
from jaxserve.engine.adapters import Adapters
from jaxserve.engine.calls import Call
from jaxserve.engine.groups import Groups
from jaxserve.engine.intake import Intake, Prompts
from jaxserve.engine.options import EngineOptions
from jaxserve.engine.packing import Packer
from jaxserve.engine.pages import PageCache
from jaxserve.engine.scheduler import Drafting
from jaxserve.engine.startup import Started
from jaxserve.engine.updates import Updates
from jaxserve.engine.worker import Worker
from jaxserve.errors import EngineError, InvalidArgumentError
from jaxserve.models.layers.decoder import Decoder
from jaxserve.sharding.hosts import Hosts


class Generator:
    def __init__(self, started: Started, options: EngineOptions, hosts: Hosts) -> None:
        draft, runner, limits, tokenizer, eos_ids, processor, self._facts = started
        model, self.adapters = runner.module(), Adapters(options.max_lora_rank)
        self._options, self._limits, self.vocab_size = options, limits, model.config.vocab_size
        self.tokenizer = None if tokenizer is None else tokenizer.pretrained
        self.intake = Intake(model, limits, tokenizer, processor, eos_ids, self.adapters, options)
        reuse = not options.disable_radix_cache
        caches = [PageCache(limits.kinds, limits.page_size, reuse, runner.looks_ahead) for _ in range(options.dp_size)]
        drafting = Drafting(limits.drafts, limits.max_drafting)
        groups: Groups[Any] = Groups(
            caches, limits.max_running, limits.chunk, limits.step_tokens, drafting, limits.lora_slots
        )
        self._packer = Packer(limits, model.config.vocab_size, self.adapters)
        self.worker = Worker(groups, self._packer, runner, hosts, self.intake.grammars, options.max_queued_requests)
        self._stop = weakref.finalize(self, self.worker.stop)  # Also runs at exit.
        if hosts.count > 1:
            atexit.register(self._stop)  # Registered last, so that it runs while the hosts are still connected.
        self.updates = Updates(self.worker, self.adapters, options, draft)
        try:
            for name, path in cast(dict[str, str], options.lora_paths or {}).items():
                self.updates.load_adapter(name, path)
        except BaseException:
            self._stop()
            raise

    def prepare(self, prompts: Prompts, stream: bool, options: Mapping[str, Any]) -> Call:
        requests = self.intake.requests(prompts, checks.flag("stream", stream), options)
        return Call(requests, single=prompts.single and len(requests) == 1, streams=stream, owner=self)

    def submit(self, call: Call) -> Call:
        call.on_drop(self.worker.drop)
        self.worker.submit(call.requests, call.mailbox)
        return call

    def encode(self, prompt: Any = None, input_ids: Any = None, **options: Any) -> Any:
        """The last token's final hidden state, normalised."""
        if unknown := options.keys() - {"image_data", "pan_and_scan", "priority", "rid", "lora_path"}:
            raise InvalidArgumentError(f"encode on a decoder does not take {min(unknown)}. Leave it out.")
        prompts = dataclasses.replace(self.intake.plain(prompt, input_ids), max_new_tokens=0, embeds=True)
        call = self.submit(self.prepare(prompts, False, options))
        return call.results(call.wait())

    def rerank(self, *_: Any, **__: Any) -> Any:
        raise InvalidArgumentError(
            "rerank needs a cross-encoder (BertForSequenceClassification), and this is a decoder."
        )

    def warmup(self) -> dict[str, Any]:
        started = time.perf_counter()
        self.worker.warm_up()
        return {"programs": len(self.worker.runner.programs), "seconds": time.perf_counter() - started}

    def info(self) -> dict[str, Any]:
        limits, groups, programs = self._limits, self.worker.groups, self.worker.runner.programs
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
            "queued_requests": self.worker.queued,
            "steps": self.worker.steps,
            "preemptions": sum(scheduler.preemptions for scheduler in groups.schedulers),
            "images_encoded": self._packer.images.encoded,
            "lora_adapters": self.adapters.digests,
            "weight_version": self.worker.weight_version,
            "memory_released": self.worker.runner.released,
            "programs": len(programs),
            "compilations": programs.compilations,
        }

    def shutdown(self) -> None:
        self._stop()

    @property
    def model(self) -> Decoder:
        return self.module(draft=False)

    def module(self, draft: bool) -> Any:
        if self._options.nnodes > 1:
            raise EngineError("With nnodes above 1 the weights lie on several hosts, so there is no model to return.")
        return self.worker.runner.module(draft)

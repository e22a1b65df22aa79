"""Serves a decoder: what `Engine` delegates to for a model that generates."""

import asyncio
import atexit
import dataclasses
import time
import weakref
from functools import partialmethod
from typing import Any, cast

from jaxserve.api.options import EngineOptions
from jaxserve.checkpoint.load import Checkpoint
from jaxserve.engine.calls import Call
from jaxserve.engine.encoder.intake import Method
from jaxserve.engine.preparer import Preparer
from jaxserve.engine.requests.sample import Sample
from jaxserve.engine.scheduling.data_parallel import DataParallelScheduler
from jaxserve.engine.scheduling.pages import PageCache
from jaxserve.engine.scheduling.scheduler import Drafting
from jaxserve.engine.scheduling.snapshots import SnapshotCache
from jaxserve.engine.startup import Started
from jaxserve.engine.step.inputs import Packer
from jaxserve.engine.weight_updates import Updates
from jaxserve.engine.worker import Worker
from jaxserve.errors import EngineError, InvalidArgumentError
from jaxserve.models.layers.decoder import Decoder
from jaxserve.sharding.hosts import Hosts


class Generator:
    def __init__(self, checkpoint: Checkpoint, started: Started, options: EngineOptions, hosts: Hosts) -> None:
        draft, runner, limits, tokenizer, eos_ids, processor, self._facts = started
        model = runner.weights.module()
        self._options, self._limits, self.vocab_size = options, limits, model.config.vocab_size
        self.tokenizer = None if tokenizer is None else tokenizer.pretrained
        self.prepare = prepare = Preparer(checkpoint, model, limits, tokenizer, eos_ids, processor, options)
        self.adapters, self.capabilities, declared = prepare.adapters, prepare.capabilities, prepare.declared
        self.files = checkpoint.files
        self.files.check_unchanged()
        self._facts["parsers"] = prepare.reader.markup and prepare.reader.markup.names
        self._facts["embedding_length"] = prepare.text_length
        pages, rules = (limits.kinds, limits.page_size), (not options.disable_radix_cache, runner.looks_ahead)
        caches = [
            PageCache(*pages, *rules) if limits.snapshots is None else SnapshotCache(*pages, limits.snapshots, *rules)
            for _ in range(options.dp_size)
        ]
        drafting = Drafting(limits.drafts, limits.max_drafting)
        scheduler = DataParallelScheduler[Sample](
            caches,
            limits.max_running,
            limits.chunk,
            limits.step_tokens,
            drafting,
            limits.lora_slots,
            self.adapters.pinned,
            limits.image_rows // options.dp_size,
        )
        self._packer = Packer(limits, model.config.vocab_size, self.adapters)
        self.worker = Worker(
            scheduler, self._packer, runner, hosts, prepare.intake.grammars, options.max_queued_requests
        )
        self._stop = weakref.finalize(self, self.worker.stop)  # Also runs at exit.
        if hosts.count > 1:
            atexit.register(self._stop)  # Registered last, so that it runs while the hosts are still connected.
        self.updates = Updates(self.worker, self.adapters, options, draft, declared)
        try:
            for name, path in cast(dict[str, str], options.lora_paths or {}).items():
                self.updates.load_adapter(name, path)
        except BaseException:
            self._stop()
            raise

    def submit(self, call: Call) -> Call:
        call.belong_to(self, self.worker.drop)
        self.worker.submit(call.collectors, call.mailbox)
        return call

    def _read_out(self, method: Method, prompt: Any = None, input_ids: Any = None, /, **options: Any) -> Any:
        call, results = self.prepare.readout(method, prompt, input_ids, options)
        return results(self.submit(call).wait())

    async def _async_read_out(
        self, method: Method, prompt: Any = None, input_ids: Any = None, /, **options: Any
    ) -> Any:
        call, results = await asyncio.to_thread(self.prepare.readout, method, prompt, input_ids, options)
        return await asyncio.to_thread(results, await self.submit(call).async_wait())

    encode, async_encode = partialmethod(_read_out, "encode"), partialmethod(_async_read_out, "encode")
    rerank, async_rerank = partialmethod(_read_out, "rerank"), partialmethod(_async_read_out, "rerank")
    classify, async_classify = partialmethod(_read_out, "classify"), partialmethod(_async_read_out, "classify")

    def load_hooks(self, name: object, hooks: object) -> None:
        if self._options.nnodes > 1:
            raise InvalidArgumentError("Hooks need nnodes=1, since rank 0 cannot send functions to the other hosts.")
        if self._options.enable_deterministic_inference:
            raise InvalidArgumentError("enable_deterministic_inference does not work with hooks. Leave it out.")
        self.prepare.intake.hooks.load(name, hooks, self.worker.runner.layout)

    def warmup(self) -> dict[str, Any]:
        started = time.perf_counter()
        self.worker.warm_up()
        return {"programs": len(self.worker.runner.programs), "seconds": time.perf_counter() - started}

    def info(self) -> dict[str, Any]:
        limits, scheduler, programs = self._limits, self.worker.scheduler, self.worker.runner.programs
        pools = [pool for group in scheduler.schedulers for pool in group.cache.pools]
        return {
            **dataclasses.asdict(self._options),
            **self._facts,
            "context_length": limits.context_length,
            "max_total_tokens": limits.total_tokens,
            "max_running_requests": limits.max_running * len(scheduler.schedulers),
            "chunked_prefill_size": limits.chunk * len(scheduler.schedulers),
            "max_mamba_cache_size": None if limits.snapshots is None else limits.max_running + limits.snapshots,
            "page_size": limits.page_size,
            "pages_total": sum(pool.size for pool in pools),
            "pages_in_use": sum(pool.size - pool.available for pool in pools),
            "pages_cached": sum(len(pool.evictable) for pool in pools),
            "running_requests": scheduler.running,
            "queued_requests": self.worker.queued,
            **self.worker.timings.report(),
            "steps": self.worker.steps,
            "preemptions": sum(group.preemptions for group in scheduler.schedulers),
            "images_encoded": self._packer.images.encoded,
            "lora_adapters": self.adapters.digests,
            "hooks": self.prepare.intake.hooks.names,
            "weight_version": self.worker.weight_version,
            "weight_updates": self.updates.count,
            "update_fingerprint": self.updates.fingerprint,
            "failure": self.worker.failure,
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
        return self.worker.runner.weights.module(draft)

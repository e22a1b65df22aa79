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
from jaxserve.engine.requests import timings
from jaxserve.engine.requests.sample import Sample
from jaxserve.engine.scheduling.data_parallel import DataParallelScheduler
from jaxserve.engine.scheduling.pages import PageCache, PoolKind
from jaxserve.engine.scheduling.router import Router
from jaxserve.engine.scheduling.scheduler import Drafting
from jaxserve.engine.scheduling.snapshots import SnapshotCache
from jaxserve.engine.serving.cluster import ClusterUpdates
from jaxserve.engine.serving.replicas import Replicas
from jaxserve.engine.serving.updates import Updates
from jaxserve.engine.startup import Started
from jaxserve.engine.step.inputs import Packer
from jaxserve.engine.step.programs.offload import host_cache
from jaxserve.engine.step.runner import Runner
from jaxserve.engine.worker import Worker
from jaxserve.errors import EngineError, InvalidArgumentError
from jaxserve.models.layers.decoder import Decoder
from jaxserve.sharding.hosts import Hosts


class Generator:
    def __init__(self, checkpoint: Checkpoint, started: Started, options: EngineOptions, hosts: Hosts) -> None:
        draft, runners, limits, tokenizer, eos_ids, processor, self._facts = started
        model = runners[0].weights.module()
        self._options, self._limits, self.vocab_size = options, limits, model.config.vocab_size
        self.prepare = prepare = Preparer(checkpoint, model, limits, tokenizer, eos_ids, processor, options)
        self.adapters, self.capabilities, declared = prepare.adapters, prepare.capabilities, prepare.declared
        self.files, self.tokenizer = checkpoint.files, prepare.tokenizer
        self.files.check_unchanged()
        self._facts["parsers"] = prepare.reader.markup and prepare.reader.markup.names
        self._facts["embedding_length"] = prepare.text_length
        self._packers = [Packer(runner.programs, self.adapters) for runner in runners]
        schedulers = list(map(self._scheduler, runners))
        workers = [
            Worker(*parts, hosts, prepare.intake.grammars)
            for parts in zip(schedulers, self._packers, runners, strict=True)
        ]
        kind = ClusterUpdates if hosts.count > 1 else Updates
        updates = [kind(worker, self.adapters, options, draft, declared, hosts) for worker in workers]
        remembered = 0 if options.disable_radix_cache else limits.total_tokens // limits.page_size
        router = Router(len(workers), limits.page_size, remembered * (8 if limits.offloads else 2))
        self.replicas = Replicas(workers, updates, router, prepare.intake.grammars, options.max_queued_requests)
        self.worker, self.updates = workers[0], updates[0]
        """The first replica's, which stands for all where they do not differ."""
        self._stop = weakref.finalize(self, self.replicas.stop)  # Also runs at exit.
        if hosts.count > 1:
            atexit.register(self._stop)  # Registered last, so that it runs while the hosts are still connected.
        try:
            for name, path in cast(dict[str, str], options.lora_paths or {}).items():
                self.updates.load_adapter(name, path)
        except BaseException:
            self._stop()
            raise

    def _scheduler(self, runner: Runner) -> DataParallelScheduler[Sample]:
        options, limits, groups = self._options, self._limits, runner.layout.groups
        kinds = [PoolKind(count, window and window + runner.looks_back) for count, window in limits.kinds]
        pages, rules = (kinds, limits.page_size), (not options.disable_radix_cache, runner.looks_ahead)
        room = 1e9 * (options.hicache_size or 0) / options.replicas
        host = host_cache(runner.shapes, room) if room else None
        if room and runner.layout.devices[0].platform != "cpu":
            runner.transfers.reserve(room)
        caches = [
            PageCache(*pages, *rules, host)
            if limits.snapshots is None
            else SnapshotCache(*pages, limits.snapshots, *rules, host)
            for _ in range(groups)
        ]
        drafting = Drafting(limits.drafts, limits.max_drafting, limits.step_drafts)
        sizes = (limits.max_running, limits.chunk, limits.step_tokens, drafting)
        return DataParallelScheduler(
            caches, *sizes, limits.lora_slots, self.adapters.pinned, limits.image_rows // groups
        )

    def submit(self, call: Call) -> Call:
        call.belong_to(self, self.replicas.drop)
        self.replicas.submit(call.collectors, call.mailbox)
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
        self.replicas.on_each(lambda worker, _: worker.warm_up())
        return {"programs": len(self.worker.runner.programs), "seconds": time.perf_counter() - started}

    def info(self) -> dict[str, Any]:
        limits, workers = self._limits, self.replicas.workers
        groups = [group for worker in workers for group in worker.scheduler.schedulers]
        pools = [pool for group in groups for pool in group.cache.pools]
        return {
            **dataclasses.asdict(self._options),
            **self._facts,
            "context_length": limits.context_length,
            "max_total_tokens": limits.total_tokens,
            "max_running_requests": limits.max_running * len(groups),
            "chunked_prefill_size": limits.chunk * len(groups),
            "max_mamba_cache_size": None if limits.snapshots is None else limits.max_running + limits.snapshots,
            "page_size": limits.page_size,
            "pages_total": sum(pool.size for pool in pools),
            "pages_in_use": sum(pool.size - pool.available for pool in pools),
            "pages_cached": sum(len(pool.evictable) for pool in pools),
            "host_cache_bytes": sum(group.cache.host.held for group in groups if group.cache.host),
            "running_requests": sum(worker.scheduler.running for worker in workers),
            "queued_requests": self.replicas.queued,
            **timings.report([worker.timings for worker in workers]),
            "steps": sum(worker.steps for worker in workers),
            "replica_tokens": [
                worker.timings.tokens["prompt"] + worker.timings.tokens["completion"] for worker in workers
            ],
            "preemptions": sum(group.preemptions for group in groups),
            "images_encoded": sum(packer.images.encoded for packer in self._packers),
            "lora_adapters": self.adapters.digests,
            "hooks": self.prepare.intake.hooks.names,
            "weight_version": self.worker.weight_version,
            "weight_updates": self.updates.count,
            "update_fingerprint": self.updates.fingerprint,
            "failure": next(filter(None, (worker.failure for worker in workers)), None),
            "memory_released": any(worker.runner.released for worker in workers),
            "programs": len(self.worker.runner.programs),
            "programs_pending": sum(worker.runner.programs.pending for worker in workers),
            "compilations": sum(worker.runner.programs.compilations for worker in workers),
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

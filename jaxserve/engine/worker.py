"""A replica's one thread: it takes commands, dispatches step n + 1, and then reads step n."""

import contextlib
import functools
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import numpy as np

from jaxserve.api.results import FinishReason, aborted
from jaxserve.engine.calls import Mailbox
from jaxserve.engine.requests.collector import Collector
from jaxserve.engine.requests.sample import Sample
from jaxserve.engine.requests.timings import Timings
from jaxserve.engine.scheduling.data_parallel import DataParallelScheduler
from jaxserve.engine.scheduling.pacing import STEPS, Pacer
from jaxserve.engine.step.inputs import PackedStep, Packer
from jaxserve.engine.step.messages import STOP, WARM_UP, Messenger
from jaxserve.engine.step.outputs import QueuedStep
from jaxserve.engine.step.programs.sampling import NOT_FINITE
from jaxserve.engine.step.runner import Runner
from jaxserve.errors import EngineError, InvalidArgumentError, JaxserveError
from jaxserve.models.sites import LOGITS
from jaxserve.sharding.devices import trim_heap
from jaxserve.sharding.hosts import Hosts
from jaxserve.text.grammars import Grammars

logger = logging.getLogger(__name__)

TRIM_AFTER = 1.0
"""Idle seconds after which freed memory goes back to the system. glibc keeps what compilations and bursts freed."""
_RELEASED = "The engine's memory is released. Call resume_memory_occupation() first."
_NOT_FINITE = "The model's logits are not finite. Check the weights; with float16, try bfloat16 or float32."


class Worker:
    """The public methods are for callers' threads. Only the worker's own thread touches the scheduler and runner."""

    def __init__(
        self,
        scheduler: DataParallelScheduler[Sample],
        packer: Packer,
        runner: Runner,
        hosts: Hosts,
        grammars: Grammars | None,
    ) -> None:
        self.scheduler, self.runner, self.messenger = scheduler, runner, Messenger(hosts)
        self._packer, self._hosts, self._grammars = packer, hosts, grammars
        self._in_flight: QueuedStep | None = None
        self.steps, self.weight_version = 0, "default"
        self.timings, self._pacer, self._arrivals = Timings(), Pacer(scheduler.drafting.steps), 0
        self._trimmed_at = (0, 0)
        self._later: dict[Sample | Callable[[], None], None] = {}
        """In order: what waits for the engine to be idle, and the requests that arrived after it."""
        self._samples: dict[Collector, Sample] = {}
        """The requests that have reached the worker's thread and not ended."""
        # A SimpleQueue may be used from a finalizer, which can run in the middle of any code, on any thread.
        self._commands: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._by_rid: dict[str, set[Collector]] = {}
        self._mailboxes: dict[Collector, tuple[Mailbox, int]] = {}
        """For each request that has not ended, its call's mailbox and its place in that call."""
        self._cancelled: set[Collector] = set()
        """Their aborts are on the way to the worker's thread, so their ids may be used again."""
        self._futures: set[Future[Any]] = set()
        self._error: EngineError | None = None
        self._stopping = self._host_lost = False
        self._thread = threading.Thread(target=self._run, name="jaxserve-worker", daemon=True)
        self._thread.start()
        hosts.on_failure(self._lose_host)

    @property
    def queued(self) -> int:
        return max(len(self._mailboxes) - self.scheduler.running, 0)

    @property
    def load(self) -> int:
        return len(self._mailboxes)

    def check_takes(self, collectors: list[Collector]) -> None:
        with self._lock:
            self._check_running()
            if self.runner.released and not self._futures:
                raise EngineError(_RELEASED)
            for rid in (name for each in collectors for name in (each.request.rid, each.request.result_id)):
                if not self._cancelled.issuperset(self._known_as(rid)):
                    raise InvalidArgumentError(f"rid {rid!r} belongs to a running request. Use another.")

    def submit(self, samples: dict[int, Sample], mailbox: Mailbox) -> None:
        """They are by their places in the call."""
        with self._lock:
            self._check_running()
            for index, sample in samples.items():
                self._by_rid.setdefault(sample.request.rid, set()).add(sample.collector)
                self._mailboxes[sample.collector] = mailbox, index
            self._for_each(self._arrive, list(samples.values()))

    def abort(self, rid: str) -> None:
        with self._lock:
            self.drop(self._known_as(rid))

    def drop(self, collectors: list[Collector]) -> None:
        """Aborts those of these requests that have not ended. Takes no lock."""
        if live := [collector for collector in collectors if collector in self._mailboxes]:
            self._cancelled.update(live)
            self._for_each(self._cancel, live)

    def run[T](self, function: Callable[[], T], *, when_idle: bool = False) -> T:
        """Runs `function` on the worker's thread, between two steps. Any error but our own ends the engine."""
        if threading.current_thread() is self._thread:
            return function()
        future: Future[T] = Future()

        def command() -> None:
            try:
                finish = functools.partial(future.set_result, function())
            except JaxserveError as error:
                finish = functools.partial(future.set_exception, error)
            with self._lock:
                if future in self._futures:
                    self._futures.remove(future)
                    finish()

        with self._lock:
            self._check_running()
            self._futures.add(future)
            self._commands.put(functools.partial(self._later.setdefault, command) if when_idle else command)
        return future.result()

    def when_idle[T](self, function: Callable[[], T]) -> T:
        """Runs `function` once all earlier requests have ended, and before any later one starts."""
        return self.run(function, when_idle=True)

    def while_paused[T](self, function: Callable[[], T]) -> T:
        """Runs `function` at once, with every running request preempted. Those then compute their tokens again."""

        def paused() -> T:
            self._read()
            self.scheduler.preempt_all()
            try:
                return function()
            finally:
                for sample in [sample for sample in self._samples.values() if sample not in self._later]:
                    self._note_weights(sample)

        return self.run(paused)

    def warm_up(self) -> None:
        def on_every_host() -> None:
            if self.runner.released:
                raise EngineError(_RELEASED)
            self._hosts.send(WARM_UP)
            self.runner.warm_up()

        self.run(on_every_host)

    def forget(self) -> None:
        """Drops all that earlier weights computed. Only for a function that runs on the worker's thread."""
        self.scheduler.flush()
        self._packer.images.clear()

    def stop(self) -> None:
        """Ends every request with `abort`, frees the pools, and waits for the thread."""
        self._commands.put(lambda: setattr(self, "_stopping", True))
        # A finalizer may call this on a thread that the worker waits for. And once a host is lost, the worker may be in
        # a collective that will never end.
        waits = not threading.current_thread().name.startswith(("jaxserve-worker", "jaxserve-compile"))
        while waits and self._thread.is_alive() and not self._host_lost:
            self._thread.join(0.1)

    def _known_as(self, rid: str) -> list[Collector]:
        """All samples of a request, or the one with this id."""
        siblings = self._by_rid.get(rid.rpartition("_")[0], ())
        return [*self._by_rid.get(rid, ()), *(each for each in siblings if each.request.result_id == rid)]

    def _for_each[T](self, action: Callable[[T], object], requests: list[T]) -> None:
        """One command, so that no step comes between two of the requests."""
        self._commands.put(lambda: list(map(action, requests)))

    @property
    def failure(self) -> str | None:
        """Why it takes no more calls, unless it does or was shut down."""
        return str(self._error) if self._error is not None and self._error.__cause__ is not None else None

    def _check_running(self) -> None:
        if self._error is not None:
            raise EngineError(*self._error.args) from self._error.__cause__

    def _run(self) -> None:
        try:
            self._loop()
            self._hosts.send(STOP)
            self._close(EngineError("The engine was shut down. Create a new one."))
            self._hosts.leave()
        except BaseException as cause:
            logger.debug("The engine failed.", exc_info=True)
            advice = " Lower mem_fraction_static or chunked_prefill_size." if "RESOURCE_EXHAUSTED" in str(cause) else ""
            advice += " Another rank may have died. Restart every rank." if self._hosts.count > 1 else ""
            error = EngineError(f"The engine failed, and takes no more calls: {type(cause).__name__}: {cause}{advice}")
            error.__cause__ = cause
            self._close(error)
            self._hosts.leave(cause)
        self.runner.close()

    def _lose_host(self, error: EngineError) -> None:
        """Runs on another thread, since this one may be stuck in a step."""
        self._close(error)
        self._host_lost = True
        self._commands.put(self._check_running)

    def _close(self, error: EngineError) -> None:
        """Ends every waiting call with `error`, and refuses new ones."""
        with self._lock:
            self._error = self._error or error
            futures, mailboxes = self._futures, {mailbox for mailbox, _ in self._mailboxes.values()}
            self._futures, self._mailboxes = set(), {}
        for future in futures:
            future.set_exception(error)
        for mailbox in mailboxes:
            mailbox.fail(error)

    def _loop(self) -> None:
        idle = True
        while not self._stopping:
            if idle or not self._commands.empty():
                self._next_command()()
                idle = False
                continue
            ahead = self._dispatch()
            idle = ahead is None and self._in_flight is None
            self._read()
            self._in_flight = ahead
            if idle and self._later and not self.scheduler.running:
                self._catch_up()
                idle = False
        self._read()
        for collector in list(self._samples):
            self._abort(collector, aborted("shutdown", "The engine was shut down."))

    def _next_command(self) -> Callable[[], object]:
        """Waits for one. A pause after some work is the time to give the host's memory back."""
        if self._trimmed_at != (progress := (self.steps, len(self.runner.programs))):
            with contextlib.suppress(queue.Empty):
                return self._commands.get(timeout=TRIM_AFTER)
            trim_heap()
            self._trimmed_at = progress
        return self._commands.get()

    def _arrive(self, sample: Sample) -> None:
        self._samples[sample.collector] = sample
        self._arrivals += 1
        if self._arrivals == 2:
            self.runner.programs.start_the_rest()
        if self._later:
            self._later[sample] = None
        else:
            self._take_up(sample)

    def _take_up(self, sample: Sample) -> None:
        sample.reach = self.runner.shapes.limits.context_length * sample.is_plain
        self.scheduler.add(sample)
        self._note_weights(sample)

    def _note_weights(self, sample: Sample) -> None:
        """The present weights are those that it goes on with."""
        collector, has_run = sample.collector, sample.has_run
        if not has_run or collector.versions[-1][1] != self.weight_version:
            collector.versions = [
                *collector.versions[: len(collector.versions) * has_run],
                (len(collector.ids), self.weight_version),
            ]
        collector.classifier = self.runner.weights.classifier
        if self.runner.released:
            self._abort(sample.collector, aborted("memory_released", _RELEASED))

    def _catch_up(self) -> None:
        """Runs the first function that waits, and takes up the requests as far as the next."""
        for index, each in enumerate(list(self._later)):
            if isinstance(each, Sample):
                del self._later[each]
                self._take_up(each)
            elif index:
                return
            else:
                each()
                del self._later[each]

    def _dispatch(self) -> QueuedStep | None:
        depth = self._choose_depth()
        if (batches := self.scheduler.schedule(self.runner.programs.most_tokens(), depth)) is None:
            return None
        now, kind = time.perf_counter(), self._packer.kind_of(batches, depth)
        steps = usual = self._pacer.steps(kind) if kind else 1
        if usual > 1:  # Near a request's end a shorter loop may still fit. Its time is mostly the host's.
            steps = max((each for each in STEPS if each <= min(usual, *(b.steps_left() for b in batches))), default=1)
        if steps > 1 and self._packer.has_loop(batches, steps, depth):
            batches = self.scheduler.lengthened(batches, steps)
        packed = self._packer.pack(batches, depth)
        self.messenger.send_step(packed.input)
        self.runner.copy_pages(batches[0].copies)
        is_timed = self._in_flight is not None and not packed.is_stopgap and steps == usual
        output = self.runner.dispatch(packed.input, functools.partial(self._masks, packed))
        return QueuedStep(batches, packed, output, now, kind if is_timed else None)

    def _choose_depth(self) -> int:
        running = self.scheduler.busiest
        if not (most := self.scheduler.drafting.most(len(running))):
            return 0
        share = sum(sample.drafts(1) > 0 for sample in running) / len(running)
        bucket, depths = self._packer.ready_depths(len(running), most)
        return self._pacer.depths.choose(bucket, depths, share)

    def _masks(self, packed: PackedStep, proposed: Any) -> np.ndarray:
        """Runs while the device is busy with the step's trunk."""
        assert self._grammars is not None
        self._read()
        constraints, owners = packed.constraints(proposed)
        masks = self._grammars.masks(constraints, len(packed.sampled), packed.input["rows"])
        for sample, own in owners.items():
            sample.paused = own.steps_apart > 0
            if problem := own.problem:
                self._abort(sample.collector, aborted("grammar", problem))
            elif self.scheduler.drafting.steps:
                sample.note_forced(own.forced())
        self._hosts.send(masks)
        return masks

    def _resume_with_mask(self, sample: Sample) -> None:
        """A request whose grammar is slow sits out until its next mask is ready, so that it delays no other."""
        assert self._grammars is not None and sample.collector.constraint is not None
        resume = functools.partial(setattr, sample, "paused", False)
        self._grammars.start_mask(sample.collector.constraint).add_done_callback(lambda _: self._commands.put(resume))

    def _read(self) -> None:
        """Waits for the step in flight, if there is one, and gives each request its tokens."""
        queued, self._in_flight = self._in_flight, None
        if queued is None:
            return
        steps, was_done = queued.batches[0].steps, queued.output.tokens.is_ready()  # type: ignore[attr-defined]
        finished, previous, tokens = [], None, queued.read()
        compiling = self.runner.programs.is_compiling
        self._pacer.count(queued.timed_as, steps, time.perf_counter(), device_waited=was_done, compiling=compiling)
        if self.scheduler.drafting.steps:
            self._pacer.depths.count_steps(steps, queued.rounds(tokens))
        self.timings.count_step(tokens, queued.queued_at)
        for row, token in tokens:
            sample = row.sequence
            if sample.ended:
                continue
            if token == NOT_FINITE:
                self.scheduler.retract(sample)
                self._abort(sample.collector, aborted("not_finite", _NOT_FINITE))
            elif row.start + row.size >= sample.prefill_end:
                # A round that begins with the last token has no use for its drafts, and says nothing of them.
                if row.size > 1 and row.decodes and (row is previous or len(sample.tokens) + 1 < sample.max_length):
                    sample.collector.rounds += row is not previous
                    sample.collector.round_tokens += 1
                if reason := sample.append(token) if row.yields_token else sample.length_reason():
                    self.scheduler.end(sample)
                    finished.append((sample, reason))
                elif sample.request.streams and (place := self._mailboxes.get(sample.collector)):
                    mailbox, index = place
                    mailbox.put(index, sample.progress())
            previous = row
        for row in (row for batch in queued.batches if queued.packed.input["masks"] for row in batch.rows):
            if row.yields_token and row.sequence.paused and not row.sequence.ended:
                self._resume_with_mask(row.sequence)
        self.scheduler.complete(queued.batches)
        self.steps += steps
        for sample, reason in finished:
            if sample.collector.captures or sample.collector.sites:
                self._compute_logits(sample.collector)
            self._finish(sample, reason)

    def _compute_logits(self, collector: Collector) -> None:
        """Those that a request has asked for, once it has ended."""
        end, edits = collector.computed(len(collector.ids)), (collector.request.adapter, collector.request.hooks)
        if (captures := collector.captures) is not None and captures.logits_at is not None:
            positions, states = captures.for_logits(len(collector.request.prompt), end)
            rows = (row for block, _ in self._unembed(states, *edits) for row in block)
            captures.logits = dict(zip(positions, rows, strict=True))
        if (sites := collector.sites) is not None and sites.final is not None:
            for block in self._unembed(sites.final.before(end), *edits):
                for records, values in zip((sites.values, sites.returned), block, strict=True):
                    if (record := records.get(LOGITS)) is not None and values is not None:
                        record.add(record.end, values)

    def _unembed(self, states: np.ndarray, adapter: Any, hooks: Any) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        self.messenger.send_unembed(states, adapter)
        return self.runner.unembed(states, adapter, hooks)

    def _cancel(self, collector: Collector) -> None:
        self._abort(collector, aborted("cancelled", "Aborted by the caller."))
        self._cancelled.discard(collector)

    def _abort(self, collector: Collector, reason: FinishReason) -> None:
        if (sample := self._samples.get(collector)) is not None:
            if sample in self._later:
                del self._later[sample]
            else:
                self.scheduler.end(sample, aborted=True)
            self._finish(sample, reason)

    def _finish(self, sample: Sample, reason: FinishReason) -> None:
        collector, rid = sample.collector, sample.request.rid
        with self._lock:
            self._check_running()
            self._by_rid[rid].remove(collector)
            if not self._by_rid[rid]:
                del self._by_rid[rid]
            mailbox, index = self._mailboxes.pop(collector)
        del self._samples[collector]
        self.timings.count_request(sample)
        mailbox.put(index, sample.progress(reason))

"""The engine's one thread: it takes commands, dispatches step n + 1, and then reads step n."""

import contextlib
import functools
import logging
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np

from jaxserve.engine.calls import Mailbox
from jaxserve.engine.follower import STOP, WARM_UP
from jaxserve.engine.grammars import Grammars
from jaxserve.engine.groups import Groups
from jaxserve.engine.packing import PackedStep, Packer
from jaxserve.engine.reading import QueuedStep
from jaxserve.engine.request import Request
from jaxserve.engine.runner import Runner
from jaxserve.engine.sampling import NOT_FINITE
from jaxserve.errors import EngineError, InvalidArgumentError, JaxserveError, QueueFullError
from jaxserve.sharding.devices import trim_heap
from jaxserve.sharding.hosts import Hosts

logger = logging.getLogger(__name__)

TRIM_AFTER = 1.0
"""Idle seconds after which freed memory goes back to the system."""
_RELEASED = "The engine's memory is released. Call resume_memory_occupation() first."
_SHUT_DOWN = "The engine was shut down."
INTERRUPTIONS = (_RELEASED, _SHUT_DOWN)
"""The messages of aborts that are no fault of the request."""
NOT_FINITE_LOGITS = "The model's logits are not finite. Check the weights; with float16, try bfloat16 or float32."


class Worker:
    """The public methods are for callers' threads. Only the worker's own thread touches the groups and runner."""

    def __init__(
        self,
        groups: Groups[Request],
        packer: Packer,
        runner: Runner,
        hosts: Hosts,
        grammars: Grammars | None,
        max_queued: int | None,
    ) -> None:
        self.groups, self.runner = groups, runner
        self._packer, self._hosts, self._grammars = packer, hosts, grammars
        self._in_flight: QueuedStep | None = None
        self.steps, self.weight_version = 0, "default"
        self._trimmed_at = (0, 0)
        self._later: dict[Request | Callable[[], None], None] = {}
        """In order: what waits for the engine to be idle, and the requests that arrived after it."""
        self._max_queued = max_queued
        # A SimpleQueue may be used from a finalizer, which can run in the middle of any code, on any thread.
        self._commands: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._live: dict[str, set[Request]] = {}
        self._mailboxes: dict[Request, Mailbox] = {}
        self._futures: set[Future[Any]] = set()
        self._error: EngineError | None = None
        self._stopping = self._host_lost = False
        self._thread = threading.Thread(target=self._run, name="jaxserve-worker", daemon=True)
        self._thread.start()
        hosts.on_failure(self._lose_host)

    @property
    def queued(self) -> int:
        return max(len(self._mailboxes) - self.groups.running, 0)

    def submit(self, requests: list[Request], mailbox: Mailbox) -> None:
        """Accepts all of the requests or none."""
        with self._lock:
            self._check_running()
            if self.runner.released and not self._futures:
                raise EngineError(_RELEASED)
            for rid in (name for request in requests for name in (request.rid, request.result_id)):
                if any(not holder.cancelled for holder in self._known_as(rid)):
                    raise InvalidArgumentError(f"rid {rid!r} belongs to a running request. Use another.")
            if self._max_queued is not None and self.queued >= self._max_queued:
                raise QueueFullError(
                    f"{self.queued} requests are waiting, and max_queued_requests is {self._max_queued}. "
                    "Try again later."
                )
            for request in requests:
                self._live.setdefault(request.rid, set()).add(request)
                self._mailboxes[request] = mailbox
            self._for_each(self._arrive, requests)

    def abort(self, rid: str) -> None:
        with self._lock:
            self.drop(self._known_as(rid))

    def drop(self, requests: list[Request]) -> None:
        """Aborts those of `requests` that have not ended. Takes no lock."""
        if requests := [request for request in requests if not request.ended]:
            for request in requests:
                request.cancelled = True
            self._for_each(lambda request: self._abort(request, "Aborted by the caller."), requests)

    def run[T](self, function: Callable[[], T], *, when_idle: bool = False) -> T:
        """Runs `function` on the worker's thread, between two steps. Any error but our own ends the engine."""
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

    def warm_up(self) -> None:
        def on_every_host() -> None:
            if self.runner.released:
                raise EngineError(_RELEASED)
            self._hosts.send(WARM_UP)
            self.runner.warm_up()

        self.run(on_every_host)

    def forget(self) -> None:
        """Drops all that earlier weights computed. Only for a function that runs on the worker's thread."""
        self.groups.flush()
        self._packer.images.clear()

    def stop(self) -> None:
        """Ends every request with `abort`, frees the pools, and waits for the thread."""
        self._commands.put(lambda: setattr(self, "_stopping", True))
        # Once a host is lost, the thread may be waiting in a collective that will never end.
        while threading.current_thread() is not self._thread and self._thread.is_alive() and not self._host_lost:
            self._thread.join(0.1)

    def _known_as(self, rid: str) -> list[Request]:
        """All samples of a request, or the one with this id."""
        samples = (request for request in self._live.get(rid.rpartition("_")[0], ()) if request.result_id == rid)
        return [*self._live.get(rid, ()), *samples]

    def _for_each(self, action: Callable[[Request], object], requests: list[Request]) -> None:
        """One command, so that no step comes between two of the requests."""
        self._commands.put(lambda: list(map(action, requests)))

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
            futures, mailboxes = self._futures, set(self._mailboxes.values())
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
            if idle and self._later:
                self._catch_up()
                idle = False
        self._read()
        for request in [*self.groups.sequences(), *(each for each in self._later if isinstance(each, Request))]:
            self._abort(request, _SHUT_DOWN)

    def _next_command(self) -> Callable[[], object]:
        """Waits for one. A pause after some work is the time to give the host's memory back."""
        if self._trimmed_at != (progress := (self.steps, len(self.runner.programs))):
            with contextlib.suppress(queue.Empty):
                return self._commands.get(timeout=TRIM_AFTER)
            trim_heap()
            self._trimmed_at = progress
        return self._commands.get()

    def _arrive(self, request: Request) -> None:
        if self._later:
            self._later[request] = None
        else:
            self._take_up(request)

    def _take_up(self, request: Request) -> None:
        request.weight_version = self.weight_version
        self.groups.add(request)
        if self.runner.released:
            self._abort(request, _RELEASED)

    def _catch_up(self) -> None:
        """Runs the first function that waits, and takes up the requests as far as the next."""
        for index, each in enumerate(list(self._later)):
            if isinstance(each, Request):
                del self._later[each]
                self._take_up(each)
            elif index:
                return
            else:
                each()
                del self._later[each]

    def _dispatch(self) -> QueuedStep | None:
        if (steps := self.groups.schedule()) is None:
            return None
        packed = self._packer.pack(steps)
        self._hosts.send(packed.input)
        return QueuedStep(steps, packed, self.runner.dispatch(packed.input, functools.partial(self._masks, packed)))

    def _masks(self, packed: PackedStep) -> np.ndarray:
        """Runs while the device is busy with the step's trunk."""
        assert self._grammars is not None
        self._read()
        places = {
            (group, index): row.sequence
            for group, rows in enumerate(packed.sampled)
            for index, row in enumerate(rows)
            if row.yields_token and not row.sequence.ended
        }
        constraints = {place: request.constraint for place, request in places.items() if request.constraint}
        masks = self._grammars.masks(constraints, len(packed.sampled), packed.input["rows"])
        for place, constraint in constraints.items():
            if problem := constraint.problem:
                self._abort(places[place], problem)
        self._hosts.send(masks)
        return masks

    def _read(self) -> None:
        """Waits for the step in flight, if there is one."""
        queued, self._in_flight = self._in_flight, None
        if queued is None:
            return
        finished, previous = [], None
        for row, token in queued.read():
            request = row.sequence
            if request.ended:
                continue
            if token == NOT_FINITE:
                self.groups.retract(request)
                self._abort(request, NOT_FINITE_LOGITS)
            elif row.start + row.size >= request.prefill_end:
                if row.size > 1 and row.decodes:
                    request.rounds += row is not previous
                    request.round_tokens += 1
                if reason := request.append(token) if row.yields_token else request.length_reason():
                    self.groups.end(request)
                    finished.append((request, reason))
                elif request.streams:
                    request.report()
            previous = row
        self.groups.complete(queued.steps)
        self.steps += 1
        for request, reason in finished:
            if (looking := request.looking) is not None and looking.logits_at is not None:
                positions, states = looking.for_logits(request.prompt_length, request.went_through(len(request.tokens)))
                looking.logits = dict(zip(positions, self.runner.unembed(states), strict=True))
            self._deliver(request, reason)

    def _abort(self, request: Request, message: str) -> None:
        if request in self._later:
            del self._later[request]
            self.groups.add(request)
        if request in self._mailboxes:
            self.groups.end(request, aborted=True)
            self._deliver(request, {"type": "abort", "message": message})

    def _deliver(self, request: Request, reason: dict[str, Any]) -> None:
        with self._lock:
            self._check_running()
            self._live[request.rid].remove(request)
            if not self._live[request.rid]:
                del self._live[request.rid]
            del self._mailboxes[request]
        request.report(reason)

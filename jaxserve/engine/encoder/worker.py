"""The encoder's one thread. It fills each step from the calls that wait, in turn, and lives while there are any."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxserve.engine.encoder.intake import Items, Sequences
from jaxserve.engine.encoder.runner import EncoderRunner, StepSizes
from jaxserve.engine.requests.timings import Timings
from jaxserve.errors import QueueFullError

_STEPS_AHEAD = 3  # Queued while an earlier one is read, which rides out a pause of the garbage collector.


class EncoderCall:
    """The constructor tokenizes the first block on the caller's thread. For most calls, that is all of them."""

    def __init__(self, items: Items, results_of: Callable[[int, Sequences, np.ndarray], list[Any]]) -> None:
        """`results_of` takes the first item's index, some sequences and their vectors."""
        self.items, self.results_of = items, results_of
        self.in_hand = deque([] if (first := next(items.blocks, None)) is None else [first])
        self.left, self.results = len(items.rids), list[Any]()
        self.future: Future[Any] = Future()
        self.arrived = time.perf_counter()

    def blocks(self) -> Iterator[Sequences]:
        """Of the items that are in no step yet. A bad one ends the call."""
        yield from list(self.in_hand)
        try:
            for block in self.items.blocks:
                self.in_hand.append(block)
                yield block
        except Exception as error:
            self.end(error)

    def take(self, most: int) -> Sequences:
        taken, rest = self.in_hand.popleft().split(most)
        if len(rest.lengths):
            self.in_hand.appendleft(rest)
        return taken

    def end(self, error: BaseException | None = None) -> None:
        with contextlib.suppress(InvalidStateError):  # The caller has cancelled it.
            if error is not None:
                self.future.set_exception(error)
            else:
                self.future.set_result(self.results[0] if self.items.single else self.results)


class _Queued(NamedTuple):
    parts: list[tuple[EncoderCall, Sequences]]
    vectors: jax.Array


class EncoderWorker:
    def __init__(self, runner: EncoderRunner, sizes: StepSizes, max_queued: int | None) -> None:
        self._runner, self._sizes, self._max_queued = runner, sizes, max_queued
        self._lock, self._working = threading.Lock(), False
        self._calls: dict[EncoderCall, None] = {}
        """Those with items that are in no step yet, in turn."""
        self.running, self.timings = 0, Timings()

    @property
    def queued(self) -> int:
        return sum(call.left for call in list(self._calls) if not call.future.done())

    def submit(self, call: EncoderCall) -> Future[Any]:
        """Cancelling the future drops the items that are in no step yet."""
        if not call.left:
            call.end()
            return call.future
        with self._lock:
            if self._max_queued is not None and (queued := self.queued) >= self._max_queued:
                raise QueueFullError(
                    f"{queued} requests are waiting, and max_queued_requests is {self._max_queued}. Try again later."
                )
            self._calls[call] = None
            if not self._working:
                threading.Thread(target=self._work, name="jaxserve-encoder").start()
                self._working = True
        return call.future

    def _work(self) -> None:
        ahead: deque[_Queued] = deque()
        while True:
            with self._lock:
                self._calls = {call: None for call in self._calls if call.left and not call.future.done()}
                if not (calls := list(self._calls)) and not ahead:
                    self._working = False
                    return
            if not calls or len(ahead) > _STEPS_AHEAD:
                self._read(ahead.popleft())
            elif (queued := self._dispatch(calls)) is not None:
                ahead.append(queued)

    def _dispatch(self, calls: list[EncoderCall]) -> _Queued | None:
        owners: list[EncoderCall] = []

        def blocks() -> Iterator[Sequences]:
            for call in calls:
                for block in call.blocks():
                    owners.append(call)
                    yield block

        try:
            if (step := next(self._sizes.steps(blocks()), None)) is None:
                return None
            now, vectors = time.perf_counter(), self._runner.dispatch(step.bucket, step.buffer)
        except Exception as error:
            for call in owners:
                call.end(error)
            return None
        parts, room = [], len(step.sequences.lengths)
        self.running += room
        for call in owners:
            if room:
                parts.append((call, sequences := call.take(room)))
                count = len(sequences.lengths)
                room, call.left = room - count, call.left - count
                self.timings.queue.add(now - call.arrived, count)
                with self._lock:  # It goes behind those that had no part in this step.
                    self._calls[call] = self._calls.pop(call)
        return _Queued(parts, vectors)

    def _read(self, queued: _Queued) -> None:
        start, failure = 0, None
        try:
            vectors = np.asarray(queued.vectors)
            for call, sequences in queued.parts:
                own = vectors[start : (start := start + len(sequences.lengths))]
                self.timings.tokens["prompt"] += len(sequences.ids)
                if not call.future.done():
                    call.results += call.results_of(len(call.results), sequences, own)
        except Exception as error:
            failure = error
        self.running -= sum(len(sequences.lengths) for _, sequences in queued.parts)
        for call, _ in queued.parts:
            if failure is not None or len(call.results) == len(call.items.rids):
                call.end(failure)

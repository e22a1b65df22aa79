"""Copies of a model behind one engine, each with its own devices, worker and cache. Usually there is just one."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxserve.engine.calls import Mailbox
from jaxserve.engine.requests.collector import Collector
from jaxserve.engine.requests.sample import Sample
from jaxserve.engine.scheduling.router import Router
from jaxserve.engine.serving.updates import Updates
from jaxserve.engine.worker import Worker
from jaxserve.errors import EngineError, JaxserveError, QueueFullError
from jaxserve.text.grammars import Grammars


class Replicas:
    """Any thread may call it."""

    def __init__(
        self,
        workers: list[Worker],
        updates: list[Updates],
        router: Router,
        grammars: Grammars | None,
        max_queued: int | None,
    ) -> None:
        self._grammars = grammars
        self.workers, self.updates, self._router, self._max_queued = workers, updates, router, max_queued
        self._admitting, self._updating = threading.Lock(), threading.Lock()

    @property
    def queued(self) -> int:
        return sum(worker.queued for worker in self.workers)

    def submit(self, collectors: list[Collector], mailbox: Mailbox) -> None:
        """Accepts all of the requests or none."""
        samples = list(map(Sample, collectors))  # Each copies its prompt, which must not hold up a step.
        with self._admitting:
            for worker in self.workers:
                worker.check_takes(collectors)
            if self._max_queued is not None and (queued := self.queued) >= self._max_queued:
                raise QueueFullError(
                    f"{queued} requests are waiting, and max_queued_requests is {self._max_queued}. Try again later."
                )
            for worker, own in zip(self.workers, self._shares(samples), strict=True):
                if own:
                    worker.submit(own, mailbox)

    def _shares(self, samples: list[Sample]) -> list[dict[int, Sample]]:
        """For each worker, its samples by their places in the call. Those of one prompt stay together."""
        if len(self.workers) == 1:
            return [dict(enumerate(samples))]
        shares, loads = [dict[int, Sample]() for _ in self.workers], [worker.load for worker in self.workers]
        for _, group in itertools.groupby(enumerate(samples), lambda pair: pair[1].request.rid):
            siblings = dict(group)
            request = next(iter(siblings.values())).request
            salt = (request.salt, *(image.digest for image in request.images[:1]))
            shares[replica := self._router.choose(request.prompt, salt, loads)] |= siblings
            loads[replica] += len(siblings)
        return shares

    def abort(self, rid: str) -> None:
        for worker in self.workers:
            worker.abort(rid)

    def drop(self, collectors: list[Collector]) -> None:
        for worker in self.workers:
            worker.drop(collectors)

    def stop(self) -> None:
        for worker in self.workers:
            worker.stop()
        if self._grammars is not None:  # All workers share its thread.
            self._grammars.close()

    def on_each(self, function: Callable[[Worker, Updates], object]) -> None:
        """All at once, since each may wait for its own requests or its compiler."""
        if len(self.workers) == 1:
            function(self.workers[0], self.updates[0])
            return
        with ThreadPoolExecutor(len(self.workers), "jaxserve-replica") as threads:
            list(threads.map(function, self.workers, self.updates))

    def update(self, replace: Callable[[Updates], str], draft: bool, pause: Any) -> str:
        """The first replica takes the new weights, and the others copy them in turn. A failure undoes it in all."""
        first = self.updates[0]
        if len(self.updates) == 1:
            return replace(first)
        with self._updating:
            version = replace(first)
            for done, updates in enumerate(self.updates[1:], 1):
                try:
                    updates.copy_from(first, draft, pause)
                except JaxserveError:
                    self._undo(self.updates[:done], updates, draft, pause)
                    raise
            return version

    def _undo(self, changed: list[Updates], unchanged: Updates, draft: bool, pause: bool) -> None:
        try:
            for updates in changed:
                updates.copy_from(unchanged, draft, pause)
        except JaxserveError as error:
            self.stop()
            raise EngineError(
                f"An update failed and could not be undone, so the engine was shut down: {error}"
            ) from None

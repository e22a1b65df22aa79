"""Sharing requests among data-parallel groups, each with its own scheduler and pages. Plain Python over integers."""

from collections import OrderedDict

from jaxserve.engine.pages import PageCache
from jaxserve.engine.scheduler import Drafting, Scheduler, Sequence, Step, by_priority


class Groups[S: Sequence]:
    """Requests wait here, in order, until some group could start them, so that no group is left with a long tail."""

    def __init__(
        self, caches: list[PageCache], max_running: int, chunk: int, step_tokens: int, drafting: Drafting
    ) -> None:
        self.schedulers: list[Scheduler[S]] = [
            Scheduler(cache, max_running, chunk, step_tokens, drafting) for cache in caches
        ]
        self._unplaced: OrderedDict[S, None] = OrderedDict()
        self._max_running, self._chunk = max_running, chunk
        self._in_order = True

    @property
    def running(self) -> int:
        return sum(len(scheduler.running) for scheduler in self.schedulers)

    def sequences(self) -> list[S]:
        """All that have not ended."""
        return [s for group in self.schedulers for s in (*group.running, *group.waiting)] + list(self._unplaced)

    def add(self, sequence: S) -> None:
        if len(self.schedulers) == 1:
            self.schedulers[0].add(sequence)
        else:
            self._in_order &= sequence.priority <= next(reversed(self._unplaced), sequence).priority
            self._unplaced[sequence] = None

    def schedule(self) -> list[Step[S]] | None:
        """A step for each group, empty for an idle one. None if all are idle."""
        if self._unplaced:
            self._place()
        steps = [scheduler.schedule() or Step([], []) for scheduler in self.schedulers]
        return steps if any(step.rows for step in steps) else None

    def complete(self, steps: list[Step[S]]) -> None:
        for scheduler, step in zip(self.schedulers, steps, strict=True):
            if step.rows:
                scheduler.complete(step)

    def end(self, sequence: S, *, aborted: bool = False) -> None:
        if sequence in self._unplaced:
            del self._unplaced[sequence]
            sequence.ended, sequence.aborted = True, aborted
        else:
            self.schedulers[sequence.group].end(sequence, aborted=aborted)

    def retract(self, sequence: S) -> None:
        self.schedulers[sequence.group].cache.retract(sequence)

    def flush(self) -> None:
        for scheduler in self.schedulers:
            scheduler.cache.flush()

    def _place(self) -> None:
        """Each goes to the group that holds the fewest tokens, less those of its prompt that the group has cached."""
        if not self._in_order:
            self._unplaced, self._in_order = by_priority(self._unplaced), True
        groups = self.schedulers
        least = [min((s.priority for s in (*group.running, *group.waiting)), default=2**31) for group in groups]
        backlog = [sum(len(s.tokens) for s in group.waiting) for group in groups]
        load = [sum(len(s.tokens) for s in group.running) for group in groups]
        while self._unplaced:
            sequence = next(iter(self._unplaced))
            costs = [
                (load[index] + backlog[index] - group.cache.cached(sequence, sequence.reusable()), index)
                for index, group in enumerate(groups)
                if least[index] < sequence.priority
                or (backlog[index] < self._chunk and len(group.running) + len(group.waiting) < self._max_running)
            ]
            if not costs:
                return
            sequence.group = min(costs)[1]
            del self._unplaced[sequence]
            groups[sequence.group].add(sequence)
            backlog[sequence.group] += len(sequence.tokens)

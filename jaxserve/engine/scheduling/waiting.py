"""Who goes next. A higher priority comes first; within one, callers share the running slots evenly."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterable, Iterator
from typing import Protocol


class Claimant(Protocol):
    priority: int
    caller: Hashable


class Waiting[S: Claimant]:
    def __init__(self) -> None:
        self._queues: dict[int, OrderedDict[Hashable, OrderedDict[S, None]]] = {}
        """By priority, then by caller. None is empty."""

    def add(self, sequence: S, *, first: bool = False) -> None:
        callers = self._queues.setdefault(sequence.priority, OrderedDict())
        callers.setdefault(sequence.caller, OrderedDict())[sequence] = None
        if first:
            callers[sequence.caller].move_to_end(sequence, last=False)
            callers.move_to_end(sequence.caller, last=False)

    def remove(self, sequence: S) -> None:
        """Its caller goes behind the others, so that those with equally many slots take turns."""
        callers = self._queues[sequence.priority]
        del callers[sequence.caller][sequence]
        callers.move_to_end(sequence.caller)
        if not callers[sequence.caller]:
            del callers[sequence.caller]
        if not callers:
            del self._queues[sequence.priority]

    def in_turn(self, slots_of: Counter[Hashable]) -> Iterator[S]:
        """Each is of the caller that would have the fewest slots, if all before it had started."""
        for priority in sorted(self._queues, reverse=True):
            later: list[tuple[int, int, Iterator[S]]] = []
            for place, (caller, queue) in enumerate(self._queues[priority].items()):
                rest = iter(queue)
                if not slots_of[caller]:  # Nobody has fewer, so the rest need not be looked at yet.
                    yield next(rest)
                heapq.heappush(later, (max(slots_of[caller], 1), place, rest))
            while later:
                slots, place, rest = heapq.heappop(later)
                if (sequence := next(rest, None)) is not None:
                    yield sequence
                    heapq.heappush(later, (slots + 1, place, rest))

    def __contains__(self, sequence: S) -> bool:
        callers = self._queues.get(sequence.priority)
        return callers is not None and sequence in callers.get(sequence.caller, ())

    def __iter__(self) -> Iterator[S]:
        return self.in_turn(Counter())

    def __bool__(self) -> bool:
        return bool(self._queues)


def gives_way(running: Iterable[Claimant], blocked: Claimant, slots_of: Counter[Hashable]) -> bool:
    """Whether one of `running` should leave for `blocked`. A lead of one slot stays, or the two would trade it."""
    most = slots_of[blocked.caller] + 1
    return any(
        each.priority < blocked.priority or (each.priority == blocked.priority and slots_of[each.caller] > most)
        for each in running
    )

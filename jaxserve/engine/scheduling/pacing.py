"""How many decode steps to take in one dispatch, and how deep their drafts are, from how long steps have taken."""

import statistics
from collections import defaultdict, deque
from typing import NamedTuple

from jaxserve.engine.scheduling.depths import DepthChooser

STEPS = (2, 4, 8)
"""Each is a program of its own."""
LONGEST = 0.006
"""Seconds of a dispatch. A new request waits for the rest of one and for the whole of the next."""
LONGEST_FOR_A_SLOW_HOST = 0.009
"""The same, where shorter dispatches leave the device waiting. The host needs up to 5 ms for one of a deep model."""
_KEPT = 7


class Kind(NamedTuple):
    """Decode steps that take about as long as each other."""

    bucket: int
    """Of its requests."""
    depth: int = 0


class Pacer:
    def __init__(self, most_drafts: int = 0) -> None:
        self.depths = DepthChooser(most_drafts)
        self._seconds: defaultdict[Kind, deque[float]] = defaultdict(lambda: deque(maxlen=_KEPT))
        self._waited: defaultdict[tuple[Kind, int], deque[bool]] = defaultdict(lambda: deque(maxlen=_KEPT))
        self._last_read, self._last_kind = 0.0, Kind(0)

    def steps(self, kind: Kind) -> int:
        if len(seconds := self._seconds[kind]) < _KEPT:
            return 1
        each = statistics.median(seconds)
        steps = max((steps for steps in STEPS if steps * each <= LONGEST), default=1)
        starved, still_starved = (sum(self._waited[kind, count]) > _KEPT / 2 for count in (steps, 2 * steps))
        helps = starved and not still_starved and 2 * steps in STEPS
        return 2 * steps if helps and 2 * steps * each <= LONGEST_FOR_A_SLOW_HOST else steps

    def count(self, kind: Kind | None, steps: int, now: float, *, device_waited: bool, compiling: bool = False) -> None:
        """A dispatch has been read. Its `kind` is None unless it only decoded, and had been queued behind another.

        If the device waited for the host, the time says little of the device's own, which is taken to be half of it.
        A depth is not judged by such a time before it has had the chance to run in a longer loop.
        """
        if kind == self._last_kind:
            seconds = (now - self._last_read) / steps
            if not device_waited or (len(self._waited[kind, steps]) == _KEPT and not compiling):
                self.depths.count_time(*kind, seconds)
            self._seconds[kind].append(seconds / (1 + device_waited))
            self._waited[kind, steps].append(device_waited)
        self._last_read, self._last_kind = now, kind or Kind(0)

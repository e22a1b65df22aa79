"""How many decode steps to take in one dispatch, and how deep their drafts are, from how long steps have taken."""

import statistics
from collections import defaultdict, deque
from typing import NamedTuple

from jaxserve.engine.scheduling.depths import DepthChooser

STEPS = (2, 4, 8)
"""Each is a program of its own."""
LONGEST = 0.006
"""Seconds of a dispatch. A new request waits for the rest of one and for the whole of the next."""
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
        self._last_read, self._last_kind = 0.0, Kind(0)

    def steps(self, kind: Kind) -> int:
        if len(seconds := self._seconds[kind]) < _KEPT:
            return 1
        each = statistics.median(seconds)
        return max((steps for steps in STEPS if steps * each <= LONGEST), default=1)

    def count(self, kind: Kind | None, steps: int, now: float, *, device_waited: bool) -> None:
        """A dispatch has been read. Its `kind` is None unless it only decoded, and had been queued behind another.

        If the device waited for the host, the time says little of the device's own, which is taken to be half of it.
        """
        if kind == self._last_kind:
            seconds = (now - self._last_read) / steps
            self._seconds[kind].append(seconds / (1 + device_waited))
            self.depths.count_time(*kind, seconds)
        self._last_read, self._last_kind = now, kind or Kind(0)

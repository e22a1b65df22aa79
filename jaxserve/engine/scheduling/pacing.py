"""How many decode steps to take in one dispatch, from how long steps have taken."""

import statistics
from collections import defaultdict, deque

STEPS = (2, 4, 8)
"""Each is a program of its own."""
LONGEST = 0.006
"""Seconds of a dispatch. A new request waits for the rest of one and for the whole of the next."""
_KEPT = 7


class Pacer:
    """It knows a step by its bucket of rows."""

    def __init__(self) -> None:
        self._seconds: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_KEPT))
        self._last_read: float | None = None

    def steps(self, bucket: int) -> int:
        if len(seconds := self._seconds[bucket]) < _KEPT:
            return 1
        each = statistics.median(seconds)
        return max((steps for steps in STEPS if steps * each <= LONGEST), default=1)

    def count(self, bucket: int | None, steps: int, now: float, *, device_waited: bool) -> None:
        """A dispatch has been read. Its `bucket` is None unless it only decoded, and had been queued behind another.

        If the device waited for the host, the time says little of the device's own, which is taken to be half of it.
        """
        if bucket is not None and self._last_read is not None:
            self._seconds[bucket].append((now - self._last_read) / steps / (1 + device_waited))
        self._last_read = now

"""How many tokens to draft in a round, from how often drafts were accepted and how long rounds took."""

import itertools
import operator
import statistics
from collections import Counter, defaultdict, deque
from collections.abc import Sequence

_MEMORY = 200
"""In so many steps, the weight of what was seen falls to 1/e."""
_TIMES_NEEDED, _TIMES_KEPT, _TIMES_LAST = 3, 7, 4000
"""The last is in steps. Contexts grow and loops are compiled, so a depth that has been out of use is timed anew."""
_WORTH_TIMING, _CLEARLY_PAYS = 1.05, 1.5


class DepthChooser:
    """It takes the depth with the most tokens a second. A round is known by its bucket of requests and its depth.

    Without evidence, a draft is taken to be right. Evidence fades, so a draft that has been paused is tried again, and
    the dearer its rounds are the less often.
    """

    def __init__(self, most: int) -> None:
        self._tried, self._accepted = ([4.0 * (place == 0) for place in range(most)] for _ in range(2))
        """For each place in a round: how often all drafts before it were accepted, and how often it was too."""
        self._seconds: defaultdict[tuple[int, int], deque[float]] = defaultdict(lambda: deque(maxlen=_TIMES_KEPT))
        self._timed_at = Counter[tuple[int, int]]()
        self._steps = 0

    def choose(self, bucket: int, depths: Sequence[int], share: float) -> int:
        """0, or one of the rising `depths`. Only a `share` of the requests would draft."""
        if not depths or not share:
            return 0
        gains = self._gains()
        tokens = {depth: 1 + share * gains[depth] for depth in (0, *depths)}
        known = {depth: seconds for depth in tokens if (seconds := self._seconds_of((bucket, depth)))}
        pays = tokens[depths[-1]] > _CLEARLY_PAYS
        if 0 not in known:
            return depths[-1] if not known and pays else 0
        if not pays and self._plain_is_stale(bucket):  # A few slow plain steps must not keep a poor draft going.
            self._seconds[bucket, 0].clear()
            return 0

        def rate(depth: int) -> float:
            at_least = _WORTH_TIMING * max(seconds for other, seconds in known.items() if other <= depth)
            return tokens[depth] / known.get(depth, at_least)

        return max(tokens, key=rate)

    def count_steps(self, steps: int, rounds: Counter[tuple[int, int]]) -> None:
        """`rounds` counts the requests' rounds by how many tokens they drafted and how many of those were accepted."""
        self._steps += steps
        kept = (1 - 1 / _MEMORY) ** steps
        self._tried, self._accepted = ([kept * each for each in counts] for counts in (self._tried, self._accepted))
        for (drafted, accepted), count in rounds.items():
            for place in range(min(accepted + 1, drafted)):
                self._tried[place] += count
                self._accepted[place] += count * (place < accepted)

    def count_time(self, bucket: int, depth: int, seconds: float) -> None:
        if self._steps - self._timed_at[key := (bucket, depth)] > _TIMES_LAST:
            self._seconds[key].clear()
        self._seconds[key].append(seconds)
        self._timed_at[key] = self._steps

    def _plain_is_stale(self, bucket: int) -> bool:
        return self._steps - self._timed_at[bucket, 0] > _MEMORY // 2

    def _seconds_of(self, key: tuple[int, int]) -> float | None:
        is_known = len(self._seconds[key]) >= _TIMES_NEEDED and self._steps - self._timed_at[key] <= _TIMES_LAST
        return statistics.median(self._seconds[key]) if is_known else None

    def _gains(self) -> list[float]:
        """For each depth, the drafts that a round will have accepted. A place's prior is the rate of the one before."""
        rates = [1.0]
        for tried, accepted in zip(self._tried, self._accepted, strict=True):
            rates.append((accepted + rates[-1]) / (tried + 1))
        return [*itertools.accumulate(itertools.accumulate(rates[1:], operator.mul), initial=0.0)]

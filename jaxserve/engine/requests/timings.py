"""How long requests wait, and how many tokens they take. Only a worker's thread adds to it."""

import bisect
import time
from collections.abc import Sequence
from typing import Any

from jaxserve.engine.requests.sample import Sample
from jaxserve.engine.scheduling.scheduler import Row

BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.02, 0.04, 0.08, 0.15, 0.3, 0.6, 1.25, 2.5, 5, 10, 20, 60, 300)


class Histogram:
    def __init__(self) -> None:
        self.counts, self.sum = [0] * (len(BOUNDS) + 1), 0.0

    def add(self, seconds: float, count: int = 1) -> None:
        self.counts[bisect.bisect_left(BOUNDS, seconds)] += count
        self.sum += seconds * count


class Timings:
    def __init__(self) -> None:
        self.queue, self.first_token, self.between_tokens = Histogram(), Histogram(), Histogram()
        self.tokens = dict.fromkeys(("prompt", "cached", "completion"), 0)

    def count_step(self, tokens: list[tuple[Row[Sample], int]], queued_at: float) -> None:
        now, since = time.perf_counter(), dict[float, int]()
        for row, _ in tokens:
            sample = row.sequence
            if (before := sample.token_at) is not None:
                if row.yields_token and not sample.ended:  # Most had their last token at one and the same moment.
                    since[before], sample.token_at = since.get(before, 0) + 1, now
                continue
            if not sample.has_run:
                self.queue.add(queued_at - sample.request.arrived)
                sample.has_run = True
            if row.yields_token:
                self.first_token.add(now - sample.request.arrived)
                sample.token_at = now
        for before, count in since.items():
            self.between_tokens.add(now - before, count)

    def count_request(self, sample: Sample) -> None:
        self.tokens["prompt"] += len(sample.request.prompt)
        self.tokens["cached"] += sample.cached_tokens or 0
        self.tokens["completion"] += len(sample.collector.ids)


def report(timings: Sequence[Timings]) -> dict[str, Any]:
    """Of all replicas together."""
    seconds = {}
    for name in ("queue", "first_token", "between_tokens"):
        parts = [getattr(each, name) for each in timings]
        counts = list(map(sum, zip(*(part.counts for part in parts), strict=True)))
        seconds[name] = {"bounds": BOUNDS, "counts": counts, "sum": sum(part.sum for part in parts)}
    return {
        "tokens": {name: sum(each.tokens[name] for each in timings) for name in timings[0].tokens},
        "seconds": seconds,
    }

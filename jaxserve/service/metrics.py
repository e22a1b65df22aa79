"""What the server reports to Prometheus."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_FROM_ENGINE: dict[str, tuple[Any, str]] = {
    "running_requests": (GaugeMetricFamily, "Requests that run, rows of jobs included."),
    "queued_requests": (GaugeMetricFamily, "Requests that wait, rows of jobs included."),
    "pages_total": (GaugeMetricFamily, "Pages of the cache."),
    "pages_in_use": (GaugeMetricFamily, "Pages that requests hold."),
    "pages_cached": (GaugeMetricFamily, "Pages that only the prefix cache holds."),
    "steps": (CounterMetricFamily, "Steps of the model."),
    "preemptions": (CounterMetricFamily, "Requests that gave up their pages."),
    "compilations": (CounterMetricFamily, "Programs compiled."),
}
_TIMES = {
    "queue": ("queue_seconds", "From a request's arrival to its first step."),
    "first_token": ("time_to_first_token_seconds", "From a request's arrival to its first token."),
    "between_tokens": ("inter_token_seconds", "From one token of a request to its next."),
}


class Metrics(Collector):
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.engine_info: Callable[[], Mapping[str, Any]] = dict
        self.job_counts: Callable[[], Mapping[str, int]] = dict
        own: dict[str, Any] = {"namespace": "jaxserve", "registry": self.registry}
        self._calls = Counter("calls", "Calls that have ended.", ["method", "code"], **own)
        self._seconds = Histogram("call_seconds", "How long calls took.", ["method"], buckets=_SECONDS, **own)
        self.live = Gauge("live_requests", "Live requests that the server holds.", **own)
        self.calls = Gauge("open_calls", "Calls that have begun and not ended.", **own)
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def count_call(self, method: str, code: str, seconds: float) -> None:
        self._calls.labels(method, code).inc()
        self._seconds.labels(method).observe(seconds)

    def collect(self) -> Iterator[Metric]:
        info = self.engine_info()
        for name, (family, meaning) in _FROM_ENGINE.items():
            if name in info:
                yield family(f"jaxserve_{name}", meaning, value=info[name])
        tokens = CounterMetricFamily("jaxserve_tokens", "Tokens of ended requests and rows of jobs.", labels=["kind"])
        for kind, count in info.get("tokens", {}).items():
            tokens.add_metric([kind], count)
        yield tokens
        for key, histogram in info.get("seconds", {}).items():
            name, meaning = _TIMES[key]
            bounds = [*map(str, histogram["bounds"]), "+Inf"]
            buckets = list(zip(bounds, itertools.accumulate(histogram["counts"]), strict=True))
            yield HistogramMetricFamily(f"jaxserve_{name}", meaning, buckets, histogram["sum"])
        jobs = GaugeMetricFamily("jaxserve_jobs", "Jobs in each state.", labels=["state"])
        for state, count in self.job_counts().items():
            jobs.add_metric([state], count)
        yield jobs

"""What the server reports to Prometheus."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from grpc import StatusCode
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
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


class Metrics(Collector):
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.engine_info: Callable[[], Mapping[str, Any]] = dict
        self.job_counts: Callable[[], Mapping[str, int]] = dict
        own: dict[str, Any] = {"namespace": "jaxserve", "registry": self.registry}
        self._calls = Counter("calls", "Calls that have ended.", ["method", "code"], **own)
        self._seconds = Histogram("call_seconds", "How long calls took.", ["method"], buckets=_SECONDS, **own)
        self._tokens = Counter("tokens", "Tokens of live requests that have ended.", ["kind"], **own)
        self.live = Gauge("live_requests", "Live requests that the server holds.", **own)
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def count_call(self, method: str, code: StatusCode, seconds: float) -> None:
        self._calls.labels(method, code.name).inc()
        self._seconds.labels(method).observe(seconds)

    def count_tokens(self, meta_info: Mapping[str, Any]) -> None:
        for kind in ("prompt", "completion", "cached"):
            self._tokens.labels(kind).inc(meta_info.get(f"{kind}_tokens", 0))

    def collect(self) -> Iterator[Metric]:
        info = self.engine_info()
        for name, (family, meaning) in _FROM_ENGINE.items():
            if name in info:
                yield family(f"jaxserve_{name}", meaning, value=info[name])
        jobs = GaugeMetricFamily("jaxserve_jobs", "Jobs in each state.", labels=["state"])
        for state, count in self.job_counts().items():
            jobs.add_metric([state], count)
        yield jobs

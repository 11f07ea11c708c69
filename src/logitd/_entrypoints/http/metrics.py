"""What `/metrics` reports, in Prometheus's text format."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from logitd._interface.service import Json, Service

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 1800)

# The keys of `/v1/stats`.
_COUNTERS = {
    "tokens_computed": "Tokens that went through the model.",
    "tokens_reused": "Tokens that the cache supplied.",
    "tokens_drafted": "Tokens that were guessed ahead.",
    "drafts_accepted": "Guessed tokens that were right.",
}
_GAUGES = {
    "active": ("requests_active", "Requests that are being prepared or run."),
    "preparing": ("requests_preparing", "Requests that are being parsed, tokenised or compiled."),
    "request_memory": ("request_memory_limit_bytes", "Memory that all requests share."),
    "request_memory_used": ("request_memory_used_bytes", "How much of it they hold."),
    "queued": ("requests_queued", "Requests that wait for the engine."),
    "cache_capacity": ("cache_capacity_tokens", "Tokens that the cache can hold."),
    "cache_used": ("cache_used_tokens", "Tokens in the cache."),
    "cache_pinned": ("cache_pinned_tokens", "Cached tokens that the running batch holds."),
}


class Metrics(Collector):
    def __init__(self, service: Service, stats: Callable[[], Json]) -> None:
        self._service = service
        self._stats = stats
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "logitd_http_requests",
            "Requests that have ended. Status 499 means that the client left.",
            ["route", "status"],
            registry=registry,
        )
        self.in_flight = Gauge(
            "logitd_http_requests_in_flight", "Requests that have not ended.", registry=registry
        )
        self.duration = Histogram(
            "logitd_http_request_duration_seconds",
            "From a request's headers to its reply's last byte.",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.first_token = Histogram(
            "logitd_time_to_first_token_seconds",
            "From accepting a request to its first token.",
            buckets=_SECONDS,
            registry=registry,
        )

    def collect(self) -> Iterator[Metric]:
        alive = self._service.failure is None
        yield GaugeMetricFamily("logitd_engine_up", "1 while the engine works.", int(alive))
        for key, value in self._stats().items():
            if key in _COUNTERS:
                yield CounterMetricFamily(f"logitd_{key}", _COUNTERS[key], value)
            elif key in _GAUGES:
                name, text = _GAUGES[key]
                yield GaugeMetricFamily(f"logitd_{name}", text, value)

"""The broker's Prometheus metrics. They name customers, so they have an address of their own."""

import contextlib
import socket
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.exposition import choose_encoder
from prometheus_client.metrics_core import GaugeMetricFamily
from prometheus_client.registry import Collector

from semiopen.formats.licensing.key_release import UNLIMITED, Answer, Check
from semiopen.runtime.process.sockets import Lobby
from semiopen.vendor_sdk.broker.watch import Watch

_PREFIX = "semiopen_broker_"
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_LICENSE_LABELS = ["license_id", "customer", "name", "version"]
_LICENSE_GAUGES = {
    "used_tokens": "Tokens that the licence's enclaves have reported as used.",
    "leased_tokens": "Tokens that its running enclaves hold.",
    "lost_tokens": "Tokens held by enclaves that ended without a statement.",
    "tokens": "Its whole allowance. An unlimited licence has none.",
    "tokens_left": "Tokens that can still be granted. An unlimited licence has none.",
    "expiry_time_seconds": "When the licence ends.",
    "revoked": "1 if it is revoked.",
}


class Metrics:
    """A scrape reads only memory: these counters, and what the watch saw last."""

    def __init__(self, watch: Watch) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_Sightings(watch))

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(_PREFIX + name, meaning, labels, registry=registry)

        self._grants = counter("grants", "Requests answered with a lease.")
        self._refusals = counter("refusals", "Checks that refused requests failed.", "check")
        self.statements = counter("statements", "Statements taken from stopped enclaves.")
        self._errors = counter("errors", "Requests that failed through the broker's own fault.")
        self._requests = counter("requests", "Requests answered.", "route", "status")
        self._latency = Histogram(
            _PREFIX + "request_seconds",
            "The time from a request's headers to its answer.",
            ["route"],
            registry=registry,
            buckets=_SECONDS,
        )
        for check in Check:  # A series that first appears at 1 would show no increase.
            self._refusals.labels(check.name.lower())

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._latency.labels(route).observe(seconds)
        if status >= 500:
            self._errors.inc()

    def count_answer(self, answer: Answer) -> None:
        if answer.granted:
            self._grants.inc()
        for check in {failure.check for failure in answer.failures}:
            self._refusals.labels(Check(check).name.lower()).inc()


class _Sightings(Collector):
    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    def collect(self) -> Iterator[GaugeMetricFamily]:
        watch, seen = self._watch, self._watch.sighting
        yield _gauge("healthy", "1 if the latest health check passed.", watch.is_healthy)
        yield _gauge("ledger_read_time_seconds", "When the licences were last read.", seen.time)
        if watch.certificate_end is not None:
            name = "tls_certificate_expiry_time_seconds"
            yield _gauge(name, "When the TLS certificate ends.", watch.certificate_end)
        ends = GaugeMetricFamily(
            _PREFIX + "grant_key_expiry_time_seconds", "When the grant key ends.", labels=["root"]
        )
        for root, end in seen.grant_key_ends.items():
            ends.add_metric([root], end)
        yield ends
        families = {
            name: GaugeMetricFamily(f"{_PREFIX}license_{name}", meaning, labels=_LICENSE_LABELS)
            for name, meaning in _LICENSE_GAUGES.items()
        }
        for usage in seen.usage:
            labels = [getattr(usage, label) for label in _LICENSE_LABELS]
            values = vars(usage) | {
                "expiry_time_seconds": seen.expiries[usage.license_id],
                "revoked": usage.status == "revoked",
            }
            for name, family in families.items():
                if values[name] not in (None, UNLIMITED):
                    family.add_metric(labels, values[name])
        yield from families.values()


def _gauge(name: str, meaning: str, value: float) -> GaugeMetricFamily:
    return GaugeMetricFamily(_PREFIX + name, meaning, value)


class _Handler(BaseHTTPRequestHandler):
    timeout = 5
    server: Any

    def do_GET(self) -> None:
        route, status, kind = self.path.partition("?")[0], 200, "text/plain; charset=utf-8"
        if route == "/metrics":
            encode, kind = choose_encoder(self.headers.get("Accept", ""))
            body = encode(self.server.metrics.registry)
        elif route != "/health":
            status, body = 404, b"There are /health and /metrics.\n"
        elif self.server.watch.check_health():
            body = b"ok\n"
        else:
            status, body = 503, b"The broker cannot use its keys or its ledger.\n"
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any, **__: Any) -> None:
        pass


class Monitor:
    """Serves /metrics and /health in threads of its own, so that a stuck broker still shows."""

    def __init__(self, metrics: Metrics, watch: Watch) -> None:
        self.metrics, self.watch = metrics, watch
        self._lobby = Lobby()

    def attend(self, connection: socket.socket) -> None:
        server: Any = self
        with contextlib.suppress(OSError), connection, self._lobby.waiting(connection):
            _Handler(connection, ("", 0), server)

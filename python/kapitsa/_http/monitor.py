"""A log line for each request, and the totals for Prometheus. Neither ever holds any text."""

import logging
import time
from dataclasses import dataclass, field

import prometheus_client as prometheus
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kapitsa._base.errors import notice
from kapitsa._base.terminal import visible
from kapitsa._protocol.endpoint import Usage
from kapitsa._protocol.service import Service

_CLIENT_LEFT = 499  # as in nginx's log
_POLLED = ("/health", "/metrics")
_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_TOTALS = {
    "prompt_tokens": "Tokens in prompts",
    "cached_tokens": "Tokens in prompts that came from the prefix cache",
    "generated_tokens": "Tokens in replies",
    "rounds": "Passes over a tree, counted for each reply",
    "drafted_tokens": "Guesses that were verified",
    "accepted_tokens": "Guesses that were right",
}


@dataclass
class Record:
    """Of one request. Its handler finds it in the scope, under "record"."""

    usage: Usage = field(default_factory=Usage)
    failure: int | None = None  # the status of an error that came in the middle of a stream


class Monitor:
    def __init__(self, service: Service) -> None:
        registry = self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self._requests = prometheus.Counter(
            "kapitsa_requests", "Requests that have ended", ["route", "status"], registry=registry
        )
        self._totals = [
            prometheus.Counter(f"kapitsa_{name}", text, registry=registry)
            for name, text in _TOTALS.items()
        ]
        self._first_token, self._duration = (
            prometheus.Histogram(
                f"kapitsa_{name}_seconds", text, buckets=_SECONDS, registry=registry
            )
            for name, text in [
                ("time_to_first_token", "From a request's arrival to its first token"),
                ("request_duration", "From a request's arrival to its reply's end"),
            ]
        )
        prometheus.Gauge(
            "kapitsa_requests_in_progress", "Running or waiting", registry=registry
        ).set_function(lambda: service.health()["requests"])
        prometheus.Gauge(
            "kapitsa_prefix_cache_bytes", "Memory of the prefix cache", registry=registry
        ).set_function(lambda: service.health()["cache_bytes"])

    def metrics(self) -> tuple[bytes, str]:
        """And their content type."""
        return prometheus.generate_latest(self._registry), prometheus.CONTENT_TYPE_LATEST

    def watching(self, app: ASGIApp) -> ASGIApp:
        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            started, status, ended = time.monotonic(), 0, False
            record = scope["record"] = Record()

            async def sending(message: Message) -> None:
                nonlocal status, ended
                status = message.get("status", status)
                ended = message["type"] == "http.response.body" and not message.get("more_body")
                if ended:  # first, so that a client that has its reply finds it counted
                    self._count(scope, record.failure or status, record.usage, started)
                await send(message)

            try:
                await app(scope, receive, sending)
            finally:
                if not ended:
                    self._count(scope, _CLIENT_LEFT, record.usage, started)

        return watched

    def _count(self, scope: Scope, status: int, usage: Usage, started: float) -> None:
        seconds, route = time.monotonic() - started, scope.get("route")
        self._requests.labels(route.path if route else "other", status).inc()
        if scope["path"] in _POLLED and status == 200:
            return
        counts = [usage.prompt_tokens, usage.cached_tokens, usage.tokens]
        counts += [usage.total(name) for name in ("rounds", "drafted", "accepted")]
        for total, count in zip(self._totals, counts, strict=True):
            total.inc(count)
        line = f"{scope['method']} {visible(scope['path'][:80], keep='')} {status}"
        if usage.prompt_tokens:
            self._duration.observe(seconds)
            line += " prompt={} cached={} generated={}".format(*counts)
        if usage.stats:
            self._first_token.observe(first := min(stats.ttft_s for stats in usage.stats))
            line += f" first_token={first:.2f}s"
        if rounds := usage.total("rounds"):
            decoded = rounds + usage.total("accepted")
            decoding = max(stats.ttft_s + stats.decode_s for stats in usage.stats) - first
            line += f" tokens/s={decoded / max(decoding, 1e-9):.1f}"
            line += f" tokens/round={decoded / rounds:.2f}"
        notice(f"{line} total={seconds:.2f}s", logging.INFO)

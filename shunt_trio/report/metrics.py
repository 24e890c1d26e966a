"""The Prometheus metrics of `/metrics`. They are updated from each finished turn's record."""

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics
from prometheus_client.exposition import generate_latest

from shunt_trio.attempts.facts import FailoverStep, Retried, Rotated
from shunt_trio.config.resolved import Config
from shunt_trio.config.routers import public_id
from shunt_trio.ledger.record import TurnRecord
from shunt_trio.ledger.rows import TimelineEntry
from shunt_trio.routing.facts import Bookmarked, Flipped, Judged, Scored
from shunt_trio.upstream.call import Attempted
from shunt_trio.upstream.websocket.client import SocketTurn
from shunt_trio.wire.facts import Fact

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"

_MILLISECONDS = (10, 50, 100, 250, 500, 1000, 2500, 5000, 10_000, 30_000, 60_000, 120_000)
_TOKEN_KINDS = ("input", "output", "cache_read", "cache_creation")


def _label(config: Config, model: str) -> str:
    """Return the `model` label for an id. Unknown ids share `other`, so callers add no series."""
    return public_id(model) if config.names(public_id(model)) else "other"


class Metrics:
    """The gateway's counters and histograms."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, labels: str = "") -> Counter:
            return Counter(f"shunt_{name}", meaning, labels.split(), registry=registry)

        def histogram(name: str, meaning: str, labels: str) -> Histogram:
            name = f"shunt_{name}"
            return Histogram(
                name, meaning, labels.split(), registry=registry, buckets=_MILLISECONDS
            )

        attempt = "provider model caller http_response_status_code"
        self._requests = counter("requests", "Inference attempts", attempt)
        self._latency = histogram("latency", "Milliseconds to an attempt's headers", attempt)
        self._ttft = histogram("ttft", "Milliseconds to the first event", "provider model")
        self._streams = counter("stream_outcome", "How streams ended", "provider model outcome")
        self._tokens = counter("tokens", "Tokens that answers reported", "provider model kind")
        self._failover = counter("failover", "Steps along chains", "provider state")
        self._retries = counter("upstream_retries", "Resends", "provider reason")
        self._rotations = counter("pool_rotations", "Moves to another key", "provider reason")
        self._socket_turns = counter(
            "websocket_turns", "How turns went to upstreams that have WebSockets", "provider sent"
        )
        self.shed = counter("requests_shed", "Requests refused for want of room")
        self._decisions = counter(
            "router_decisions", "Routed turns", "model algorithm target source"
        )
        self._stages = counter("stage_router_decisions", "Scored turns", "model tier source")
        self._flips = counter("stage_router_flips", "Changes of tier", "model from to")
        self._judged = counter("router_judge_calls", "Judge outcomes", "model algorithm outcome")
        self._bookmarks = counter("cache_bookmarks", "Bookmarks checked", "model outcome")
        self._refreshes = counter("cache_refreshes", "Refreshes by keep-warm", "model")
        self._spend = counter("spend_dollars", "Spend on priced turns", "model")
        self._baseline = counter("baseline_dollars", "The same on the capable tier", "model")
        self._unpriced = counter("unpriced_turns", "Turns left out of both sums", "model")

    def render(self) -> bytes:
        """Return all metrics in Prometheus's text format."""
        return generate_latest(self._registry)

    def add(self, record: TurnRecord, entry: TimelineEntry) -> None:
        """Count a finished turn: its attempts, its routing and its cost."""
        model = _label(record.config, record.turn.model)
        for fact in record.turn.facts:
            self._count(fact, record, model)
        decision = record.decision
        if decision and decision.source:
            self._decisions.labels(model, record.algorithm, decision.target, decision.source).inc()
        served = record.served
        if served and record.first_event_seconds is not None:
            milliseconds = record.first_event_seconds * 1000
            self._ttft.labels(served.backend.upstream.name, model).observe(milliseconds)
        self._add_dollars(model, entry)

    def add_refresh(self, config: Config, model: str, entry: TimelineEntry) -> None:
        """Count one of keep-warm's refreshes, and its cost."""
        self._refreshes.labels(_label(config, model)).inc()
        self._add_dollars(_label(config, model), entry)

    def _add_dollars(self, model: str, entry: TimelineEntry) -> None:
        """Add a turn's cost and baseline to their counters, or else count it as unpriced."""
        if entry.cost is None or entry.baseline is None:
            self._unpriced.labels(model).inc()
        else:
            self._spend.labels(model).inc(entry.cost)
            self._baseline.labels(model).inc(entry.baseline)

    def _count_attempt(self, attempt: Attempted, model: str) -> None:
        """Record one call to an upstream: its status, latency, tokens and how its stream ended."""
        provider = attempt.backend.upstream.name
        labels = (provider, model, attempt.caller, attempt.status)
        self._requests.labels(*labels).inc()
        self._latency.labels(*labels).observe(attempt.seconds * 1000)
        for kind in _TOKEN_KINDS if attempt.usage else ():
            self._tokens.labels(provider, model, kind).inc(getattr(attempt.usage, kind))
        if attempt.usage and attempt.ending:
            self._streams.labels(provider, model, attempt.ending).inc()

    def _count(self, fact: Fact, record: TurnRecord, model: str) -> None:
        """Update the metric, if any, that one fact of a turn belongs to."""
        match fact:
            case FailoverStep():
                self._failover.labels(fact.upstream, fact.step).inc()
            case Attempted():
                self._count_attempt(fact, _label(record.config, fact.model))
            case Scored():
                self._stages.labels(model, fact.tier, fact.source).inc()
            case Flipped():
                self._flips.labels(model, fact.before, fact.after).inc()
            case Judged():
                self._judged.labels(model, record.algorithm, fact.outcome).inc()
            case Bookmarked():
                self._bookmarks.labels(model, "hit" if fact.hit else "miss").inc()
            case Retried():
                self._retries.labels(fact.upstream, "transport").inc()
            case SocketTurn():
                self._socket_turns.labels(fact.upstream, fact.sent).inc()
            case Rotated():
                self._rotations.labels(fact.upstream, fact.reason).inc()

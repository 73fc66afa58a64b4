"""OpenTelemetry spans. The ingress makes them all, from the times that ride on a target's commits.

So a target that dies loses none, and no engine waits for an exporter.
"""

import heapq
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Collection, Iterator, Mapping
from contextlib import aclosing, contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from urllib.parse import urlsplit

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from paceline.serving.failover import Alive, Attempt
from paceline_workers.requests import Commit, Interval, Request

MAX_COMPLETIONS, MAX_ROUNDS, MAX_WAITS = 4, 16, 16
"""Those of a call that get spans; and of each, its slowest rounds and its first waits."""
_GRPC_PORT = ":4317"

_call = ContextVar["Call"]("traced_call")


def _exporter(endpoint: str) -> SpanExporter:
    url = urlsplit(endpoint)
    if url.scheme.startswith("grpc") or url.netloc.endswith(_GRPC_PORT):
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        return grpc.OTLPSpanExporter(url.netloc, insecure=not url.scheme.endswith("s"))
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

    path = url.path if url.path.strip("/") else "/v1/traces"
    return http.OTLPSpanExporter(url._replace(path=path).geturl())


class Tracing:
    def __init__(self, endpoint: str) -> None:
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "paceline"}))
        self._provider = TracerProvider(resource=resource)
        self._provider.add_span_processor(
            BatchSpanProcessor(_exporter(endpoint), schedule_delay_millis=1000)
        )
        self._tracer = self._provider.get_tracer("paceline")

    @contextmanager
    def call(self, request_id: str, headers: Mapping[str, str]) -> Iterator["Call"]:
        parent = TraceContextTextMapPropagator().extract(headers)
        attributes = {"http.request.method": "POST", "paceline.request_id": request_id}
        span = self._tracer.start_span("POST", parent, SpanKind.SERVER, attributes)
        token = _call.set(call := Call(self._tracer, span))
        try:
            yield call
        finally:
            _call.reset(token)
            span.end()

    def close(self) -> None:
        """Sends what is left."""
        self._provider.shutdown()


class Call:
    """One HTTP request's span."""

    def __init__(self, tracer: Tracer, span: Span) -> None:
        self.tracer, self.span, self.completions = tracer, span, 0
        self.log_fields = {"trace_id": f"{span.get_span_context().trace_id:032x}"}

    def answered(self, status: int) -> None:
        self.span.set_attribute("http.response.status_code", status)
        if status >= 500:
            self.span.set_status(StatusCode.ERROR)

    def routed(self, route: str | None, key: str | None) -> None:
        if route:
            self.span.update_name(f"POST {route}")
            self.span.set_attribute("http.route", route)
        if key:
            self.span.set_attribute("paceline.key", key)


@contextmanager
def traced(request: Request, attempt: Attempt) -> Iterator[Attempt]:
    """The same attempts, which are timed if the HTTP request being served has a trace."""
    call = _call.get(None)
    if not (call and call.span.is_recording() and call.completions < MAX_COMPLETIONS):
        yield attempt
        return
    call.completions += 1
    trace = _Trace(call, request)
    try:
        yield partial(trace.watch, attempt)
    except Exception as error:  # Its message may quote the request.
        trace.span.set_status(StatusCode.ERROR, type(error).__name__)
        raise
    finally:
        trace.end()


class _Trace:
    """One completion's spans, over all the targets that it runs on."""

    def __init__(self, call: Call, request: Request) -> None:
        attributes: dict[str, str | int] = {
            "gen_ai.request.id": request.id,
            "gen_ai.request.max_tokens": request.max_tokens,
            "gen_ai.usage.prompt_tokens": len(request.prompt),
        }
        self._tracer, self._began = call.tracer, time.time()
        parent = set_span_in_context(call.span, Context())
        self.span = call.tracer.start_span("llm_request", parent, attributes=attributes)
        self._holder: Alive | None = None
        self._lost: tuple[str, float] | None = None
        """The target that it has yet to recover from, and when that last gave tokens."""
        self._heard_at, self._waiting_since = self._began, self._began
        self._tokens = self._rounds = self._waits = 0
        self._seconds = defaultdict[str, float](float)
        self._slowest: list[tuple[float, int, str, Commit]] = []

    async def watch(
        self, attempt: Attempt, request: Request, avoid: Collection[str]
    ) -> AsyncGenerator[list[Commit] | Alive, None]:
        if self._holder:
            self._lost = self._lost or (self._holder.replica, self._heard_at)
            self._holder, self._waiting_since = None, time.time()
        async with aclosing(attempt(replace(request, timed=True), avoid)) as messages:
            async for message in messages:
                if isinstance(message, Alive):
                    self._holder = message
                else:
                    self._heard_at, self._waiting_since = time.time(), 0
                    self._end_failover()
                    for commit in message:
                        self._note(commit)
                yield message

    def end(self) -> None:
        self._end_failover()
        if self._waiting_since:  # It ended before its target had sent any times.
            name = "prompt" if self._holder and not self._holder.queued else "queue"
            self._add(Interval(name, self._waiting_since, time.time()), self._replica)
        for _, number, replica, commit in self._slowest:
            verified = commit.round
            assert verified
            counts = {"drafted": len(verified.tokens), "accepted": verified.accepted}
            for interval in commit.intervals:
                if interval.name in ("draft", "verify"):
                    self._add(interval, replica, round=number, mode=verified.mode, **counts)
        totals = {f"paceline.{name}_seconds": total for name, total in self._seconds.items()}
        counts = {"gen_ai.usage.completion_tokens": self._tokens, "paceline.rounds": self._rounds}
        self.span.set_attributes({**totals, **counts})
        self.span.end()

    @property
    def _replica(self) -> str:
        return self._holder.replica if self._holder else ""

    def _note(self, commit: Commit) -> None:
        if not self._tokens:
            first = {"gen_ai.latency.time_to_first_token": time.time() - self._began}
            self.span.set_attributes(first | {"paceline.cached_tokens": commit.cached_tokens})
        self._tokens += len(commit.tokens)
        seconds = 0.0
        for interval in commit.intervals:
            self._seconds[interval.name] += interval.end - interval.start
            if interval.name in ("draft", "verify"):
                seconds += interval.end - interval.start
            elif self._waits < MAX_WAITS:
                self._waits += 1
                self._add(interval, self._replica)
        if commit.round:
            self._rounds += 1
            keep = heapq.heappush if len(self._slowest) < MAX_ROUNDS else heapq.heappushpop
            keep(self._slowest, (seconds, self._rounds, self._replica, commit))

    def _end_failover(self) -> None:
        if self._lost:
            (replica, since), self._lost = self._lost, None
            self._add(Interval("failover", since, time.time()), replica)

    def _add(self, interval: Interval, target: str, **facts: str | int) -> None:
        attributes = {f"paceline.{k}": v for k, v in (facts | {"target": target}).items()}
        parent, start = set_span_in_context(self.span, Context()), int(interval.start * 1e9)
        span = self._tracer.start_span(
            interval.name, parent, attributes=attributes, start_time=start
        )
        span.end(int(interval.end * 1e9))

"""Every metric. A replica counts its own, and they ride on its reports to the router."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import get_args

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, SummaryMetricFamily
from prometheus_client.metrics_core import Metric

from paceline.frontend.reply.account import Account, Ending
from paceline_workers.learning.folder import Progress
from paceline_workers.requests import Commit, Mode
from paceline_workers.target.tally import Tally

_PREFIX = "paceline_"
_LAST_POSITION = 31  # Deeper drafts are counted here too.
_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6.5)]


def gauge(name: str, meaning: str, value: float) -> Metric:
    return GaugeMetricFamily(_PREFIX + name, meaning, value)


def _counter(name: str, meaning: str, value: float) -> Metric:
    return CounterMetricFamily(_PREFIX + name, meaning, value)


def _counters(
    name: str, meaning: str, label: str, values: Mapping[str, int] | Mapping[int, int]
) -> Metric:
    family = CounterMetricFamily(_PREFIX + name, meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([str(key)], value)
    return family


class IngressMetrics:
    def __init__(self) -> None:
        self._failovers = 0
        self._endings = dict[str, int].fromkeys(get_args(Ending), 0)
        self._first, self._each, self._whole = (
            prometheus.Histogram(_PREFIX + name, meaning, buckets=_SECONDS, registry=None)
            for name, meaning in (
                ("time_to_first_token_seconds", "From a request's start to its first token."),
                ("request_time_per_output_token_seconds", "A request's mean gap between tokens."),
                ("e2e_request_latency_seconds", "From a request's start to its last token."),
            )
        )

    def count_failover(self) -> None:
        self._failovers += 1

    def observe(self, account: Account) -> None:
        self._endings[account.ending] += 1
        if account.tokens:
            self._first.observe(account.first_token_at - account.began)
            self._whole.observe(account.last_token_at - account.began)
        if account.tokens > 1:
            seconds = account.last_token_at - account.first_token_at
            self._each.observe(seconds / (account.tokens - 1))

    def collect(self, streams: int) -> list[Metric]:
        timings = [f for each in (self._first, self._each, self._whole) for f in each.collect()]
        for family in timings:
            family.samples = [s for s in family.samples if not s.name.endswith("_created")]
        return [
            *timings,
            _counters("request_success", "Requests ended.", "finished_reason", self._endings),
            _counter("failovers", "Times that a stream lost its target.", self._failovers),
            gauge("num_streams", "Requests open at the ingress.", streams),
        ]


class KeyMetrics:
    """By the key's name."""

    def __init__(self) -> None:
        self.running, self.requests, self.prompted, self.generated = (
            Counter[str]() for _ in range(4)
        )
        self.refused = Counter[tuple[str, str]]()
        """And by the limit."""

    def collect(self, names: Iterable[str], stale: bool) -> list[Metric]:
        """A key that has been removed keeps its counts."""
        names = sorted({*names, *self.running})
        running = GaugeMetricFamily(f"{_PREFIX}key_requests_running", "Open now.", labels=["key"])
        refused = CounterMetricFamily(
            f"{_PREFIX}key_requests_refused", "Requests over a limit.", labels=["key", "limit"]
        )
        for name in names:
            running.add_metric([name], self.running[name])
            for limit in ("max_concurrent", "tokens_per_minute"):
                refused.add_metric([name, limit], self.refused[name, limit])
        used = (
            _counters(f"key_{metric}", meaning, "key", {name: counts[name] for name in names})
            for metric, meaning, counts in (
                ("requests", "Requests ended.", self.requests),
                ("prompt_tokens", "Tokens of prompts.", self.prompted),
                ("generation_tokens", "Tokens generated.", self.generated),
            )
        )
        unusable = gauge("api_keys_stale", "1 while the file of keys cannot be used.", stale)
        return [running, refused, *used, unusable]


@dataclass
class TargetMetrics:
    rounds: dict[str, int] = field(default_factory=lambda: dict.fromkeys(get_args(Mode), 0))
    drafted: Counter[int] = field(default_factory=lambda: Counter({0: 0}))
    """By position: the drafts just after the anchor are at 0."""
    accepted: Counter[int] = field(default_factory=lambda: Counter({0: 0}))
    drafts: int = 0
    generated: int = 0
    prompted: int = 0
    reused: int = 0

    def observe(self, commit: Commit, prompt_tokens: int) -> None:
        self.generated += len(commit.tokens)
        if (verified := commit.round) is None:
            self.prompted += prompt_tokens
            self.reused += commit.cached_tokens
            return
        self.rounds[verified.mode] += 1
        if verified.tokens:
            positions = [-1]
            for parent in verified.parents[1:]:
                positions.append(min(positions[parent] + 1, _LAST_POSITION))
            self.drafts += 1
            self.drafted.update(positions[1:])
            self.accepted.update(min(at, _LAST_POSITION) for at in range(verified.accepted))

    def collect(
        self, running: int, waiting: int, cache_usage: float, preemptions: int, tally: Tally
    ) -> list[Metric]:
        spec, link = "spec_decode_num_", "A message's round trip, less the drafter's work on it."
        return [
            gauge("num_requests_running", "Requests in the batch.", running),
            gauge("num_requests_waiting", "Requests in the queue.", waiting),
            gauge("kv_cache_usage_perc", "The share of pages in use, from 0 to 1.", cache_usage),
            _counter("num_preemptions", "Requests put back for lack of room.", preemptions),
            _counter("prompt_tokens", "Tokens of prompts.", self.prompted),
            _counter("generation_tokens", "Tokens generated.", self.generated),
            _counter("prefix_cache_queries", "Prompt tokens looked up.", self.prompted),
            _counter("prefix_cache_hits", "Prompt tokens found cached.", self.reused),
            _counters("rounds", "Rounds verified.", "mode", self.rounds),
            _counter(f"{spec}drafts", "Rounds that had drafts.", self.drafts),
            _counter(f"{spec}draft_tokens", "Tokens drafted.", self.drafted.total()),
            _counter(f"{spec}accepted_tokens", "Drafts accepted.", self.accepted.total()),
            _counters(f"{spec}draft_tokens_per_pos", "Tokens drafted.", "position", self.drafted),
            _counters(f"{spec}accepted_tokens_per_pos", "Drafts kept.", "position", self.accepted),
            _counter("draft_deadlines_missed", "Rounds whose draft was late.", tally.late_drafts),
            SummaryMetricFamily(f"{_PREFIX}link_seconds", link, tally.trips, tally.trip_seconds),
        ]


def drafter_metrics(requests: int, busy_seconds: float) -> list[Metric]:
    return [
        gauge("drafter_requests", "Requests that a drafter holds state for.", requests),
        _counter("drafter_busy_seconds", "Time spent drafting.", busy_seconds),
    ]


def learning_metrics(progress: Progress) -> list[Metric]:
    """Of the folder, so every target reports the same."""
    judged = GaugeMetricFamily(
        f"{_PREFIX}learning_tokens_per_round", "On held-out replies.", labels=["drafter"]
    )
    for name, value in (("serving", progress.serving), ("candidate", progress.candidate)):
        if value is not None:
            judged.add_metric([name], value)
    return [
        gauge("learning_replies", "Replies stored to learn from.", progress.replies),
        gauge("learning_steps_left", "In this cycle of training.", progress.steps - progress.step),
        _counter("learning_cycles", "Cycles of training ended.", progress.cycles),
        _counter("learning_promotions", "Learned drafters promoted.", progress.promotions),
        judged,
    ]


def render(by_replica: Mapping[str, Iterable[Metric]], roles: Mapping[str, int]) -> bytes:
    """In Prometheus's text format, with each replica's samples under its own label."""
    pools = GaugeMetricFamily(f"{_PREFIX}replicas", "Replicas that report.", labels=["role"])
    for role, count in roles.items():
        pools.add_metric([role], count)
    merged: dict[str, Metric] = {pools.name: pools}
    for replica, families in by_replica.items():
        for each in families:
            family = merged.setdefault(each.name, Metric(each.name, each.documentation, each.type))
            for sample in each.samples:
                family.add_sample(sample.name, sample.labels | {"replica": replica}, sample.value)
    return prometheus.generate_latest(_Collected(list(merged.values())))


@dataclass
class _Collected:
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families

"""Where the time of a traced request goes, as seen between two steps."""

import time
from dataclasses import dataclass, field, replace

from paceline_workers.requests import Commit, Interval
from paceline_workers.target.engine import TargetEngine
from paceline_workers.target.sequence import Sequence


@dataclass
class _Timeline:
    since: float
    wait: str | None = "queue"
    """What keeps it from decoding."""
    unsent: list[Interval] = field(default_factory=list)

    def enter(self, wait: str | None, at: float) -> None:
        if wait != self.wait:
            if self.wait:
                self.unsent.append(Interval(self.wait, self.since, at))
            self.wait, self.since = wait, at


class Timelines:
    """Intervals ride on a request's next commit."""

    def __init__(self, engine: TargetEngine) -> None:
        self._engine = engine
        self._open: dict[Sequence, _Timeline] = {}

    def follow(self, request_id: str, arrived: float) -> None:
        self._open[self._engine.sequences[request_id]] = _Timeline(arrived)

    def stamp(self, commits: list[Commit], began: float) -> list[Commit]:
        """Those of the step that has just ended."""
        if not self._open:
            return commits
        engine, now = self._engine, time.time()
        drafted = now - (time.perf_counter() - engine.drafted_at)
        by_id, running = {c.request_id: c for c in commits}, set(engine.scheduler.running)
        for sequence, timeline in self._open.items():
            commit = by_id.get(sequence.id)
            if not (commit or sequence in running):
                timeline.enter("queue", began)
            elif commit and commit.round:
                timeline.enter(None, began)
                if commit.round.mode != "off" or commit.round.missed:
                    timeline.unsent.append(Interval("draft", began, drafted))
                timeline.unsent.append(Interval("verify", drafted, now))
            elif timeline.wait or sequence.backlog:
                timeline.enter("prompt", began)
                if commit or not sequence.backlog:
                    timeline.enter(None, now)
            if commit:
                by_id[sequence.id], timeline.unsent = replace(commit, intervals=timeline.unsent), []
        self._open = {s: each for s, each in self._open.items() if s.id in engine.sequences}
        return list(by_id.values())

"""Everybody waits for a step, so its rows and its grammars' time are shared out between groups."""

import math
from collections import abc

from paceline_workers.requests import MAX_BUDGET
from paceline_workers.target.grammar import Grammar
from paceline_workers.target.sequence import Sequence

ORDINARY_BUDGET = 32
"""Only the limit on a whole step cuts a group's drafts below this."""
# A group's grammars earn half of each step's time, or at least the first. They may save the second.
_MIN_GRAMMAR_SECONDS, _SAVED_GRAMMAR_SECONDS = 0.01, 0.1


def share_drafts(running: abc.Sequence[Sequence], max_drafts: int) -> None:
    """Set each one's budget: its plan's, unless that is more than its share.

    Groups that want more than the most modest one would slow it, so they share one full tree.
    """
    for sequence in running:
        sequence.budget = 0 if sequence.backlog else sequence.plan.budget
    if sum(sequence.budget for sequence in running) <= min(MAX_BUDGET, max_drafts):
        return
    groups = _by_group(running).values()
    wants = [sum(sequence.budget for sequence in group) for group in groups]
    modest = max(ORDINARY_BUDGET, min(sum(s.plan.budget for s in group) for group in groups))
    beside_modest = max(modest, _level([want for want in wants if want > modest], MAX_BUDGET))
    share = min(beside_modest, _level(wants, max_drafts))
    for group in groups:
        most = _level([sequence.budget for sequence in group], share)
        for sequence in group:
            sequence.budget = int(min(sequence.budget, most))


class GrammarTime:
    """A token bucket for each group. A slow grammar loses its drafts, and then whole steps."""

    def __init__(self) -> None:
        self._credits: dict[str, float] = {}
        self._row_seconds: dict[Sequence, float] = {}

    def ration(self, rounds: list[Sequence], running: abc.Sequence[Sequence]) -> list[Sequence]:
        """The rounds that can be afforded, with their budgets cut to fit."""
        if not (groups := _by_group(filter(_grammar, rounds))):
            self._credits, self._row_seconds = {}, {}
            return rounds
        credits = {name: self._credits.get(name, _SAVED_GRAMMAR_SECONDS) for name in groups}
        everyone = {sequence.group for sequence in running}
        if len(everyone) == 1 or all(credits.get(name, 1) <= 0 for name in everyone):
            credits = dict.fromkeys(groups, _SAVED_GRAMMAR_SECONDS)  # Nobody gains if they wait.
        self._credits = credits
        self._row_seconds = {s: self._row_seconds.get(s, 1e-9) for s in running}
        resting = set()
        for name, group in groups.items():
            left = credits[name]
            for sequence in sorted(group, key=lambda each: each.generated):
                if left <= 0:
                    resting.add(sequence)
                    continue
                rows = int(credits[name] / len(group) / self._row_seconds[sequence])
                sequence.budget = min(sequence.budget, max(rows - 1, 0))
                left -= (1 + sequence.budget) * self._row_seconds[sequence]
        return [sequence for sequence in rounds if sequence not in resting]

    def charge(self, verified: abc.Iterable[Sequence], step_seconds: float) -> None:
        for sequence in verified if self._credits else ():
            if grammar := _grammar(sequence):
                seconds, grammar.seconds = grammar.seconds, 0.0
                self._row_seconds[sequence] = max(seconds / (1 + sequence.budget), 1e-9)
                self._credits[sequence.group] -= seconds
                step_seconds -= seconds
        earned = max(step_seconds / 2, _MIN_GRAMMAR_SECONDS)
        for name, credit in self._credits.items():
            self._credits[name] = min(credit + earned, max(earned, _SAVED_GRAMMAR_SECONDS))


def _level(wants: abc.Collection[int], total: float) -> float:
    """The most that any one may have, for all to fit in `total`."""
    for served, want in enumerate(sorted(wants)):
        if want * (left := len(wants) - served) > total:
            return total // left
        total -= want
    return math.inf


def _by_group(sequences: abc.Iterable[Sequence]) -> dict[str, list[Sequence]]:
    groups: dict[str, list[Sequence]] = {}
    for sequence in sequences:
        groups.setdefault(sequence.group, []).append(sequence)
    return groups


def _grammar(sequence: Sequence) -> Grammar | None:
    return sequence.logits_processor.grammar

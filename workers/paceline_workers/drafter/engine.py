"""The drafter engine: apply the targets' updates, and answer each ask with a tree."""

import math
import time
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from paceline_kernels.formats import Q8_0
from paceline_workers.drafter.ahead import draft_ahead
from paceline_workers.drafter.calibration import Calibration, Evidence, evidence
from paceline_workers.drafter.guesses import NO_GUESSES, Guesses, GuessSource, Path, Source, Text
from paceline_workers.drafter.proposer import Context, Guesser, Proposer, Sought, Wanted
from paceline_workers.drafter.sources import SOURCES
from paceline_workers.drafter.sources.prediction import PredictedText
from paceline_workers.drafter.tree import grow_tree
from paceline_workers.link.messages import Ask, Draft, DraftReply, DraftRequest, Update
from paceline_workers.prediction import MAX_TOKEN
from paceline_workers.prefixes import PrefixKeys
from paceline_workers.requests import MAX_BUDGET

# A guess from the text with this chance outweighs any of the model's, so a chain needs no model.
_SURE = 0.7


@dataclass(eq=False)
class _State:
    context: Context
    sources: list[GuessSource]
    pending_guesses: dict[Path, tuple[Calibration, Evidence, int]] = field(default_factory=dict)
    """The last tree's best guess after each path, until the next tokens settle it."""

    def with_sources(self, path: Path, ask: Ask, found: Guesses) -> Guesses:
        for source in self.sources:
            found = source.guesses(path, ask.temperature, found)
        return found

    def is_sure(self, ask: Ask) -> bool:
        return max(self.with_sources((), ask, NO_GUESSES).chances, default=0) >= _SURE


class Accepted(NamedTuple):
    """A sound message whose tokens have been taken in."""

    request: DraftRequest
    additions: list[tuple[Context, int]]
    asks: dict[str, tuple[_State, Ask]]
    reused: dict[str, int]


class DrafterEngine:
    """Serves any number of targets. All that it holds, they can send again."""

    def __init__(
        self, proposer: Proposer | None, sources: Sequence[str | Source] = (), verdicts: int = 0
    ) -> None:
        """The sources, which may be given by name, add their guesses to the proposer's in order.

        For a lone request, a small model can draft ahead of so many `verdicts`.
        """
        self.proposer, self._verdicts = proposer, verdicts
        self._ahead: Iterator[bool] = iter(())
        self._sources = [SOURCES[each]() if isinstance(each, str) else each for each in sources]
        self._contexts = proposer.contexts if proposer else None
        self.busy_seconds = 0.0
        self._targets: dict[Hashable, dict[str, _State]] = {}
        self._greedy, self._sampled = Calibration(), Calibration()

    @property
    def requests(self) -> int:
        return sum(map(len, list(self._targets.values())))

    def accept(self, target: Hashable, request: DraftRequest) -> Accepted:
        """Raises ValueError for a message that could harm others in its batch."""
        self._ahead = iter(())
        states, accepted = self._targets.setdefault(target, {}), Accepted(request, [], {}, {})
        for request_id in request.released:
            self._release(states.pop(request_id, None))
        for tokens, cache_salt in request.finished:
            self._check_tokens(tokens)
            for source in self._sources:
                source.remember(tokens, cache_salt)
        if len({update.request_id for update in request.updates}) < len(request.updates):
            raise ValueError("a request has two updates")
        self._check_features(request)
        for update in request.updates:
            self._check(update)
            if update.request_id not in states:
                states[update.request_id] = self._start(update)
            state = states[update.request_id]
            context = state.context
            self._settle(state, update.tokens)
            context.tokens += update.tokens
            if update.ask:
                if not context.tokens:
                    raise ValueError("an ask has no anchor")
                accepted.asks[update.request_id] = state, update.ask
            if self._contexts:
                if update.reuse:
                    accepted.reused[update.request_id] = self._contexts.reuse(context, update.reuse)
                accepted.additions.append((context, update.rows))
        return accepted

    @torch.inference_mode()
    def answer(self, messages: Sequence[Accepted]) -> list[DraftReply]:
        """One call of the proposer serves them all."""
        began, asks = time.perf_counter(), dict(each for m in messages for each in m.asks.values())
        drafts, passes = self._drafts(asks, self._propose(messages, asks))
        seconds = time.perf_counter() - began
        self.busy_seconds += seconds
        restored = self._restorable(asks)
        if self._verdicts and len(asks) == self.requests == 1:
            (lone,) = asks
            self._ahead = self._passes_ahead(lone, asks[lone], drafts[lone])
        return [
            DraftReply(
                m.request.round,
                {key: drafts[s] for key, (s, _) in m.asks.items()},
                m.reused,
                seconds,
                bool(self.proposer and self.proposer.stepwise),
                [key for key, (s, _) in m.asks.items() if s.context in restored],
                passes if len(m.asks) < len(asks) else [],
            )
            for m in messages
        ]

    @torch.inference_mode()
    def work_ahead(self) -> bool:
        """One pass, if there is any to make. It is for idle time, and does not count as busy."""
        return next(self._ahead, False)

    def forget(self, target: Hashable) -> None:
        self._ahead = iter(())
        for state in self._targets.pop(target, {}).values():
            self._release(state)

    def _start(self, update: Update) -> _State:
        text = Text([], update.prompt_length, update.prediction, update.cache_salt)
        sources = [source.start(text) for source in self._sources]
        sources += [PredictedText(text)] if text.prediction else []
        return _State(Context(text.tokens, PrefixKeys(text.cache_salt)), sources)

    def _restorable(self, states: Collection[_State]) -> list[Context]:
        chosen: list[Context] = []
        for context in (state.context for state in states if not state.context.whole):
            if self._contexts and self._contexts.has_room([*chosen, context]):
                chosen.append(context)
        return chosen

    def _propose(
        self, messages: Sequence[Accepted], asks: dict[_State, Ask]
    ) -> dict[_State, Guesser | Draft]:
        if not self.proposer:
            return {}
        self.proposer.contexts.extend(
            [each for message in messages for each in message.additions],
            [rows for message in messages if (rows := message.request.features) is not None],
        )
        trees = any(ask.branching for ask in asks.values())
        futures = None if trees else messages[0].request.futures
        wanted = {
            state: Wanted(state.context, state.context.tokens[-1], ask)
            for state, ask in asks.items()
            if state.context.whole and not (futures and state.is_sure(ask))
        }
        proposed = self.proposer.propose([*wanted.values()], futures) if wanted else ()
        return dict(zip(wanted, proposed, strict=True))

    def _drafts(
        self, asks: dict[_State, Ask], proposed: dict[_State, Guesser | Draft]
    ) -> tuple[dict[_State, Draft], list[int]]:
        """A tree is grown again whenever the proposer has scored more of it.

        Also returns how many requests each pass held.
        """
        drafts = {state: each for state, each in proposed.items() if isinstance(each, Draft)}
        states = {each: state for state, each in proposed.items() if not isinstance(each, Draft)}
        for state in asks.keys() - proposed.keys():
            drafts[state] = self._grow(state, None, asks[state])[0]
        growing: Collection[Guesser] = states
        passes = []
        while growing and self.proposer:
            trees: dict[Guesser, Sought] = {}
            for guesser in growing:
                state = states[guesser]
                drafts[state], trees[guesser] = self._grow(state, guesser, asks[state])
            if (growing := self.proposer.deepen(trees)) and self.proposer.stepwise:
                passes.append(len(growing))
        return drafts, passes or [len(asks)]

    def _passes_ahead(self, state: _State, ask: Ask, draft: Draft) -> Iterator[bool]:
        if self.proposer and (context := state.context).whole:
            free = Wanted(context, context.tokens[-1], ask._replace(rate=0))
            (guesser,) = self.proposer.propose([free])
            assert not isinstance(guesser, Draft)
            yield from draft_ahead(
                *(self.proposer, guesser, draft, self._verdicts),
                guesses=lambda path: state.with_sources(path, ask, guesser.guesses(path)),
                sought_after=lambda verdict: self._grow(state, guesser, ask, verdict)[1],
            )

    def _grow(
        self, state: _State, guesser: Guesser | None, ask: Ask, root: Path = ()
    ) -> tuple[Draft, Sought]:
        calibration = self._sampled if ask.temperature else self._greedy
        sought: dict[Path, float] = {}

        def guesses(path: Path, reach: float, price: float) -> Guesses:
            path = root + path
            confidence = guesser.confidence(path) if guesser and ask.prices else None
            hopeful = guesser and (confidence or 1) * reach >= price
            learned = guesser.guesses(path) if guesser and hopeful else NO_GUESSES
            found = state.with_sources(path, ask, learned)
            sought[path] = (reach - price) * (1 - sum(found.chances[:1]))
            # Only prices make more of a chance than its rank.
            if not (ask.prices and found.tokens):
                return found
            seen = evidence(found, confidence)
            if math.isnan(sum(seen)):  # It would spoil the calibration that all requests share.
                return NO_GUESSES
            state.pending_guesses[path] = calibration, seen, found.tokens[0]
            return calibration.apply(found, seen)

        return grow_tree(guesses, ask), sought

    def _settle(self, state: _State, tokens: list[int]) -> None:
        for depth, token in enumerate(tokens):
            if not (pending := state.pending_guesses.get(tuple(tokens[:depth]))):
                break
            calibration, seen, guessed = pending
            calibration.learn(seen, guessed == token)
        state.pending_guesses = {}

    def _check_features(self, request: DraftRequest) -> None:
        counts = [update.rows for update in request.updates]
        if min(counts, default=0) < 0:
            raise ValueError("an update has a negative number of rows")
        width = self._contexts.feature_width if self._contexts else 0
        if width and (any(counts) or request.features is not None):
            shape = None if (rows := request.features) is None else rows.shape
            if rows is not None and not rows.is_floating_point():
                width = Q8_0.row_bytes(width)
            if shape != (sum(counts), width):
                raise ValueError("the features are not those of the updates")

    def _check_tokens(self, tokens: list[int]) -> None:
        limit = (self._contexts.vocab_size if self._contexts else None) or MAX_TOKEN
        if tokens and not 0 <= min(tokens) <= max(tokens) < limit:
            raise ValueError("a token is outside the vocabulary")

    def _check(self, update: Update) -> None:
        self._check_tokens(update.tokens + update.prediction)
        if (ask := update.ask) and not (
            0 < ask.budget <= MAX_BUDGET
            and ask.max_depth > 0
            and ask.expected >= 0
            and len(ask.prices) <= ask.budget
            and all(0 <= number < 1e30 for number in (ask.temperature, ask.rate, *ask.prices))
        ):
            raise ValueError("an ask is out of range")

    def _release(self, state: _State | None) -> None:
        if state and self._contexts:
            self._contexts.release(state.context)

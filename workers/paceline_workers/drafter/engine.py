"""The drafter engine: apply the targets' updates, and answer each ask with a tree."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from paceline_workers.drafter.block import BlockDrafter
from paceline_workers.drafter.calibration import Calibration, Evidence, evidence
from paceline_workers.drafter.context import Context
from paceline_workers.drafter.device import DeviceDrafter
from paceline_workers.drafter.lookup import MAX_TOKEN, Lookup, with_prediction
from paceline_workers.drafter.ranking import Guesser, Wanted
from paceline_workers.drafter.tree import NO_GUESSES, Guesses, Path, grow_tree
from paceline_workers.link.messages import Ask, Draft, DraftReply, DraftRequest, Update
from paceline_workers.prediction import Prediction
from paceline_workers.prefixes import PAGE_TOKENS, PrefixKeys
from paceline_workers.requests import MAX_BUDGET

# A guess from the text with this chance outweighs any of the block's, so a chain needs no block.
_SURE = 0.7


@dataclass(eq=False)
class _State:
    context: Context
    prediction: Prediction | None
    tokens: Lookup = field(default_factory=Lookup)
    bets: dict[Path, tuple[Calibration, Evidence, int]] = field(default_factory=dict)
    """The last tree's best guess after each path, until the next tokens settle it."""


class Accepted(NamedTuple):
    """A sound message whose tokens have been taken in."""

    request: DraftRequest
    additions: list[tuple[Context, int]]
    asks: dict[str, tuple[_State, Ask]]
    reused: dict[str, int]


class DrafterEngine:
    """Serves any number of targets. All that it holds, they can send again."""

    def __init__(self, blocks: BlockDrafter | None, lookup: bool) -> None:
        self.blocks = blocks
        self.busy_seconds = 0.0
        self._lookup = lookup
        self._targets: dict[Hashable, dict[str, _State]] = {}
        self._greedy, self._sampled = Calibration(), Calibration()

    @property
    def requests(self) -> int:
        return sum(map(len, list(self._targets.values())))

    def accept(self, target: Hashable, request: DraftRequest) -> Accepted:
        """Raises ValueError for a message that could harm others in its batch."""
        states, accepted = self._targets.setdefault(target, {}), Accepted(request, [], {}, {})
        for request_id in request.released:
            self._release(states.pop(request_id, None))
        if len({update.request_id for update in request.updates}) < len(request.updates):
            raise ValueError("a request has two updates")
        self._check_features(request)
        for update in request.updates:
            self._check(update)
            if update.request_id not in states:
                states[update.request_id] = _State(
                    Context(keys=PrefixKeys(update.cache_salt)),
                    Prediction(update.prediction) if update.prediction else None,
                )
            state = states[update.request_id]
            self._settle(state, update.tokens)
            state.tokens.extend(update.tokens)
            if state.prediction:
                state.prediction.extend(update.tokens[update.prompt_length :])
            if update.ask:
                if not state.tokens:
                    raise ValueError("an ask has no anchor")
                accepted.asks[update.request_id] = state, update.ask
            if self.blocks:
                context = state.context
                if len(state.tokens) >= context.keys.covered + PAGE_TOKENS:
                    context.keys.cover(state.tokens.tokens(context.keys.covered))
                if update.reuse:
                    reused = self.blocks.contexts.reuse(context, update.reuse)
                    accepted.reused[update.request_id] = reused
                accepted.additions.append((context, update.rows))
        return accepted

    @torch.inference_mode()
    def answer(self, messages: Sequence[Accepted]) -> list[DraftReply]:
        """One pass over the blocks serves them all."""
        began, asks = time.perf_counter(), dict(each for m in messages for each in m.asks.values())
        drafts: dict[_State, Draft] = {}
        guessers: dict[_State, Guesser] = {}
        if blocks := self.blocks:
            blocks.contexts.extend(
                [each for message in messages for each in message.additions],
                [rows for message in messages if (rows := message.request.features) is not None],
            )
            wanted = {
                state: Wanted(state.context, state.tokens.tokens(-1)[0], ask)
                for state, ask in asks.items()
                if state.context.whole
            }
            futures, trees = messages[0].request.futures, any(a.branching for a in asks.values())
            if futures and not trees and isinstance(blocks, DeviceDrafter):
                wanted = {s: each for s, each in wanted.items() if not self._is_sure(s, each.ask)}
                drafts.update(
                    zip(wanted, blocks.hand_over([*wanted.values()], futures), strict=True)
                )
            elif wanted:
                guessers.update(zip(wanted, blocks.run([*wanted.values()]), strict=True))
        for state, ask in asks.items():
            if state not in drafts:
                drafts[state] = self._draft(state, guessers.get(state), ask)
        seconds = time.perf_counter() - began
        self.busy_seconds += seconds
        return [
            DraftReply(
                m.request.round,
                {key: drafts[s] for key, (s, _) in m.asks.items()},
                m.reused,
                seconds,
            )
            for m in messages
        ]

    def forget(self, target: Hashable) -> None:
        for state in self._targets.pop(target, {}).values():
            self._release(state)

    def _draft(self, state: _State, guesser: Guesser | None, ask: Ask) -> Draft:
        calibration = self._sampled if ask.temperature else self._greedy

        def guesses(path: Path, min_chance: float) -> Guesses:
            confidence = guesser.confidence(path) if guesser and ask.prices else None
            hopeful = guesser and (confidence or 1) >= min_chance
            learned = guesser.guesses(path) if guesser and hopeful else NO_GUESSES
            found = self._with_text(state, path, ask, learned)
            if not (
                ask.prices and found.tokens
            ):  # Only prices make more of a chance than its rank.
                return found
            seen = evidence(found, confidence)
            state.bets[path] = calibration, seen, found.tokens[0]
            return calibration.apply(found, seen)

        return grow_tree(guesses, ask)

    def _with_text(self, state: _State, path: Path, ask: Ask, found: Guesses) -> Guesses:
        """Adds the guesses of lookup and of the request's prediction."""
        if self._lookup:
            found = state.tokens.guesses(path, ask.temperature, found)
        return with_prediction(found, state.prediction.after(path)) if state.prediction else found

    def _is_sure(self, state: _State, ask: Ask) -> bool:
        return max(self._with_text(state, (), ask, NO_GUESSES).chances, default=0) >= _SURE

    def _settle(self, state: _State, tokens: list[int]) -> None:
        for depth, token in enumerate(tokens):
            if not (bet := state.bets.get(tuple(tokens[:depth]))):
                break
            calibration, seen, guessed = bet
            calibration.learn(seen, guessed == token)
        state.bets = {}

    def _check_features(self, request: DraftRequest) -> None:
        counts = [update.rows for update in request.updates]
        if self.blocks and (any(counts) or request.features is not None):
            shape = None if request.features is None else request.features.shape
            if shape != (sum(counts), self.blocks.contexts.feature_width) or min(counts) < 0:
                raise ValueError("the features are not those of the updates")

    def _check(self, update: Update) -> None:
        limit = (self.blocks.model.config.vocab_size if self.blocks else None) or MAX_TOKEN
        if (tokens := update.tokens + update.prediction) and not 0 <= min(tokens) <= max(
            tokens
        ) < limit:
            raise ValueError("a token is outside the vocabulary")
        if (ask := update.ask) and not (
            0 < ask.budget <= MAX_BUDGET
            and ask.max_depth > 0
            and ask.expected >= 0
            and len(ask.prices) <= ask.budget
            and all(0 <= number < 1e30 for number in (ask.temperature, *ask.prices))
        ):
            raise ValueError("an ask is out of range")

    def _release(self, state: _State | None) -> None:
        if state and self.blocks:
            self.blocks.contexts.release(state.context)

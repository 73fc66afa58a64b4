"""The drafter engine: apply the targets' updates, and answer each ask with a tree."""

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from paceline_workers.drafter.block import BlockDrafter, Context, Guesser
from paceline_workers.drafter.calibration import Calibration, Evidence, evidence
from paceline_workers.drafter.lookup import MAX_TOKEN, Lookup, with_prediction
from paceline_workers.drafter.tree import Guess, Path, grow_tree
from paceline_workers.link.features import from_bytes
from paceline_workers.link.messages import Ask, Draft, DraftReply, DraftRequest, Update
from paceline_workers.prediction import Prediction
from paceline_workers.prefixes import PrefixKeys
from paceline_workers.requests import MAX_BUDGET


@dataclass
class _State:
    context: Context
    prediction: Prediction | None
    tokens: Lookup = field(default_factory=Lookup)
    bets: dict[Path, tuple[Calibration, Evidence, int]] = field(default_factory=dict)
    """The last tree's best guess after each path, until the next tokens settle it."""


class Accepted(NamedTuple):
    """A sound message whose tokens have been taken in."""

    round: int
    features: list[tuple[Context, Tensor]]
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
        states, accepted = self._targets.setdefault(target, {}), Accepted(request.round, [], {}, {})
        for request_id in request.released:
            self._release(states.pop(request_id, None))
        if len({update.request_id for update in request.updates}) < len(request.updates):
            raise ValueError("a request has two updates")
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
                state.context.keys.cover(state.tokens.tokens(state.context.keys.covered))
                if update.reuse:
                    accepted.reused[update.request_id] = self.blocks.reuse(
                        state.context, update.reuse
                    )
                features = from_bytes(
                    update.features, request.feature_type, self.blocks.feature_width
                )
                accepted.features.append((state.context, features))
        return accepted

    @torch.inference_mode()
    def answer(self, messages: Sequence[Accepted]) -> list[DraftReply]:
        """One pass of the model serves them all."""
        began, guessers = time.perf_counter(), {}
        if self.blocks:
            self.blocks.extend([each for message in messages for each in message.features])
            asks = (each for message in messages for each in message.asks.values())
            ready = [(s.context, s.tokens.tokens(-1)[0], ask) for s, ask in asks if s.context.whole]
            if ready:
                guessers = dict(
                    zip((each[0] for each in ready), self.blocks.run(ready), strict=True)
                )
        drafts = [
            {
                name: self._draft(s, guessers.get(s.context), ask)
                for name, (s, ask) in message.asks.items()
            }
            for message in messages
        ]
        seconds = time.perf_counter() - began
        self.busy_seconds += seconds
        return [
            DraftReply(m.round, each, m.reused, seconds)
            for m, each in zip(messages, drafts, strict=True)
        ]

    def forget(self, target: Hashable) -> None:
        for state in self._targets.pop(target, {}).values():
            self._release(state)

    def _draft(self, state: _State, guesser: Guesser | None, ask: Ask) -> Draft:
        calibration = self._sampled if ask.temperature else self._greedy

        def guesses(path: Path, min_chance: float) -> Sequence[Guess]:
            found: Sequence[Guess] = guesser(path, min_chance) if guesser else []
            if self._lookup:
                found = state.tokens.guesses(path, ask.temperature, found)
            if state.prediction:
                found = with_prediction(found, state.prediction.after(path))
            if not (ask.prices and found):  # Only prices make more of a chance than its rank.
                return found
            seen = evidence(found, guesser.confidence(path) if guesser else None)
            state.bets[path] = calibration, seen, found[0].token
            return calibration.apply(found[: ask.budget], seen)

        return grow_tree(guesses, ask)

    def _settle(self, state: _State, tokens: list[int]) -> None:
        for depth, token in enumerate(tokens):
            if not (bet := state.bets.get(tuple(tokens[:depth]))):
                break
            calibration, seen, guessed = bet
            calibration.learn(seen, guessed == token)
        state.bets = {}

    def _check(self, update: Update) -> None:
        limit = (self.blocks.model.config.vocab_size if self.blocks else None) or MAX_TOKEN
        if (tokens := update.tokens + update.prediction) and not 0 <= min(tokens) <= max(
            tokens
        ) < limit:
            raise ValueError("a token is outside the vocabulary")
        if (ask := update.ask) and not (
            0 < ask.budget <= MAX_BUDGET
            and ask.max_depth > 0
            and len(ask.prices) <= ask.budget
            and all(0 <= number < 1e30 for number in (ask.temperature, *ask.prices))
        ):
            raise ValueError("an ask is out of range")

    def _release(self, state: _State | None) -> None:
        if state and self.blocks:
            self.blocks.release(state.context)

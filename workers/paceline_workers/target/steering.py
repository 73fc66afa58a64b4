"""The rules that make a token depend on those before it. A node sees its own ancestors only."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from paceline_kernels.layout import Segment
from paceline_workers.requests import Request
from paceline_workers.target.adjustments import Adjustment
from paceline_workers.target.grammar import Grammar, Path


class Steering:
    """A function of the output so far, so a resumed request reaches the same state."""

    def __init__(self, request: Request, vocab_size: int, grammar: Grammar | None = None) -> None:
        self.grammar, self._request, self._vocab_size = grammar, request, vocab_size
        self._counts, self._length = Counter[int](), 0
        repeats = request.sampling.repetition_penalty != 1
        self._prompt = np.unique(np.array(request.prompt, np.int64)) if repeats else None
        self.extend(request.output)

    def extend(self, tokens: Sequence[int]) -> None:
        self._counts.update(tokens)
        self._length += len(tokens)
        if self.grammar:
            self.grammar.extend([t for t in tokens if t not in self._request.stop_token_ids])

    def applies(self, depth: int) -> bool:
        """Whether any rule may bear on a tree of this depth."""
        request, limit = self._request, self._request.reasoning_limit
        due = limit and self._length + depth >= limit.tokens and limit.closer not in self._counts
        early = self._length < request.min_tokens
        return bool(self.grammar or request.sampling.penalises or early or due)

    def after(self, path: Path) -> Adjustment:
        allowed = self._allowed(path)
        if not self._request.sampling.penalises:
            return Adjustment(allowed)
        counts = self._counts.copy()
        counts.update(path)
        generated, times = (np.fromiter(each, np.int64) for each in (counts, counts.values()))
        seen = generated[:0] if self._prompt is None else np.concatenate([self._prompt, generated])
        return Adjustment(allowed, seen, generated, times)

    def _allowed(self, path: Path) -> bytearray | None:
        request, length = self._request, self._length + len(path)
        allowed = self.grammar.allowed(path) if self.grammar else None
        if (limit := request.reasoning_limit) and length >= limit.tokens:
            opened, closed = (t in self._counts or t in path for t in (limit.opener, limit.closer))
            if (opened or limit.opener is None) and not closed:
                only = bytearray(self._vocab_size)
                only[limit.closer] = 1
                if allowed is None or allowed[limit.closer]:  # Not in the middle of a character.
                    return only
        if length < request.min_tokens:
            others = bytearray(allowed or b"\1" * self._vocab_size)
            for token in request.stop_token_ids:
                others[token] = 0
            if others.count(0) < len(others):  # A grammar that is complete still ends.
                return others
        return allowed


@dataclass(frozen=True)
class TreeAdjustments(Mapping[int, Adjustment]):
    """By row. Each is worked out when it is asked for, so a walk pays only for its own path."""

    steering: Steering
    tokens: Sequence[int]
    segment: Segment

    def __getitem__(self, row: int) -> Adjustment:
        return self.steering.after(tuple(self.tokens[at] for at in self.segment.path_to(row)[1:]))

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.tokens)

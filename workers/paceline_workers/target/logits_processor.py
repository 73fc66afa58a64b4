"""The rules that make a token depend on those before it. A node sees its own ancestors only."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from paceline_kernels.layout import Segment
from paceline_kernels.rules import ENTRY, Entries, Mask, mask_words
from paceline_workers.requests import Request
from paceline_workers.target.grammar import Grammar, Path


class _BadWords:
    """A word's last token is ruled out wherever its others have just been written."""

    def __init__(self, words: Sequence[Path]) -> None:
        self._endings: dict[Path, set[int]] = {}
        for *start, last in words:
            self._endings.setdefault(tuple(start), set()).add(last)
        self._always = sum(1 << token for token in self._endings.pop((), ()))
        self._lengths = set(map(len, self._endings))
        self._recent: Path = ()

    def extend(self, tokens: Sequence[int]) -> None:
        self._recent = (*self._recent, *tokens)[-max(self._lengths, default=1) :]

    def after(self, path: Path) -> int:
        """With a bit for each token."""
        recent = self._recent + path
        due = {token for n in self._lengths for token in self._endings.get(recent[-n:], ())}
        return self._always | sum(1 << token for token in due)


class LogitsProcessor:
    """A function of the output so far, so a resumed request reaches the same state."""

    def __init__(self, request: Request, vocab_size: int, grammar: Grammar | None = None) -> None:
        self.grammar, self._request, self._vocab_size = grammar, request, vocab_size
        self._generated, self._length = set[int](), 0
        sampling, bias = request.sampling, request.sampling.logit_bias
        prompted = set(request.prompt if sampling.repetition_penalty != 1 else ())
        listed = [(token, bias.get(token, 0), 0, token in prompted) for token in {*bias, *prompted}]
        self._places = {entry[0]: place for place, entry in enumerate(listed)}
        self._penalises = sampling.penalises
        self._entries = np.zeros(len(listed) + self._penalises * request.max_tokens, ENTRY)
        self._entries[: len(listed)] = listed
        self._bad_words = _BadWords(request.bad_words) if request.bad_words else None
        self.extend(request.output)

    @property
    def entries(self) -> Entries:
        """The tokens that have a bias, or that a penalty bears on."""
        return self._entries[: len(self._places)]

    def extend(self, tokens: Sequence[int]) -> None:
        self._generated.update(tokens)
        self._length += len(tokens)
        for token in tokens if self._penalises else ():
            entry = self._entries[self._places.setdefault(token, len(self._places))]
            entry["token"], entry["count"] = token, entry["count"] + 1
        if self._bad_words:
            self._bad_words.extend(tokens)
        if self.grammar:
            self.grammar.extend([t for t in tokens if t not in self._request.stop_token_ids])

    def masks(self, depth: int) -> bool:
        """Whether tokens may be ruled out in a tree of this depth."""
        request, limit = self._request, self._request.reasoning_limit
        due = limit and self._length + depth >= limit.tokens and limit.closer not in self._generated
        return bool(self.grammar or self._bad_words or self._length < request.min_tokens or due)

    def mask_after(self, path: Path) -> Mask | None:
        """Worked out on integers with a bit for each token."""
        request, length = self._request, self._length + len(path)
        mask = self.grammar.allowed(path) if self.grammar else None
        limit = request.reasoning_limit
        banned = self._bad_words.after(path) if self._bad_words else 0
        if length >= request.min_tokens and not (banned or (limit and length >= limit.tokens)):
            return mask
        allowed = int.from_bytes(mask, "little") if mask else (1 << self._vocab_size) - 1
        if limit and length >= limit.tokens:
            opened, closed = (t in self._generated or t in path for t in limit[1:])
            if (opened or limit.opener is None) and not closed:  # Not in the middle of a character.
                allowed = allowed & 1 << limit.closer or allowed
        if length < request.min_tokens:  # A grammar that is complete still ends.
            allowed = allowed & ~sum(1 << token for token in request.stop_token_ids) or allowed
        allowed = allowed & ~banned or allowed
        return allowed.to_bytes(4 * mask_words(self._vocab_size), "little")


@dataclass(frozen=True)
class TreeMasks(Mapping[int, Mask | None]):
    """By row. Each is worked out when it is asked for, so a walk pays only for its own path."""

    logits_processor: LogitsProcessor
    tokens: Sequence[int]
    segment: Segment

    def __getitem__(self, row: int) -> Mask | None:
        path = tuple(self.tokens[at] for at in self.segment.path_to(row)[1:])
        return self.logits_processor.mask_after(path)

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.tokens)

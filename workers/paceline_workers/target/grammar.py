"""A request's place in its grammar, and what that allows after any path of drafts."""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from operator import eq
from typing import TYPE_CHECKING

from paceline_kernels.rules import Mask, mask_words
from paceline_workers.link.messages import Draft

if TYPE_CHECKING:
    from llguidance import LLMatcher

Path = tuple[int, ...]

MAX_MASK_SECONDS = 1.0


class Grammar:
    """One matcher goes up and down the tree, since a copy of it would cost more than a round."""

    def __init__(self, matcher: "LLMatcher", vocab_size: int) -> None:
        self._matcher, self._vocab_size = matcher, vocab_size
        self._at: Path = ()
        self.seconds = 0.0
        """Of CPU time that it has taken, until someone resets this."""
        self._too_slow = False

    @property
    def error(self) -> str | None:
        if self._too_slow:
            return f"one token takes over {MAX_MASK_SECONDS:g} s"
        return self._matcher.get_error().partition("\n")[0] or None

    def extend(self, tokens: Sequence[int]) -> None:
        with self._timed():
            self._go(tuple(tokens))
        self._at = ()

    def allowed(self, path: Path) -> Mask:
        before = self.seconds
        with self._timed():
            mask = self._go(path).compute_bitmask()
        self._too_slow |= self.seconds - before > MAX_MASK_SECONDS
        return mask[: 4 * mask_words(self._vocab_size)]

    def shape(self, draft: Draft, budget: int, max_depth: int, ends: Collection[int]) -> Draft:
        """The draft without what the grammar forbids, and with the text that it forces."""
        nodes: dict[Path, int] = {}
        settled: set[Path] = set()  # Those with a forced child, which leaves room for no other.

        def add(path: Path) -> None:
            forced = self._go(path).compute_ff_tokens()
            for count in range(len(forced) + 1):
                longer = (*path, *forced[:count])
                if len(nodes) > budget or len(longer) > max_depth:
                    return
                nodes[longer] = len(nodes)
                if count < len(forced):
                    settled.add(longer)

        paths: list[Path] = [()]
        with self._timed():
            add(())
            for token, parent in zip(draft.tokens, draft.parents[1:], strict=True):
                paths.append((*(above := paths[parent]), token))
                is_open = above in nodes and above not in settled and paths[-1] not in nodes
                if is_open and token not in ends and self._go(above).validate_tokens([token]):
                    add(paths[-1])
        drafted = list(nodes)[1:]
        return Draft([path[-1] for path in drafted], [-1, *(nodes[path[:-1]] for path in drafted)])

    @contextmanager
    def _timed(self) -> Iterator[None]:
        began = time.thread_time()
        yield
        self.seconds += time.thread_time() - began

    def _go(self, path: Path) -> "LLMatcher":
        shared = sum(takewhile(bool, map(eq, self._at, path)))
        if shared < len(self._at):
            self._matcher.rollback(len(self._at) - shared)
        if shared < len(path):
            self._matcher.consume_tokens(list(path[shared:]))
        self._at = path
        return self._matcher

"""Guesses from the replies that earlier requests with the same `cache_salt` were given."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence

from paceline_workers.drafter.guesses import Guesses, Path, Source, Text, ranked

MAX_MATCH = 16
_ORDERS = (2, 6)  # Each position is indexed by this many tokens before it.
_MAX_CANDIDATES = 12  # For each order.
_GAP = 2**32 - 1  # No token. It stands between replies, so that no match runs into another.


class ReplyStore(Source):
    """The latest replies in a ring, with hash chains into it, as in LZ77.

    Nothing is allocated for a reply or a salt, so its size never changes. A chain may lead to
    another salt's position, or to an overwritten one: only the ring says what is really there.
    """

    def __init__(self, capacity: int = 2**20) -> None:
        self._size = size = MAX_MATCH + capacity
        self._tokens = array("I", [_GAP]) * size
        self._owners = array("Q", [0]) * size
        self._chains = [(n, array("I", [0]) * size, array("I", [0]) * size) for n in _ORDERS]
        """An order, the latest position with each hash, and each position's one before."""
        self._gap = MAX_MATCH
        """Where the latest reply ends."""

    def start(self, text: Text) -> "EarlierReplies":
        return EarlierReplies(self, text)

    def remember(self, reply: Sequence[int], cache_salt: str) -> None:
        owner, at, before = owner_of(cache_salt), self._gap, [_GAP]
        for token in (*reply, _GAP):
            at = at + 1 if at + 1 < self._size else MAX_MATCH
            self._tokens[at], self._owners[at] = token, 0 if token == _GAP else owner
            for order, latest, earlier in self._chains:
                bucket = hash((owner, *before[-order:])) % self._size
                earlier[at], latest[bucket] = latest[bucket], at
            before.append(token)
        self._gap = at

    def matches(self, owner: int, before: Sequence[int]) -> Iterator[tuple[int, int]]:
        """Tokens that followed a suffix of the `MAX_MATCH` tokens given, each with its length."""
        tokens, wanted = self._tokens, _as_number(array("I", before))
        for at in {*self._candidates(owner, before)}:
            differing = _as_number(tokens[at - MAX_MATCH : at]) ^ wanted
            if length := MAX_MATCH - (differing.bit_length() + 31) // 32:
                yield tokens[at], length

    def _candidates(self, owner: int, before: Sequence[int]) -> Iterator[int]:
        for order, latest, earlier in self._chains:
            at = latest[hash((owner, *before[-order:])) % self._size]
            for _ in range(_MAX_CANDIDATES):
                if not at:
                    break
                if self._owners[at] == owner:
                    yield at
                at = earlier[at]


class EarlierReplies:
    def __init__(self, store: ReplyStore, text: Text) -> None:
        self._store, self._text, self._owner = store, text, owner_of(text.cache_salt)

    def guesses(self, path: Path, temperature: float, found: Guesses) -> Guesses:
        """Each match is a vote for the token after it, which counts for more if it is long."""
        tokens = self._text.tokens
        reply = tokens[max(self._text.prompt_length, len(tokens) - MAX_MATCH) :]
        before = [*[0] * MAX_MATCH, _GAP, *reply, *path][-MAX_MATCH:]
        weights, total = dict(zip(*found, strict=True)), 1.0
        for token, length in self._store.matches(self._owner, before):
            vote = 0.02 * length**2
            weights[token] = weights.get(token, 0) + vote
            total += vote
        return ranked(weights, total)


def owner_of(cache_salt: str) -> int:
    digest = hashlib.blake2b(cache_salt.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest)


def _as_number(tokens: "array[int]") -> int:
    """The last token is the most significant, so two numbers differ first where a match ends."""
    return int.from_bytes(tokens, "little")

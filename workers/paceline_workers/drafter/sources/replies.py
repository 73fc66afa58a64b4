"""Guesses from the replies that earlier requests with the same `cache_salt` were given."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence

from paceline_workers.drafter.guesses import Guesses, Path, Source, Text, ranked

_ORDERS = (1, 3, 8)  # Each position is indexed by so many tokens before it.
_MAX_CANDIDATES = 8  # For each order. Bounds the time of a guess.
_GAP = 2**32 - 1  # No token. It stands between replies, so that no match runs into another.


class ReplyStore(Source):
    """The latest replies in a ring, with hash chains into it, as in LZ77.

    Nothing is allocated for a reply or a salt, so its size never changes. A chain may lead to
    another salt's position, or to an overwritten one: only the ring says what is really there.
    """

    def __init__(self, capacity: int = 2**20, longest: int = 16) -> None:
        """It holds `capacity` tokens, and compares the `longest` before each."""
        self._longest, self._size = longest, longest + capacity
        self._tokens = array("I", [_GAP]) * self._size
        self._owners = array("Q", [0]) * self._size
        links = array("I", [0]) * self._size
        self._chains = [(min(order, longest), links[:], links[:]) for order in _ORDERS]
        """An order, the latest position with each hash, and each position's one before."""
        self._end = longest - 1

    def start(self, text: Text) -> "EarlierReplies":
        return EarlierReplies(self, text)

    def remember(self, reply: Sequence[int], cache_salt: str) -> None:
        owner, at, before = owner_of(cache_salt), self._end, [_GAP] * self._longest
        for token in (*reply, _GAP):
            at = at + 1 if at + 1 < self._size else self._longest
            self._tokens[at], self._owners[at] = token, owner
            for order, latest, earlier in self._chains:
                bucket = hash((owner, *before[-order:])) % self._size
                earlier[at], latest[bucket] = latest[bucket], at
            before.append(token)
        self._end = at

    def matches(self, owner: int, text: Text, path: Path) -> Iterator[tuple[int, int]]:
        """Tokens that followed a suffix of the reply and path, each with that suffix's length."""
        tokens, longest = self._tokens, self._longest
        reply = text.tokens[max(text.prompt_length, len(text.tokens) - longest) :]
        before = [*[_GAP] * longest, *reply, *path][-longest:]
        # The last token is the most significant, so two numbers first differ where a match ends.
        wanted = int.from_bytes(array("I", before), "little")
        for at in set(self._candidates(owner, before)):
            differing = int.from_bytes(tokens[at - longest : at], "little") ^ wanted
            if length := longest - (differing.bit_length() + 31) // 32:
                yield tokens[at], length

    def _candidates(self, owner: int, before: list[int]) -> Iterator[int]:
        for order, latest, earlier in self._chains:
            at = latest[hash((owner, *before[-order:])) % self._size]
            for _ in range(_MAX_CANDIDATES):
                if not at:
                    break
                if self._owners[at] == owner and self._tokens[at] != _GAP:
                    yield at
                at = earlier[at]


class EarlierReplies:
    def __init__(self, store: ReplyStore, text: Text) -> None:
        self._store, self._text, self._owner = store, text, owner_of(text.cache_salt)

    def guesses(self, path: Path, temperature: float, found: Guesses) -> Guesses:
        """Each match is a vote for the token after it, and a long one counts for more.

        The constants are a maximum-likelihood fit, after lookup, to SmolLM2-135M's answers to the
        fitting templates of `tools/agent_traffic.py`. The temperature made no difference.
        """
        votes: dict[int, float] = {}
        for token, length in self._store.matches(self._owner, self._text, path):
            votes[token] = votes.get(token, 0) + length**1.4
        if not votes:
            return found
        weights, total = dict(zip(*found, strict=True)), 1.0
        for token, vote in votes.items():
            strength = 0.032 * vote**1.4
            weights[token] = weights.get(token, 0) + strength
            total += strength
        return ranked(weights, total)


def owner_of(cache_salt: str) -> int:
    digest = hashlib.blake2b(cache_salt.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest)

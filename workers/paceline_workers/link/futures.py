"""Drafts that go from a drafter to a target on the same device, before the host has seen them."""

import torch
from torch import Tensor

from paceline_kernels.transfers import Download

_SIZE = 2**16


class FutureTokens:
    """Ids past the vocabulary stand for tokens in a ring on the device.

    A draft that waits until the ring has gone round becomes a poor guess, and no worse.
    """

    def __init__(self, vocab_size: int, device: torch.device) -> None:
        self.ids = range(vocab_size, vocab_size + _SIZE)
        self._table = torch.arange(self.ids.stop, dtype=torch.int32, device=device) % vocab_size
        self._next, self._known = 0, [0] * _SIZE
        self._downloads: list[tuple[int, Download]] = []

    def put(self, tokens: Tensor) -> range:
        """Ids for a flat tensor of tokens that may not have been computed yet."""
        count = tokens.shape[0]
        first = self._next if self._next + count <= _SIZE else 0
        ids, self._next = self.ids[first : first + count], first + count
        self._downloads.append((first, Download(self._table[ids.start : ids.stop].copy_(tokens))))
        return ids

    def fill(self, ids: Tensor) -> Tensor:
        """On the device: the tokens that ids of either kind stand for."""
        return self._table.index_select(0, ids)

    def resolve(self, ids: list[int]) -> list[int]:
        """The same on the host, which waits for the drafter."""
        while self._downloads:
            first, download = self._downloads.pop(0)
            tokens = download.result().tolist()
            self._known[first : first + len(tokens)] = tokens
        start = self.ids.start
        return [each if each < start else self._known[each - start] for each in ids]

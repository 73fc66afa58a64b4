"""How the token after each row is chosen, as data that a graph can take.

One int32 tensor holds a record for every row, and then the masks and the entries that records
point to. A record is a noise key, a `Rule`, and the place of the row's mask or 0.
"""

import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from paceline_kernels.transfers import words

ENTRY = np.dtype([("token", "i4"), ("bias", "f4"), ("count", "i4"), ("prompted", "i4")])
"""A token that has a bias, or has been generated `count` times, or is in the prompt."""
Entries = NDArray[np.void]
NO_ENTRIES: Entries = np.empty(0, ENTRY)

Mask = bytes
"""A bit for each token that is allowed, the lowest first, in whole 32-bit words."""


class Rule(NamedTuple):
    temperature: float = 0.0
    top_k: int = 0
    """0 is no limit."""
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0

    @property
    def penalises(self) -> bool:
        return self[4:] != (1, 0, 0)


class Record(NamedTuple):
    key: int
    rule: Rule
    root: int
    """The row's ancestors below this row count as generated too."""
    entries: Entries
    mask: Mask | None


# After the rule: the root, and the place and the number of the entries.
_KEY, _SHARED, _PLACE = struct.Struct("<Q"), struct.Struct("<fi5f3i"), struct.Struct("<i")
RECORD_WORDS = (_KEY.size + _SHARED.size + _PLACE.size) // 4
_GREEDY = _KEY.pack(0) + _SHARED.pack(*Rule(), 0, 0, 0) + _PLACE.pack(0)


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


class RuleWriter:
    """Rows start as greedy."""

    def __init__(self, rows: int) -> None:
        self._data = bytearray(_GREEDY * rows)

    def write(
        self,
        root: int,
        rule: Rule,
        keys: Sequence[int],
        entries: Entries = NO_ENTRIES,
        masks: Sequence[Mask | None] = (),
    ) -> None:
        """For the rows from `root` on, one for each key."""
        shared = _SHARED.pack(*rule, root, self._append(entries.tobytes()), len(entries))
        places = [self._append(mask) for mask in masks] or [0] * len(keys)
        records = b"".join(
            [
                _KEY.pack(key) + shared + _PLACE.pack(at)
                for key, at in zip(keys, places, strict=True)
            ]
        )
        self._data[root * len(_GREEDY) : root * len(_GREEDY) + len(records)] = records

    def packed(self) -> Tensor:
        return words(self._data)

    def _append(self, data: bytes | None) -> int:
        place = len(self._data) // 4 if data else 0
        self._data += data or b""
        return place


def read_record(packed: Tensor, row: int, vocab_size: int) -> Record:
    data, start = packed.cpu().numpy().data.cast("B"), row * len(_GREEDY)
    (key,) = _KEY.unpack_from(data, start)
    *rule, root, first, count = _SHARED.unpack_from(data, start + _KEY.size)
    (place,) = _PLACE.unpack_from(data, start + _KEY.size + _SHARED.size)
    mask = bytes(data[4 * place :][: 4 * mask_words(vocab_size)]) if place else None
    return Record(key, Rule(*rule), root, np.frombuffer(data, ENTRY, count, 4 * first), mask)

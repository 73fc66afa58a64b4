"""Gumbel noise as a pure function of seed, choice, position and token id.

Sampling is the argmax of logits plus this noise. It keeps no state, so a seed gives the same text
however its positions are grouped into rounds and batches, and a drafter can know the noise too.
"""

import hashlib
import struct
from collections.abc import Iterable
from functools import lru_cache

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF
_ROW = struct.Struct("<Qf")
NOISE_WORDS = _ROW.size // 4


@lru_cache(2**14)  # A position is drafted and verified in several rounds.
def noise_key(seed: int, position: int, choice: int = 0) -> int:
    """The 64 bits that fix all the noise for one position of one completion."""
    counter = struct.pack("<QII", seed % 2**64, choice, position)
    return int.from_bytes(hashlib.blake2b(counter, digest_size=8).digest(), "little")


def pack_noise(keys: Iterable[int], scale: float) -> bytes:
    """A key and a scale for each row. Operators take these bits as int32 [rows, NOISE_WORDS]."""
    return b"".join([_ROW.pack(key, scale) for key in keys])


def unpack_noise(packed: Tensor) -> list[tuple[int, float]]:
    return list(_ROW.iter_unpack(packed.cpu().numpy().tobytes()))


def _scramble(x: Tensor) -> Tensor:
    """A 32-bit mixer in int64 arithmetic; both factors are below 2**31, so nothing overflows."""
    x = (x ^ x >> 16) * 0x21F0AAAD & _WORD
    x = (x ^ x >> 15) * 0x735A2D97 & _WORD
    return x ^ x >> 15


def gumbel(key: int, token_ids: Tensor) -> Tensor:
    """Float32 standard Gumbel noise, one value for each token id."""
    bits = _scramble(_scramble(token_ids.long() ^ (key & _WORD)) ^ (key >> 32))
    uniform = ((bits >> 9).float() + 0.5) * 2.0**-23
    return -torch.log(-torch.log(uniform))

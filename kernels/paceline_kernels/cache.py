"""Paged keys and values for all the layers of a model, as floats or in 8 bits."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from paceline_kernels.layout import PAGE_SIZE

INT8, FP8 = torch.int8, torch.uint8
"""FP8 is E4M3, held as plain bytes because Triton lacks that type on cards before Ada."""
EIGHT_BITS = {"int8": INT8, "fp8": FP8}


@dataclass(frozen=True)
class KVCache:
    """Keys and values are [layers, pages, kv_heads, PAGE_SIZE, head_dim], in a back end's strides.

    They start uninitialised, so that memory is only committed as pages come into use.
    """

    keys: Tensor
    values: Tensor
    scales: Tensor | None = None
    """In 8 bits, [layers, pages, kv_heads, PAGE_SIZE, 2] in float32: a key's, then its value's.

    No slot shares a scale with another, so how it is rounded does not depend on what came with it.
    """

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (self.keys, self.values, self.scales) if each is not None]

    def move(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        """Copy slots in every layer. All are read before any is written."""
        slots = torch.tensor([sources, destinations], device=self.keys.device)
        (from_page, to_page), (from_row, to_row) = slots // PAGE_SIZE, slots % PAGE_SIZE
        for each in self.tensors:
            each[:, to_page, :, to_row] = each[:, from_page, :, from_row]


def head_bytes(head_dim: int, itemsize: int) -> int:
    """Of one key or one value, with any scale."""
    return head_dim * itemsize + (4 if itemsize == 1 else 0)


def encode(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The codes of heads [..., head_dim], and scales [...] that give each its largest code."""
    scales = x.abs().amax(-1).float().clamp(min=1e-20) / (127 if dtype == INT8 else 448)
    scaled = x / scales[..., None]
    codes = scaled.round().to(INT8) if dtype == INT8 else scaled.to(torch.float8_e4m3fn).view(FP8)
    return codes, scales


def decode(codes: Tensor, scales: Tensor) -> Tensor:
    values = codes if codes.dtype == INT8 else codes.view(torch.float8_e4m3fn)
    return values.float() * scales[..., None]

"""Paged keys and values for all the layers of a model."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from paceline_kernels.layout import PAGE_SIZE


@dataclass(frozen=True)
class KVCache:
    """Both tensors are [layers, pages, kv_heads, PAGE_SIZE, head_dim], in a back end's strides.

    They start uninitialised, so that memory is only committed as pages come into use.
    """

    keys: Tensor
    values: Tensor

    def move(self, sources: Sequence[int], destinations: Sequence[int]) -> None:
        """Copy slots in every layer. All are read before any is written."""
        slots = torch.tensor([sources, destinations], device=self.keys.device)
        (from_page, to_page), (from_row, to_row) = slots // PAGE_SIZE, slots % PAGE_SIZE
        for side in (self.keys, self.values):
            side[:, to_page, :, to_row] = side[:, from_page, :, from_row]

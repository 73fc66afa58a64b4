"""Weights in the order that the core reads them: panels of 16 outputs, on huge pages."""

import contextlib
import mmap

import torch
from torch import Tensor
from torch.nn import functional

from paceline_kernels import q8

PANEL = 16
_SLAB_BYTES = 64 * 2**20


def pack(weight: Tensor, dtype: torch.dtype | None, gated: bool) -> Tensor:
    """The bytes of a matrix in a float type, or in Q8_0 if `dtype` is None (see core/core.h)."""
    halves = weight.unflatten(0, (2 if gated else 1, -1))
    padded = functional.pad(halves, (0, 0, 0, -halves.shape[1] % PANEL))
    panels: Tensor = padded.unflatten(1, (-1, PANEL)).transpose(0, 1).flatten(0, 1)
    if dtype is not None:
        return panels.mT.to(dtype).flatten().view(torch.uint8)
    # A piece at a time, so that the float32 intermediates stay in cache.
    return torch.cat([_pack_q8(piece) for piece in panels.split(16)])


def _pack_q8(panels: Tensor) -> Tensor:
    values, scales = (part.unflatten(0, (-1, PANEL)) for part in q8.quantize(panels.flatten(0, 1)))
    pairs = values.view(torch.int16)
    block = torch.cat([scales.view(torch.int16), pairs], dim=-1)
    return block.permute(0, 2, 3, 1).flatten().view(torch.uint8)


class Arena:
    """Keeps weights end to end. A step reads them all, so small pages cost it many TLB misses."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def hold(self, data: Tensor) -> Tensor:
        size = len(data) + -len(data) % 64
        if size > len(self._free):
            slab = mmap.mmap(-1, max(size, _SLAB_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # Only some systems have huge pages.
                slab.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(slab, dtype=torch.uint8)
        held, self._free = self._free[: len(data)], self._free[size:]
        return held.copy_(data)

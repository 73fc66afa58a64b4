"""Weights in the order that the core reads them: panels of 16 outputs, on huge pages."""

import contextlib
import mmap
from array import array
from collections.abc import Iterable

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor
from torch.nn import functional

from paceline_kernels.formats import Matrix, format_of

PANEL = 16
FLOAT_FORMATS = {torch.float32: Type.F32, torch.float16: Type.F16, torch.bfloat16: Type.BF16}
_SLAB_BYTES = 64 * 2**20


class Arena:
    """Keeps weights end to end. A step reads them all, so small pages cost it many TLB misses."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        aligned = size + -size % 64
        if aligned > len(self._free):
            slab = mmap.mmap(-1, max(aligned, _SLAB_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # Only some systems have huge pages.
                slab.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(slab, dtype=torch.uint8)
        taken, self._free = self._free[:size], self._free[aligned:]
        return taken


class Packed:
    """An array of the core's `Matrix` (core/core.h), and the memory that it points to."""

    def __init__(self, arena: Arena, matrices: Iterable[Matrix]) -> None:
        self._panels: list[Tensor] = []
        self._table = array("q")
        self.shapes: list[tuple[int, ...]] = []
        for matrix in matrices:
            kind, rows = format_of(matrix).for_native(matrix)
            if short := -len(rows) % PANEL:
                rows = functional.pad(rows, (0, 0, 0, short))
            panels = arena.take(rows.nbytes).view(rows.dtype).view(-1, rows.shape[1], PANEL)
            self._panels.append(panels.copy_(rows.unflatten(0, (-1, PANEL)).mT))
            self._table.extend([panels.data_ptr(), kind, len(matrix)])
            self.shapes.append(tuple(matrix.shape))
        self.address = self._table.buffer_info()[0]

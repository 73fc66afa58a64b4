"""Weights in the order that the core reads them: panels of 16 outputs, on huge pages."""

import contextlib
import mmap
from array import array
from collections.abc import Iterable

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor
from torch.nn import functional

from paceline_kernels.formats import Coded, Matrix, Quantized, format_of

PANEL = 16
FLOAT_FORMATS = {torch.float32: Type.F32, torch.float16: Type.F16, torch.bfloat16: Type.BF16}
_SLAB_BYTES = 64 * 2**20
_PIECE = 2**20  # Weights that are rearranged at a time, which stay in the processor's cache.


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
            kind, planes = format_of(matrix).for_native(matrix)
            count, sizes = -(-len(matrix) // PANEL), [PANEL * plane[0].nbytes for plane in planes]
            size = sum(sizes) + -sum(sizes) % 32  # The alignment of a `Word`.
            panels = arena.take(count * size).view(count, size)
            for place, plane in zip(panels[:, : sum(sizes)].split(sizes, 1), planes, strict=True):
                if short := -len(plane) % PANEL:
                    plane = functional.pad(plane, (0, 0, 0, short))
                rows = plane.unflatten(0, (-1, PANEL)).mT
                place.view(plane.dtype).view(rows.shape).copy_(rows)
            self._panels.append(panels)
            self._table.extend(
                [panels.data_ptr(), kind, len(matrix), size, format_of(matrix).block]
            )
            self.shapes.append(tuple(matrix.shape))
        self.address = self._table.buffer_info()[0]


def rearrange(coded: Coded, matrix: Quantized) -> list[Tensor]:
    """The planes that core/codes.h reads."""
    pieces = map(coded.split, matrix.data.split(-(-_PIECE // matrix.shape[-1])))
    planes = [(_lanes(codes, coded.bits), *scales) for codes, scales in pieces]
    return [torch.cat(plane) for plane in zip(*planes, strict=True)]


def _lanes(codes: Tensor, bits: int) -> Tensor:
    """32 codes become `bits` words. The low halves are a stream of the even ones' bits."""
    # Both codes of a pair move at once, as the two bytes of 16 bits.
    pairs = codes.view(torch.int16).view(-1, 16).T.contiguous()
    stream = pairs.new_zeros(2 * bits, pairs.shape[1])
    for place, pair in enumerate(pairs):
        byte, shift = divmod(place * bits, 8)
        if shift + bits > 8:
            rest = pair >> 8 - shift & ((1 << shift + bits - 8) - 1) * 0x101
            stream[byte + 1] |= rest
            pair = pair ^ rest << 8 - shift
        stream[byte] |= pair << shift
    low, high = stream[::2], stream[1::2]
    even, odd = low & 255 | high << 8, low >> 8 & 255 | high & -256
    return (even.int() & 0xFFFF | odd.int() << 16).T.reshape(len(codes), -1)

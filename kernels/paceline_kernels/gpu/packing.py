"""GGUF's blocks, rearranged as a matrix loads so that a thread decodes two weights at a time.

A row is a run of 32-bit words: the leading bits of all its codes, then their other bits if there
are any, then its scales. No bit changes its meaning, and rows stay apart. The size is the stored
one, but that a row is padded to whole blocks of 256 and to 32 bytes, and that Q6_K's `d` is held
in float32, since a GPU prefetches no less than four bytes.
"""

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor
from torch.nn import functional

from paceline_kernels.formats import Quantized

BLOCK = 256
_PIECE = 1 << 26  # Weights that are rearranged at a time, at a few bytes each.


def rearrange(kind: Type, matrix: Quantized, device: torch.device) -> Tensor:
    rows = matrix.data.flatten(0, -2).split(_PIECE // matrix.shape[-1])
    pieces = [_pack(kind, piece.to(device)) for piece in rows]
    return torch.cat(pieces).view(*matrix.shape[:-1], -1)


def _pack(kind: Type, rows: Tensor) -> Tensor:
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = _padded(rows, BLOCK // weights * size).unflatten(1, (-1, size))
    codes, scales = _read(kind, blocks)
    planes = [_interleave(values.flatten(1), bits) for bits, values in codes.items()]
    row = torch.cat([plane.flatten(1) for plane in (*planes, *scales)], dim=1)
    return _padded(row, 32).view(torch.int32)


def _read(kind: Type, blocks: Tensor) -> tuple[dict[int, Tensor], list[Tensor]]:
    """The codes' leading and other bits by their number, a byte a weight; and the scales."""
    if kind == Type.Q8_0:
        return {8: blocks[..., 2:] ^ 128}, [blocks[..., :2]]
    if kind == Type.IQ4_XS:
        return {4: _unpack(blocks[..., 8:], 4, 16)}, [blocks[..., :8]]
    if kind == Type.Q4_K:
        return {4: _unpack(blocks[..., 16:], 4, 32)}, [blocks[..., :16]]
    if kind == Type.Q6_K:
        codes = _unpack(blocks[..., :128], 4, 64) | _unpack(blocks[..., 128:192], 2, 32) << 4
        d = blocks[..., 208:].contiguous().view(torch.float16).float().view(torch.uint8)
        return {4: codes >> 2, 2: codes & 3}, [blocks[..., 192:208], d]
    start, fifth, run = (16, 32, 32) if kind == Type.Q5_K else (2, 4, 1)
    scales, high, low = blocks.tensor_split([start, start + fifth], dim=-1)
    codes = _unpack(low, 4, max(run, 16)) | _unpack(high, 1, run) << 4
    return {4: codes >> 1, 1: codes & 1}, [scales]


def _unpack(packed: Tensor, bits: int, run: int) -> Tensor:
    """GGUF's order: the lowest fields of a run of bytes, then their next fields, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)[:, None]
    fields: Tensor = packed.unflatten(-1, (-1, 1, run)) >> shifts
    return fields.flatten(-3) & (1 << bits) - 1


def _interleave(codes: Tensor, bits: int) -> Tensor:
    """Of every 16 weights, a tensor core wants each of 8 pairs from one thread.

    So a block is 8 runs of `bits` words, each with one pair from every 16 weights. A pair's two
    codes lie at the same place in the two halves of a word.
    """
    fields = codes.unflatten(1, (-1, bits, 2, 8 // bits, 8, 2))  # block word byte field run half
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=codes.device)[:, None, None]
    return torch.sum(fields << shifts, 4, dtype=torch.uint8).permute(0, 1, 4, 2, 5, 3)


def _padded(rows: Tensor, multiple: int) -> Tensor:
    return functional.pad(rows, (0, -rows.shape[1] % multiple))

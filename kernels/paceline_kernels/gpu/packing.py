"""Codes and scales, rearranged as a matrix loads so that a thread decodes two weights at a time.

A row is a run of 32-bit words: the leading bits of all its codes, then their other bits if there
are any, then its planes of scales. Rows stay apart. The size is the split one, but that a row is
padded to whole blocks of 256 and to 32 bytes, and that a block's lone float16 is held in float32,
since a GPU prefetches no less than four bytes.
"""

import torch
from torch import Tensor
from torch.nn import functional

from paceline_kernels.formats import Coded, Quantized

BLOCK = 256
_PIECE = 1 << 26  # Weights that are rearranged at a time, at a few bytes each.


def rearrange(coded: Coded, matrix: Quantized, device: torch.device) -> Tensor:
    blocks = -(-matrix.shape[-1] // BLOCK)
    rows = matrix.data.flatten(0, -2).split(_PIECE // matrix.shape[-1])
    pieces = [_pack(coded, piece.to(device), blocks) for piece in rows]
    return torch.cat(pieces).view(*matrix.shape[:-1], -1)


def _pack(coded: Coded, rows: Tensor, blocks: int) -> Tensor:
    codes, scales = coded.split(_padded(rows, coded.row_bytes(blocks * BLOCK)))
    leading = 1 << coded.bits.bit_length() - 1
    if others := coded.bits - leading:
        planes = [
            _interleave(codes >> others, leading),
            _interleave(codes & (1 << others) - 1, others),
        ]
    else:
        planes = [_interleave(codes, leading)]
    for plane in scales:
        lone_half = plane.dtype == torch.float16 and plane.shape[1] == blocks
        planes.append((plane.float() if lone_half else plane).view(torch.uint8))
    row = torch.cat([plane.flatten(1) for plane in planes], dim=1)
    return _padded(row, 32).view(torch.int32)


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

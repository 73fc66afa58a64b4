"""What AWQ, GPTQ, compressed-tensors and FP8 checkpoints become: codes with a scale for each group.

A reader asks `grouped_format` for a tensor's format, whose name is the tensor's type, and later
makes the matrix with that format's `build`.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Literal, get_args

from paceline_kernels.formats.base import Coded, Quantized
from paceline_kernels.formats.bits import pack, unpack, viewed

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

Code = Literal["INT4", "INT8", "FP8"]
_NUMBERS = {"INT4": -1, "INT8": -2, "FP8": -3}
_GROUPS = (32, 64, 128)


class Grouped(Coded):
    """A block is a float32 scale, and then its group's codes, the lowest bits first.

    For integers, the scale's lowest byte holds the zero point. The other three still hold any
    16-bit scale exactly. If `ordered`, each matrix has an `order` of its own.
    """

    def __init__(self, code: Code, group: int, ordered: bool) -> None:
        self.code, self.bits, self.ordered = code, int(code[-1]), ordered
        self.number = _NUMBERS[code]
        self.name = f"{code}_G{group}" + "_ORDERED" * ordered
        self.block, self.block_bytes = group, 4 + group * self.bits // 8

    def build(
        self,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        *,
        group: int,
        g_idx: Tensor | None = None,
    ) -> Quantized:
        """The matrix whose weights are `(code - zero) * scale`.

        `codes` is [..., outputs, inputs]: integers from 0, or float8_e4m3fn. `scales` and `zeros`
        are [..., outputs or 1, groups]. Without `zeros`, integers are centred on 8 or 128.
        `group` is the file's; the last may be short. An ordered format takes each input's group
        as `g_idx`, for one matrix and not for a stack.
        """
        import torch

        inputs, order = codes.shape[-1], None
        if self.ordered != (g_idx is not None):
            raise ValueError(f"only an ordered format takes g_idx, and this is {self.name}")
        if g_idx is not None:
            groups, order = g_idx.long().sort(stable=True)
            if not torch.equal(groups, torch.arange(inputs) // group):
                raise ValueError(f"g_idx does not put {group} inputs in each group")
            codes = codes[:, order]
        words = scales.float().view(torch.int32)
        if self.code == "FP8":
            codes = codes.view(torch.uint8)
        else:
            words = words + 128 & -256 | (1 << self.bits - 1 if zeros is None else zeros.int())
        words = words[..., torch.arange(0, inputs, self.block) // group]
        heads = words.expand(*codes.shape[:-1], -1).flatten().view(torch.uint8)
        packed = pack(codes.to(torch.uint8), self.bits).unflatten(-1, (words.shape[-1], -1))
        blocks = torch.cat([heads.view(*packed.shape[:-1], 4), packed], dim=-1)
        return Quantized(self, blocks.flatten(-2), order)

    def dense(self, matrix: Quantized) -> Tensor:
        import torch

        codes, (words,) = self.split(matrix.data)
        codes, words = codes.unflatten(-1, (-1, self.block)), words[..., None]
        if self.code == "FP8":
            values = codes.view(torch.float8_e4m3fn).float() * words.view(torch.float32)
        else:
            values = (codes - (words & 255)) * (words & -256).view(torch.float32)
        rows: Tensor = values.flatten(-2)
        return rows if matrix.order is None else rows[..., matrix.order.argsort()]

    def split(self, rows: Tensor) -> tuple[Tensor, list[Tensor]]:
        blocks = rows.unflatten(-1, (-1, self.block_bytes))
        words = viewed(blocks[..., :4], "int32").flatten(-2)
        return unpack(blocks[..., 4:], self.bits).flatten(-2), [words]

    def for_native(self, matrix: Quantized) -> tuple[int, list[Tensor]]:
        if self.code != "FP8":
            return super().for_native(matrix)
        codes, scales = self.split(matrix.data)
        return self.number, [viewed(codes, "int16"), *scales]

    def can_take(self, columns: NDArray[np.intp]) -> bool:
        return not self.ordered and super().can_take(columns)


GROUPED_FORMATS = {
    each.name: each
    for code in get_args(Code)
    for group in _GROUPS
    for ordered in ((False,) if code == "FP8" else (False, True))
    for each in [Grouped(code, group, ordered)]
}


def grouped_format(code: Code, group: int, inputs: int, ordered: bool = False) -> Grouped | None:
    """For a file's groups, which may be whole rows. None unless 32 divides them and the rows.

    A longer group is held as several of at most 128, so that a rank can take a part of it.
    """
    held = math.gcd(group, inputs, _GROUPS[-1])
    return GROUPED_FORMATS.get(f"{code}_G{held}" + "_ORDERED" * ordered)

"""What a weight format answers: its values, its slices, its size and its kernels."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray
    from torch import Tensor

M = TypeVar("M")
Kernels = Literal["native", "triton"]
Matrix: TypeAlias = "Tensor | Quantized"
"""[outputs, inputs], or a stack of those."""


class WeightFormat(ABC, Generic[M]):
    name: str
    block = 1
    """Columns can be taken only in aligned runs of this many."""
    kernels: tuple[Kernels, ...] = ()
    """Those that multiply it as it is stored. For any other, it is converted as it loads."""

    @abstractmethod
    def dense(self, matrix: M) -> Tensor:
        """The values, which every kernel is tested against."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], device: torch.device) -> M: ...

    def can_take(self, columns: NDArray[np.intp]) -> bool:
        starts = columns[:: self.block] // self.block * self.block
        return bool(columns.tolist() == (starts[:, None] + range(self.block)).flatten().tolist())

    @abstractmethod
    def take_columns(self, matrix: M, columns: NDArray[np.intp]) -> M: ...

    @abstractmethod
    def nbytes(self, shape: tuple[int, ...], kernels: Kernels | None, dtype: torch.dtype) -> int:
        """As a back end with those kernels holds it."""

    def for_native(self, matrix: M) -> tuple[int, list[Tensor]]:
        """A `Format` of cpu/core/core.h, and the planes [outputs, elements] that it has."""
        raise NotImplementedError(f"the native core cannot multiply {self.name}")

    def for_triton(self, matrix: M, device: torch.device, dtype: torch.dtype) -> Planes:
        """This must not import Triton, since `paceline plan` sizes weights without it."""
        raise NotImplementedError(f"Triton cannot multiply {self.name}")

    def decoder(self) -> Any:
        """For `Planes` of this format: a Triton function like `decode` in gpu/blocks.py."""
        return None


class Blocks(WeightFormat["Quantized"]):
    """Each row is bytes that hold its own scales: by default, a run of blocks of one size."""

    block_bytes: int

    def row_bytes(self, inputs: int) -> int:
        return inputs // self.block * self.block_bytes

    def inputs(self, row_bytes: int) -> int:
        return row_bytes // self.block_bytes * self.block

    def empty(self, shape: tuple[int, ...], device: torch.device) -> Quantized:
        import torch

        size = *shape[:-1], self.row_bytes(shape[-1])
        return Quantized(self, torch.empty(size, dtype=torch.uint8, device=device))

    def take_rows(self, matrix: Quantized, rows: Any) -> Quantized:
        return replace(matrix, data=matrix.data[rows])

    def take_columns(self, matrix: Quantized, columns: NDArray[np.intp]) -> Quantized:
        blocks = matrix.data.unflatten(-1, (-1, self.block_bytes))
        return Quantized(self, blocks[..., columns[:: self.block] // self.block, :].flatten(-2))

    def nbytes(self, shape: tuple[int, ...], kernels: Kernels | None, dtype: torch.dtype) -> int:
        return math.prod(shape[:-1]) * _held_row_bytes(self, shape[-1], kernels, dtype)


class Coded(Blocks):
    """Blocks that split into codes and scales, which each back end then packs in its own way."""

    kernels: tuple[Kernels, ...] = ("native", "triton")
    bits: int
    number: int
    """Its `Format` in cpu/core/core.h."""

    @abstractmethod
    def split(self, rows: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The codes of stored rows, a byte a weight, and their planes of scales."""

    def for_native(self, matrix: Quantized) -> tuple[int, list[Tensor]]:
        from paceline_kernels.cpu.packing import rearrange

        return self.number, rearrange(self, matrix)

    def for_triton(self, matrix: Quantized, device: torch.device, dtype: torch.dtype) -> Planes:
        from paceline_kernels.gpu.packing import rearrange

        return Planes(self, rearrange(self, matrix, device), matrix.shape[-1])

    def decoder(self) -> Any:
        from paceline_kernels.gpu.blocks import decode

        return decode


@cache
def _held_row_bytes(blocks: Blocks, inputs: int, kernels: Kernels, dtype: torch.dtype) -> int:
    """Measured on one row, so that it cannot differ from what loading does."""
    import torch

    row = blocks.empty((1, inputs), torch.device("cpu"))
    if kernels == "native":
        return sum(plane.nbytes for plane in blocks.for_native(row)[1])
    return blocks.for_triton(row, row.data.device, dtype).data.nbytes


@dataclass(frozen=True)
class Quantized:
    """Indexed as a tensor is, but for its columns."""

    format: Blocks
    data: Tensor
    """[..., bytes in a row]."""
    order: Tensor | None = None
    """The input that each stored column multiplies, if they are not in the inputs' order."""

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.data.shape[:-1], self.format.inputs(self.data.shape[-1])

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: Any) -> Quantized:
        return self.format.take_rows(self, rows)


class Planes(NamedTuple):
    """A matrix, or a stack of them, as Triton's kernels read it."""

    format: WeightFormat[Any]
    data: Tensor
    """[..., outputs, words], or if `kind` is "dense", the weights themselves."""
    inputs: int

    @property
    def kind(self) -> str:
        return self.format.name

    @property
    def outputs(self) -> int:
        return self.data.shape[-2]

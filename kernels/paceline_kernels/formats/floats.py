"""Plain tensors, which every back end multiplies once it has rounded them to its precision."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from paceline_kernels.formats.base import Kernels, Planes, WeightFormat

if TYPE_CHECKING:
    import numpy as np
    import torch
    from numpy.typing import NDArray
    from torch import Tensor


class Floats(WeightFormat["Tensor"]):
    name = "dense"

    def dense(self, matrix: Tensor) -> Tensor:
        return matrix

    def empty(self, shape: tuple[int, ...], device: torch.device) -> Tensor:
        import torch

        return torch.empty(shape, dtype=torch.bfloat16, device=device)

    def take_columns(self, matrix: Tensor, columns: NDArray[np.intp]) -> Tensor:
        return matrix[..., columns]

    def nbytes(self, shape: tuple[int, ...], kernels: Kernels | None, dtype: torch.dtype) -> int:
        return math.prod(shape) * dtype.itemsize

    def for_native(self, matrix: Tensor) -> tuple[int, list[Tensor]]:
        from paceline_kernels.cpu.packing import FLOAT_FORMATS

        return FLOAT_FORMATS[matrix.dtype], [matrix]

    def for_triton(self, matrix: Tensor, device: torch.device, dtype: torch.dtype) -> Planes:
        return Planes(self, matrix.to(device, dtype).contiguous(), matrix.shape[-1])


FLOATS = Floats()

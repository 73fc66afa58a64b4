"""The formats that weights are stored in. A new one is a file here and a row in the table.

The launcher reads the table, so these files import torch and Triton only inside functions.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from paceline_kernels.formats.base import (
    Blocks,
    Coded,
    Kernels,
    Matrix,
    Planes,
    Quantized,
    WeightFormat,
)
from paceline_kernels.formats.floats import FLOATS
from paceline_kernels.formats.fp4 import MXFP4, NVFP4_SCALED, to_mxfp4, to_nvfp4
from paceline_kernels.formats.gguf_blocks import GGUF_FORMATS, Q8_0, from_q8, to_q8
from paceline_kernels.formats.grouped import GROUPED_FORMATS, Grouped, grouped_format

if TYPE_CHECKING:
    from torch import Tensor

__all__ = [
    "FLOATS",
    "MXFP4",
    "NVFP4_SCALED",
    "Q8_0",
    "WEIGHT_FORMATS",
    "Blocks",
    "Coded",
    "Grouped",
    "Kernels",
    "Matrix",
    "Planes",
    "Quantized",
    "WeightFormat",
    "dense",
    "format_of",
    "from_q8",
    "grouped_format",
    "order_of",
    "to_mxfp4",
    "to_nvfp4",
    "to_q8",
    "weight_format",
]

WEIGHT_FORMATS: dict[str, Blocks] = {
    **GGUF_FORMATS,
    **GROUPED_FORMATS,
    NVFP4_SCALED.name: NVFP4_SCALED,
}
"""By the name that a checkpoint's reader gives as a tensor's type."""


def weight_format(name: str) -> WeightFormat[Any]:
    """Any type that is not in the table is read as a plain tensor."""
    return WEIGHT_FORMATS.get(name, FLOATS)


def format_of(matrix: Matrix) -> WeightFormat[Any]:
    return matrix.format if isinstance(matrix, Quantized) else FLOATS


def order_of(matrix: Matrix) -> Tensor | None:
    return matrix.order if isinstance(matrix, Quantized) else None


def dense(matrix: Matrix) -> Tensor:
    return format_of(matrix).dense(matrix)

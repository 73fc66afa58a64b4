"""What all the Triton kernels share."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import triton

from paceline_kernels.layout import ByRow, BySegment

_TILE = 4096  # Elements that one program of an elementwise kernel takes.


def kernel(function: Callable[..., Any]) -> Any:
    """`triton.jit`, with no new compilation for another batch's sizes or views into its layout."""
    varying = {*ByRow._fields, *BySegment._fields, "rows", "splits", "window", "ahead"}
    names = [name for name in function.__annotations__ if name in varying]
    return triton.jit(function, do_not_specialize=names)


def constant(function: Callable[..., Any]) -> Any:
    """Plain Python that a kernel calls as it compiles."""
    return triton.constexpr_function(function)


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def padded(width: int) -> int:
    """The power of two that holds a width, and that `tl.dot` accepts."""
    return max(16, 1 << (width - 1).bit_length())


def rows_per_program(width: int) -> int:
    return max(1, _TILE // padded(width))


@cache
def programs_to_fill(device: torch.device) -> int:
    """How many programs keep the device busy. The interpreter gets enough to exercise splitting."""
    if device.type != "cuda":
        return 8
    return 2 * int(torch.cuda.get_device_properties(device).multi_processor_count)

"""Matrices built from codes and scales hold the values that those define."""

import numpy as np
import pytest
import torch

from paceline_kernels.formats import dense, grouped_format, to_mxfp4, to_nvfp4
from paceline_workers.checkpoints.weights import Stored
from tests.kernels.cases import random

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def integers(limit, *shape):
    return torch.randint(limit, shape, generator=torch.Generator().manual_seed(limit)).byte()


def check(matrix, expected, sliced_as):
    assert matrix.shape == expected.shape
    assert torch.equal(dense(matrix), expected)
    assert torch.equal(dense(matrix[..., 2:5, :]), expected[..., 2:5, :])
    whole = Stored("weight", matrix.shape, matrix.format.name, lambda: matrix)
    part = whole.pick_columns(np.arange(128, 256))
    assert part.type == sliced_as
    assert torch.equal(part.values(), expected[..., 128:256])


@pytest.mark.parametrize(
    ("bits", "group", "inputs", "name"),
    [(4, 32, 256, "INT4_G32"), (4, 128, 320, "INT4_G64"), (8, 384, 384, "INT8_G128")],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_integers_with_and_without_zero_points(bits, group, inputs, name, dtype):
    groups, of_input = -(-inputs // group), torch.arange(inputs) // group
    codes, zeros = integers(2**bits, 2, 7, inputs), integers(2**bits, 2, 7, groups)
    scales, kind = random(2, 7, groups).to(dtype), grouped_format(f"INT{bits}", group, inputs)
    for given, zero in ((zeros, zeros[..., of_input]), (None, 2 ** (bits - 1))):
        expected = (codes.float() - zero) * scales[..., of_input]
        check(kind.build(codes, scales, given, group=group), expected, name)


def test_activation_order():
    g_idx = random(256).argsort() // 64
    codes, scales, kind = (
        integers(16, 7, 256),
        random(7, 4).half(),
        grouped_format("INT4", 64, 256, True),
    )
    expected = (codes.float() - 8) * scales[:, g_idx]
    check(kind.build(codes, scales, group=64, g_idx=g_idx), expected, "F32")
    with pytest.raises(ValueError, match="64 inputs in each group"):
        kind.build(codes, scales, group=64, g_idx=g_idx // 2)


@pytest.mark.parametrize(("rows", "group"), [(1, 256), (7, 256), (7, 128)])
def test_fp8_scaled_by_tensor_row_or_block(rows, group):
    codes, scales = (random(7, 256) * 50).to(torch.float8_e4m3fn), random(rows, 256 // group)
    matrix = grouped_format("FP8", group, 256).build(codes, scales, group=group)
    check(matrix, codes.float() * scales.repeat_interleave(group, 1), "FP8_G128")


def test_groups_that_no_kernel_takes_have_no_format():
    assert grouped_format("INT4", 16, 256) is grouped_format("FP8", 48, 48) is None


def test_four_bit_floats():
    codes = integers(16, 2, 7, 256)
    packed, values = codes[..., ::2] | codes[..., 1::2] << 4, E2M1[codes.long()]
    exponents = integers(20, 2, 7, 8) + 115
    powers = 2 ** (exponents.float() - 127)
    check(to_mxfp4(packed, exponents), values * powers.repeat_interleave(32, -1), "MXFP4")
    scales, scale = integers(127, 2, 7, 16).view(torch.float8_e4m3fn), random(2, 1)
    expected = values * scales.float().repeat_interleave(16, -1) * scale[..., None]
    check(to_nvfp4(packed, scales, scale), expected, "NVFP4_SCALED")

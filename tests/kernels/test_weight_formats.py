"""Matrices built from codes and scales hold the values that those define."""

from functools import partial
from pathlib import Path
from unittest.mock import patch

import gguf
import numpy as np
import pytest
import torch

from paceline_kernels.formats import WEIGHT_FORMATS, dense, grouped_format, to_mxfp4, to_nvfp4
from paceline_workers.checkpoints.gguf_file import GgufFile
from paceline_workers.checkpoints.weights import Stored, Weights
from paceline_workers.models.builder import Builder
from tests.kernels.cases import KERNEL_TYPES, random, random_blocks
from tests.support import backend, tiny_target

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


@pytest.mark.parametrize("shared", [True, False])
def test_matrices_in_activation_order_are_multiplied_as_stored_if_they_share_it(shared):
    kind, on, stored = grouped_format("INT4", 32, 128, True), backend(), {}
    for name, seed in (("a.weight", 1), ("b.weight", 1 if shared else 2)):
        g_idx = random(seed, 128)[0].argsort() // 32
        parts = integers(16, 20, 128).roll(len(stored)), random(20, 4) / 50
        read = partial(kind.build, *parts, group=32, g_idx=g_idx)
        stored[name] = Stored(name, (20, 128), kind.name, read)
    norm, x = on.norm(random(128), 1e-5), random(3, 128)
    build = Builder(on, Weights(Path("model"), stored), tiny_target().config.stack, 1)
    expected = on.linear([each.values() for each in stored.values()], norm, gated="silu")(x)
    with patch.object(kind, "dense", wraps=kind.dense) as expanded:
        torch.testing.assert_close(build.linear(["a", "b"], norm, "silu")(x), expected)
    assert expanded.called != (shared and bool(on.kernels))


@pytest.mark.parametrize("kind", KERNEL_TYPES)
def test_the_core_holds_about_the_stored_size(kind):
    stored = WEIGHT_FORMATS[kind]
    held = stored.nbytes((1, 2048), "native", torch.float16)
    assert 1 <= held / stored.row_bytes(2048) <= {"Q3_K": 1.04, "NVFP4": 1.004}.get(kind, 1)


@pytest.mark.parametrize("experts", [(), (3,)])
def test_nvfp4_in_gguf_takes_the_scale_beside_it(tmp_path, experts):
    blocks, scale = random_blocks("NVFP4", *experts, 5, 128), random(*experts or (1,))
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_tensor("up.weight", blocks.data.numpy(), raw_dtype=gguf.GGMLQuantizationType.NVFP4)
    for name in ("up.scale", "up.input_scale"):
        writer.add_tensor(name, scale.numpy())
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
    writer.close()
    (stored,) = GgufFile(tmp_path / "model.gguf").tensors().values()
    assert torch.equal(stored.values(), dense(blocks) * scale.view(*experts, 1, 1))

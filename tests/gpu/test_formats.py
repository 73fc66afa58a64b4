"""A weight format needs its class and its row in the table, and nothing else."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from paceline.loading.sizing import stored_bytes
from paceline_kernels.formats import Q8_0, WEIGHT_FORMATS, Blocks, Planes, Quantized, dense
from paceline_workers.checkpoints.weights import Stored, Weights
from paceline_workers.models.builder import Builder
from tests.gpu.device import close, triton
from tests.kernels.cases import random
from tests.support import backend, tiny_target

# isort: split
import triton.language as tl

from paceline_kernels.gpu.blocks import BLOCK, unit
from paceline_kernels.gpu.launch import kernel


@kernel
def decode(at, block, INPUTS: tl.constexpr, KIND: tl.constexpr, dtype: tl.constexpr):
    column = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    codes = tl.load(at + 1 + column, mask=column < INPUTS, other=0)
    return (codes.to(tl.float32) / tl.load(at) / unit(dtype)).to(dtype)


class Toy(Blocks):
    """A row is one divisor, then its int8 codes. The core takes it as Q8_0; Triton decodes it."""

    name, block, kernels = "TOY", 32, ("native", "triton")

    def row_bytes(self, inputs):
        return 1 + inputs

    def inputs(self, row_bytes):
        return row_bytes - 1

    def dense(self, matrix):
        return matrix.data[..., 1:].view(torch.int8) / matrix.data[..., :1]

    def take_columns(self, matrix, columns):
        return Quantized(self, matrix.data[..., np.append(0, columns + 1)])

    def for_native(self, matrix):
        codes = matrix.data[:, 1:].unflatten(1, (-1, 32))
        scales = (1 / matrix.data[:, :1, None]).half().view(torch.uint8)
        blocks = torch.cat([scales.expand(-1, codes.shape[1], -1), codes], dim=2)
        return Q8_0.for_native(Quantized(Q8_0, blocks.flatten(1)))

    def for_triton(self, matrix, device, dtype):
        return Planes(self, matrix.data.view(torch.int8).to(device), matrix.shape[-1])

    def decoder(self):
        return decode


@pytest.mark.parametrize(
    ("make", "kernels", "row_bytes"),
    [(backend, Toy.kernels, 68), (triton, Toy.kernels, 65), (triton, ("native",), 4 * 64)],
    ids=["native", "triton", "expanded"],
)
def test_a_new_format_is_loaded_sliced_sized_and_multiplied(monkeypatch, make, kernels, row_bytes):
    on, toy = make(), Toy()
    if not on.kernels:
        pytest.skip("the native core is not built")
    toy.kernels = kernels
    monkeypatch.setitem(WEIGHT_FORMATS, toy.name, toy)
    data = (random(40, 129) * 30).to(torch.int8).view(torch.uint8)
    data[:, 0] = torch.tensor([32, 64] * 20)
    whole = Stored("both", (40, 128), toy.name, lambda: Quantized(toy, data))
    weights = Weights(Path("toy"), {"both": whole})
    weights.split("both", {"a.weight": (15, 128), "b.weight": (25, 128)})
    part = weights.stored["b.weight"].pick_columns(np.arange(64, 128))
    expected = whole.values()[15:, 64:]
    assert (part.read().format, part.shape) == (toy, (25, 64))
    assert torch.equal(dense(part.read()), expected)
    assert stored_bytes(part, on) == 25 * row_bytes

    inside_a_block = part.pick_columns(np.arange(16, 48))
    assert inside_a_block.type == "F32"
    assert torch.equal(inside_a_block.read(), expected[:, 16:48])

    weights, x = replace(weights, stored={"b.weight": part}), random(3, 64)
    linear = Builder(on, weights, tiny_target().config.stack, 1).linear(["b"])
    close(linear(on.activations(x)), x @ expected.T)
    close(on.embedding(part.read())(torch.tensor([24, 0], device=on.device)), expected[[24, 0]])

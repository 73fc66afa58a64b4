"""Each Triton kernel against its reference, at awkward sizes."""

import pytest
import torch

from paceline_kernels.quantized import KERNEL_TYPES
from tests.gpu.device import DEVICE, HALF, REFERENCE, close, triton
from tests.kernels.cases import (
    ROUTINGS,
    mix,
    random,
    random_blocks,
)

DTYPES = [torch.float32, HALF]
every_type = pytest.mark.parametrize("kind", KERNEL_TYPES, ids=lambda kind: kind.name)


def multiply(backend, weights, rows, gated=False):
    inputs = weights[0].shape[1]
    outputs = len(weights[0]) if gated else sum(map(len, weights))
    norm, x = backend.norm(random(inputs), 1e-5), backend.activations(random(rows, inputs))
    linear = backend.linear(weights, norm, None if gated else random(outputs), gated)
    return torch.cat([linear(x), linear(x, backend.activations(torch.ones(rows, outputs)))])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gated", [False, True])
def test_dense_linear(dtype, gated):
    weights = (random(46, 60) / 8).chunk(2)
    close(
        multiply(triton(dtype), weights, 19, gated), multiply(REFERENCE, weights, 19, gated), dtype
    )


@every_type
@pytest.mark.parametrize(("rows", "dtype"), [(1, torch.float32), (70, HALF), (257, HALF)])
def test_linear_on_gguf_blocks(kind, rows, dtype):
    inputs = 416 if kind.name.endswith("_0") else 512
    weights = [random_blocks(kind, 37, inputs), random(5, inputs) / 30]
    close(multiply(triton(dtype), weights, rows), multiply(REFERENCE, weights, rows), dtype)


def test_a_gate_and_an_up_of_different_types():
    weights = [random_blocks(kind, 70, 256) for kind in KERNEL_TYPES[:2]]
    close(multiply(triton(HALF), weights, 24, True), multiply(REFERENCE, weights, 24, True), HALF)


@every_type
def test_embedding(kind):
    table, tokens = random_blocks(kind, 50, 512), torch.tensor([49, 0, 7, 7], dtype=torch.int32)
    close(triton().embedding(table)(tokens.to(DEVICE)), REFERENCE.embedding(table)(tokens))


@pytest.mark.parametrize(("routing", "scores"), ROUTINGS)
def test_experts(routing, scores):
    dtype = HALF if scores == 8 else torch.float32
    close(mix(triton(dtype), routing, scores), mix(REFERENCE, routing, scores), dtype)

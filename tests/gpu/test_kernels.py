"""Each Triton kernel against its reference, at awkward sizes."""

import pytest
import torch

from paceline_kernels.layout import Layout, Segment, chain
from paceline_kernels.noise import noise_key, pack_noise
from paceline_kernels.quantized import KERNEL_TYPES
from tests.gpu.device import DEVICE, HALF, REFERENCE, close, triton
from tests.kernels.cases import (
    BIG_TREE,
    ROUTINGS,
    TREE,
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


def test_noise_and_choice():
    logits, ids = 3 * random(4, 5003), torch.arange(5003, dtype=torch.int32) * 3
    logits[0, [4100, 4500]] = 20  # The first of a tie wins.
    noise = pack_noise((noise_key(row, 9), scale) for row, scale in enumerate([0, 0.8, 2, 50]))
    floors = torch.tensor([0, -torch.inf, 5, 9])
    there = [x.to(DEVICE) for x in (logits, noise)]
    close(
        triton().add_noise_to_rows(*there, ids.to(DEVICE)),
        REFERENCE.add_noise_to_rows(logits, noise, ids),
    )
    assert (
        triton().choose(*there, floors.to(DEVICE)).tolist()
        == REFERENCE.choose(logits, noise, floors).tolist()
    )
    assert triton().choose(*there).tolist() == REFERENCE.choose(logits, noise).tolist()


@pytest.mark.parametrize("seed", range(3))
def test_walk_and_compaction(seed):
    segments = [
        Segment([3, 0, 5, 6], 14, BIG_TREE),
        Segment([1], 2, TREE),
        Segment([2], 3, chain(4), 0, True),
    ]
    generator = torch.Generator().manual_seed(seed)
    tokens, chosen = torch.randperm(50, generator=generator).int(), torch.full([50], 99).int()
    for first, segment in zip((0, 37), segments, strict=False):
        path = segment.path_to(len(segment.parents) - 1 - 4 * seed)
        chosen[[first + node for node in path[:-1]]] = tokens[[first + node for node in path[1:]]]
    results = []
    for backend in (triton(), REFERENCE):
        layout, cache = Layout(segments, backend.device), backend.cache(2, 7, 3, 20)
        cache.keys.copy_(random(2, 7, 3, 16, 20)), cache.values.copy_(-cache.keys)
        leaves = backend.walk(layout, tokens.to(backend.device), chosen.to(backend.device))
        backend.compact(cache, layout, leaves)
        assert leaves.tolist() == [36 - 4 * seed, 8 - 4 * seed, 3]
        results.append(torch.stack([cache.keys, cache.values]).cpu())
    assert torch.equal(*results)

"""Triton's attention against its reference, at awkward sizes."""

from functools import partial

import pytest
import torch

from paceline_kernels.layout import Layout, Segment, Shape, StaticLayout, chain
from paceline_kernels.reference import AttentionSpec, Backend
from tests.gpu.device import DEVICE, HALF, ON_GPU, REFERENCE, close, triton
from tests.gpu.stories import PATH, stories, sum_dots_in_order, tell
from tests.kernels.cases import (
    BIG_TREE,
    SHAPES,
    attend,
    cached_codes,
    nearly_all_close,
    poison,
    random,
)

from paceline_kernels.gpu import attention  # isort: skip

DTYPES = [torch.float32, HALF]
GATED = (2, 1, 256, 64, 512, {"gate": "sigmoid"})


@pytest.fixture
def to_fill(monkeypatch):
    return lambda programs: monkeypatch.setattr(attention, "programs_to_fill", lambda _: programs)


def layer_of(backend, heads=2, dim=16, **options):
    """With one KV head. Also gives its cache."""
    turns, cache = random(700, dim // 2), backend.cache(1, 48, 1, dim)
    poison(cache)
    angles = backend.floats(torch.stack([turns.cos(), turns.sin()], dim=1))
    return backend.attention(AttentionSpec(heads, angles, **options), cache, 0), cache


@pytest.mark.parametrize(("shape", "dtype"), list(zip(SHAPES, DTYPES * 4, strict=True)))
def test_attention(shape, dtype, to_fill):
    to_fill(1)
    close(attend(triton(dtype), *shape), attend(REFERENCE, *shape), dtype)


@pytest.mark.quick
@pytest.mark.parametrize(("cache", "shape"), [("int8", SHAPES[0]), ("fp8", SHAPES[6])])
def test_an_8_bit_cache(cache, shape, to_fill):
    to_fill(1)
    reference = Backend(REFERENCE.device, torch.float32, kv_cache_dtype=cache)
    assert torch.equal(cached_codes(triton(kv_cache_dtype=cache)), cached_codes(reference))
    ours = attend(triton(kv_cache_dtype=cache), *shape, pad=(48, 4))
    nearly_all_close(ours, attend(reference, *shape), 1e-4)


@pytest.mark.quick
@pytest.mark.parametrize("shape", [GATED, SHAPES[6]])
def test_attention_split_over_keys_in_a_padded_batch(shape, to_fill):
    to_fill(12)
    close(attend(triton(HALF), *shape, pad=(48, 4)), attend(REFERENCE, *shape), HALF)


@pytest.mark.parametrize(
    "options",
    [{}, {"window": 150}, {"causal": False, "window": 150, "anchored": True}],
    ids=["full", "sliding", "anchored"],
)
@pytest.mark.parametrize(("programs", "deterministic"), [(1, False), (30, False), (1, True)])
def test_many_tiles_of_keys(options, programs, deterministic, to_fill):
    """Past the first tile, a prompt chunk's own keys need no mask either."""
    to_fill(programs)
    results = []
    for backend in triton(HALF, deterministic=deterministic), REFERENCE:
        (layer, _), pages = layer_of(backend, heads=1, **options), range(47, -1, -1)
        context = Layout([Segment(pages, 0, chain(570))], backend.device)
        layer.store(backend.activations(random(570, 32)), context)
        for parents in chain(100), BIG_TREE[:12]:
            layout = Layout([Segment(pages, 570, parents)], backend.device)
            results.append(layer(backend.activations(random(len(parents), 48)), layout))
    close(torch.cat(results[:2]), torch.cat(results[2:]), HALF)


@pytest.mark.parametrize("programs", [1, 8])
def test_padding_rows_come_out_as_zero(programs, to_fill):
    to_fill(programs)
    backend, packed = triton(HALF), Layout([Segment([0], 0, chain(1))], DEVICE, 4, 2).packed
    projected = backend.activations(random(4, 66))
    projected[1:] = torch.nan
    out = layer_of(backend, gate="sigmoid")[0](projected, StaticLayout(packed, Shape(4, 2, 1), 1))
    assert out[0].any()
    assert not out[1:].any()


@pytest.mark.parametrize(
    ("dtype", "stored", "options"),
    [
        (torch.float32, "auto", {}),
        (HALF, "auto", {"window": 9, "gate": "softplus"}),
        (HALF, "fp8", {}),
    ],
)
def test_a_deterministic_row_has_the_same_bits_however_it_is_reached(
    dtype, stored, options, monkeypatch
):
    """The path crosses from one tile of keys to the next, and so from one split to the next."""
    if not ON_GPU:
        sum_dots_in_order(monkeypatch)
        monkeypatch.setattr(attention, "_FIXED_SPLITS", 2)
    backend, told = triton(dtype, deterministic=True, kv_cache_dtype=stored), []
    prompt, dim = (637, 128) if ON_GPU else (61, 16)
    inputs = backend.activations(random(prompt + len(PATH) + 1, 5 * dim + 3 * ("gate" in options)))
    for name, story in stories(prompt).items():
        for beside in (0, 3) if name == "tree" else (0,):
            layer, cache = layer_of(backend, 3, dim, **options)
            told.append(tell(story, inputs, layer, partial(backend.compact, cache), beside))
    for each in told[1:]:
        torch.testing.assert_close(each, told[0], atol=0, rtol=0)

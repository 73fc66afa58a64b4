"""The native core against the reference, on every instruction set that this processor runs."""

import pytest
import torch
from hypothesis import given, settings
from torch.testing import assert_close

from paceline_kernels.cache import EIGHT_BITS
from paceline_kernels.formats import dense
from paceline_kernels.layout import Layout, Segment, chain
from paceline_kernels.noise import noise_key
from paceline_kernels.reference import NO_WINDOW, AttentionSpec, Backend
from paceline_kernels.select import has_native_core
from tests.kernels.cases import (
    KERNEL_TYPES,
    ROUTINGS,
    SHAPES,
    attend,
    cached_codes,
    delta_spec,
    mix,
    nearly_all_close,
    poison,
    random,
    random_blocks,
    recur,
    width,
)
from tests.trees import ancestors, trees

if not has_native_core():
    pytest.skip("the native core is not built: there was no C++ compiler", allow_module_level=True)

from paceline_kernels.cpu import _core
from paceline_kernels.cpu.backend import NativeBackend

CPU = torch.device("cpu")
PRECISIONS = [
    (torch.float32, False),
    (torch.bfloat16, False),
    (torch.float16, False),
    (torch.float16, True),
]

pytestmark = pytest.mark.parametrize("isa", _core.instruction_sets())


@pytest.mark.parametrize(("dtype", "quantized"), PRECISIONS)
@pytest.mark.parametrize(
    ("outputs", "inputs", "gated"),
    [(80, 96, None), (37, 64, None), (1, 60, None), (46, 160, "silu"), (46, 160, "gelu")],
)
def test_linear(isa, dtype, quantized, outputs, inputs, gated):
    weight, bias = random(outputs, inputs) * inputs**-0.5, random(outputs)
    native, reference = (
        backend.linear(weight.chunk(2), backend.norm(random(inputs), 1e-5), bias, gated)
        for backend in (NativeBackend(dtype, quantized, 3, isa), Backend(CPU, dtype, quantized))
    )
    tolerance = {"atol": 5e-4 if quantized else 2e-5, "rtol": 0}
    x = random(200, inputs)
    x[1] = 0
    whole = native(x)
    assert_close(whole, reference(x), **tolerance)
    assert_close(native(x, torch.ones_like(whole)), reference(x) + 1, **tolerance)
    for rows in range(1, 19):  # A row's bits do not depend on its company.
        assert torch.equal(native(x[3 : 3 + rows]), whole[3 : 3 + rows])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("kind", KERNEL_TYPES)
def test_linear_on_blocks(isa, dtype, kind):
    """Beside other types in one call. In float32, activations are not rounded."""
    weights = [
        random_blocks(kind, 37, 768),
        random(5, 768) / 30,
        random_blocks("Q6_K", 16, 768),
    ]
    native, x = NativeBackend(dtype, False, 2, isa).linear(weights), random(110, 768)
    whole, expected = native(x), Backend(CPU, dtype).linear(weights)(x)
    share = 2e-6 if dtype == torch.float32 else 3e-5
    assert_close(whole, expected, atol=share * expected.abs().max().item(), rtol=0)
    for rows in (*range(1, 10), *range(30, 38)):
        assert torch.equal(native(x[3 : 3 + rows]), whole[3 : 3 + rows])


@pytest.mark.parametrize("outputs", [64, 37])
@pytest.mark.parametrize("kind", [each for each in KERNEL_TYPES if "FP8" not in each.upper()])
def test_linear_on_8_bit_activations(isa, kind, outputs):
    """Except in Q8_0, few rows and ragged matrices take the kernel for 16 bits."""
    weights, x = (
        [random_blocks(kind, outputs, 768), random_blocks("Q8_0", 32, 768)],
        random(110, 768),
    )
    x[1], x[2] = 0, x[2].sign()
    blocks = x.view(-1, 32)
    peaks = blocks.abs().amax(1, keepdim=True).clamp(min=1e-30)
    rounded = ((blocks * (torch.tensor(127.0) / peaks)).round() * peaks / 127).view_as(x)
    native = NativeBackend(torch.float16, False, 2, isa, activation_bits=8).linear(weights)
    whole, expected = native(x), Backend(CPU, torch.float32).linear(weights)(rounded)
    assert_close(whole, expected, atol=3e-5 * expected.abs().max().item(), rtol=0)
    for rows in (*range(1, 19), 30):
        assert torch.equal(native(x[2 : 2 + rows]), whole[2 : 2 + rows])


@pytest.mark.parametrize("kind", [*KERNEL_TYPES, None])
def test_a_tied_table_is_looked_up_in_the_copy_that_is_multiplied(isa, kind):
    table = random_blocks(kind, 37, width(kind, 288)) if kind else random(37, 60).half()
    look_up, head = NativeBackend(torch.float16, False, 2, isa).tied(table)
    tokens, values = torch.tensor([36, 0, 17, 17], dtype=torch.int32), dense(table).float()
    x, largest = random(3, table.shape[1]), values.abs().max().item()
    assert_close(look_up(tokens), values[tokens], atol=2e-7 * largest, rtol=0)
    assert_close(head(x), x @ values.T, atol=2e-3 * largest, rtol=0)
    with pytest.raises(IndexError):
        look_up(tokens + 1)


@pytest.mark.parametrize(("routing", "scores"), ROUTINGS)
def test_experts(isa, routing, scores):
    native = NativeBackend(torch.float32, False, 2, isa)
    whole = mix(native, routing, scores)
    assert_close(whole, mix(Backend(CPU, torch.float32), routing, scores), atol=2e-5, rtol=0)
    assert torch.equal(mix(native, routing, scores, slice(5, 6)), whole[5:6])


@pytest.mark.parametrize(("tiled", "taps"), [(False, 4), (True, 2)])
def test_delta_net(isa, tiled, taps):
    native, reference = (
        recur(backend, delta_spec(backend, tiled, taps=taps))
        for backend in (NativeBackend(torch.float32, False, 2, isa), Backend(CPU, torch.float32))
    )
    assert_close(native, reference, atol=1e-4, rtol=0)


@settings(max_examples=15)
@given(parents=trees)
def test_a_recurrent_tree_node_gets_the_bits_of_a_prompt_row(isa, parents):
    backend = NativeBackend(torch.float32, False, 2, isa)
    layer = backend.delta_net(delta_spec(backend, tiled=True), state_slots=2)
    projected = random(2 + len(parents), layer.spec.channels + 6 * 34)

    def run(rows, *segment):
        return layer(projected[rows], Layout([Segment([0, 0], *segment)], CPU))

    run([0, 1], 0, chain(2), 0, True)
    in_tree = run([*range(2, len(projected))], 2, parents, 0, False)
    for node in range(len(parents)):
        rows = [0, 1, *(2 + row for row in ancestors(parents, node))]
        assert torch.equal(in_tree[node], run(rows, 0, chain(len(rows)), 1, True)[-1])


def test_linear_refuses_a_tensor_that_it_would_misread(isa):
    linear = NativeBackend(torch.float32, False, 1, isa).linear([random(16, 32)])
    for x in (random(2, 31), random(32, 2).T, random(2, 32).half()):
        with pytest.raises(ValueError, match="expected a contiguous"):
            linear(x)


def test_rms_norm(isa):
    native, x = NativeBackend(torch.float32, False, 1, isa), random(5, 60)
    norm = native.norm(random(60), 1e-5)
    assert_close(native.rms_norm(x, norm), Backend(CPU, torch.float32).rms_norm(x, norm))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", SHAPES)
def test_attention(isa, dtype, shape):
    # A key that lies on a rounding boundary may be stored one step apart.
    atol = max(2e-5, 2 * torch.finfo(dtype).eps)
    native = attend(NativeBackend(dtype, False, 2, isa), *shape)
    assert_close(native, attend(Backend(CPU, dtype), *shape), atol=atol, rtol=0)


@pytest.mark.parametrize("cache", EIGHT_BITS)
def test_attention_over_an_8_bit_cache(isa, cache):
    native = NativeBackend(torch.float32, False, 2, isa, cache)
    reference = Backend(CPU, torch.float32, False, cache)
    assert torch.equal(cached_codes(native), cached_codes(reference))
    for shape in SHAPES:
        nearly_all_close(attend(native, *shape), attend(reference, *shape), 2e-5)


@pytest.mark.parametrize(
    ("window", "cache"), [(NO_WINDOW, "auto"), (5, "auto"), (NO_WINDOW, "int8"), (5, "fp8")]
)
@given(parents=trees)
def test_a_tree_node_gets_the_bits_of_a_prompt_row(isa, window, cache, parents):
    backend, context = NativeBackend(torch.float16, False, 2, isa, cache), 27
    spec = AttentionSpec(3, random(64, 2, 16), window=window)
    attention = backend.attention(spec, backend.cache(1, 8, 1, 32), 0)
    qkv = random(context + len(parents), 5 * 32)

    def run(rows, pages, cached, shape):
        return attention(qkv[rows], Layout([Segment(pages, cached, shape)], CPU))

    run([*range(context)], [0, 1, 2, 3], 0, chain(context))
    in_tree = run([*range(context, len(qkv))], [0, 1, 2, 3], context, parents)
    for node in range(len(parents)):
        rows = [*range(context), *(context + row for row in ancestors(parents, node))]
        assert torch.equal(in_tree[node], run(rows, [7, 6, 5, 4], 0, chain(len(rows)))[-1])


@pytest.mark.parametrize(
    ("heads", "dim", "window", "cache"),
    [(3, 64, NO_WINDOW, "auto"), (1, 80, 150, "auto"), (5, 48, NO_WINDOW, "int8")],
)
def test_a_long_prompt_gets_the_same_bits_in_chunks_of_any_size(isa, heads, dim, window, cache):
    rows, spec = 300, AttentionSpec(heads, random(300, 2, dim // 2), window=window)
    qkv, native = (
        random(rows, (heads + 2) * dim),
        NativeBackend(torch.float32, False, 2, isa, cache),
    )

    def run(backend, size):
        poison(memory := backend.cache(1, 19, 1, dim))
        attention, pages, out = backend.attention(spec, memory, 0), range(18, -1, -1), []
        for cached in range(0, rows, size):
            chunk = qkv[cached : cached + size].clone()
            out.append(attention(chunk, Layout([Segment(pages, cached, chain(len(chunk)))], CPU)))
        return torch.cat(out)

    whole = run(native, rows)
    nearly_all_close(whole, run(Backend(CPU, torch.float32, False, cache), rows), 2e-5)
    for size in (*range(1, 13), 131):
        assert torch.equal(run(native, size), whole)


@pytest.mark.parametrize("count", [1, 63, 49152])
def test_sampling_operators(isa, count):
    native, reference = NativeBackend(torch.float32, False, 1, isa), Backend(CPU, torch.float32)
    logits, key = 4 * random(count), noise_key(3, 9)
    for ids in (None, torch.arange(count, dtype=torch.int32) * 3):
        noisy = native.add_noise(logits, key, 0.8, ids)
        assert_close(noisy, reference.add_noise(logits, key, 0.8, ids), atol=1e-5, rtol=0)
    assert native.argmax(logits) == reference.argmax(logits)
    for k in (1, 8, 100):
        ours, expected = (backend.top_log_probs(logits, k) for backend in (native, reference))
        assert ours == (expected[0], pytest.approx(expected[1], abs=1e-4))

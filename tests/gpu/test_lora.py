"""Adapters on Triton, in graphs."""

import pytest
import torch

from paceline_kernels.gpu.matmul import MAX_ROWS
from paceline_kernels.layout import Layout, Segment, chain
from paceline_kernels.reference import Factors
from paceline_workers.requests import Request
from tests.gpu.device import HALF, LONG_IF_INTERPRETED, REFERENCE, close, triton
from tests.gpu.test_engines import engine_of
from tests.kernels.cases import random
from tests.support import ADAPTED, PROMPT, TINY, ReplayLink, finish, tokens_of, tree, with_adapters


@pytest.mark.parametrize(
    ("options", "gated", "rows"),
    [
        ({}, None, 3),
        ({}, "silu", 3),
        ({"quantized": True}, "silu", 3),
        ({"quantized": True}, None, MAX_ROWS),
        ({"deterministic": True}, None, 3),
    ],
)
def test_each_row_gets_its_own_adapter_before_the_gate(options, gated, rows):
    weights, results = [random(24, 64) / 8, random(24, 64).flip(0) / 8], []
    factors = {n: Factors(random(2 + n, 64) / 8, random(48, 2 + n)) for n in (1, 3)}
    segments = [Segment(range(16), 0, chain(rows if n else 1), adapter=n) for n in (3, 0, 2, 1)]
    for backend in triton(HALF, **options), REFERENCE:
        layout = Layout(segments, backend.device)
        x = backend.activations(random(layout.rows, 64))
        add_to = backend.activations(random(layout.rows, 24 if gated else 48))
        linear = backend.linear(weights, gated=gated)
        results.append(linear(x, add_to, backend.lora(factors)(x, layout)))
    close(*results, torch.bfloat16 if "quantized" in options else HALF)


@pytest.mark.parametrize("count", [pytest.param(5, marks=LONG_IF_INTERPRETED)])
def test_graphs_serve_any_mix_of_adapters(count):
    engine = engine_of(with_adapters(TINY, "all", "some"))
    for name, tokens in ADAPTED.items():
        request = Request(name, PROMPT, count, adapter=name.removeprefix("base"))
        engine.add(request, tree(3), ReplayLink([*PROMPT, *tokens]))
    commits = finish(engine)
    assert {name: tokens_of(each) for name, each in commits.items()} == {
        name: tokens[:count] for name, tokens in ADAPTED.items()
    }
    assert {shape.adapted for shape in engine.verifier.shapes} == {False, True}

"""Triton's DeltaNet against its reference, at awkward sizes."""

from dataclasses import replace
from random import Random

import pytest
import torch

from paceline_kernels.layout import Layout, Segment, chain
from paceline_kernels.reference import DeltaSpec
from tests.gpu.device import DEVICE, HALF, LONG_IF_INTERPRETED, ON_GPU, REFERENCE, close, triton
from tests.gpu.stories import PATH, stories, tell
from tests.kernels.cases import delta_spec, random, recur

DIM = 128 if ON_GPU else 16


def small_spec(backend, taps=4):
    floats = map(backend.floats, (random(taps, 3 * DIM), -random(1).exp() / 9, random(1)))
    return DeltaSpec(1, 1, DIM, DIM, False, *floats, backend.norm(random(DIM), 1e-6))


@pytest.mark.parametrize(
    ("tiled", "taps", "value_dim"),
    [pytest.param(False, 4, 40, marks=LONG_IF_INTERPRETED), (True, 2, 16)],
)
def test_delta_net(tiled, taps, value_dim):
    ours, expected = (
        recur(backend, delta_spec(backend, tiled, value_dim=value_dim, taps=taps))
        for backend in (triton(), REFERENCE)
    )
    close(ours, expected)


@pytest.mark.quick
@pytest.mark.parametrize("seed", range(3))
def test_random_trees_commit_in_all_layers_at_once(seed, monkeypatch):
    monkeypatch.setattr("paceline_kernels.gpu.delta._LAYERS_PER_COMMIT", 2)
    pick, results = Random(seed).randrange, []
    trees = [[-1, *(pick(max(0, row - reach), row) for row in range(1, 12))] for reach in (3, 12)]
    leaves = [pick(12), pick(12)]
    for backend in triton(), REFERENCE:
        spec = small_spec(backend, taps=3 + seed)
        layers = [backend.delta_net(replace(spec, decay=spec.decay * n), 2) for n in (1, 2, 3)]
        segments = [Segment([0, 0], 9, tree, state_slot) for state_slot, tree in enumerate(trees)]
        layout, outputs = Layout(segments, backend.device), []
        for index, layer in enumerate(layers):
            for held in layer.states, layer.tails:
                held.copy_(random(*held.shape) + index)
            outputs.append(layer(backend.floats(random(24, 4 * DIM + 2).roll(index)), layout))
        layers[0].commit_all(layers, layout, layout.packed.new_tensor(leaves))
        results.append(outputs + [held for x in layers for held in (x.states, x.tails)])
    for ours, expected in zip(*results, strict=True):
        close(ours, expected)


def test_a_row_has_the_same_bits_however_it_is_reached():
    backend, told = triton(), []
    inputs = backend.activations(random(5 + len(PATH) + 1, 4 * DIM + 2))
    for story in stories(prompt=5).values():
        for beside in 0, 3:
            layer = backend.delta_net(small_spec(backend), state_slots=2)
            outputs = tell(story, inputs, layer, layer.commit, beside)
            told.append((outputs, layer.states[1], layer.tails[1]))
    for each in told[1:]:
        torch.testing.assert_close(each, told[0], atol=0, rtol=0)


def test_padding_moves_no_state():
    backend = triton(HALF)
    layer = backend.delta_net(small_spec(backend), state_slots=2)
    layer.states.fill_(7), layer.tails.fill_(7)
    layout = Layout(
        [Segment([0], 0, chain(1), state_slot=1, settled=True)], DEVICE, rows=4, count=4
    )
    out = layer(backend.activations(random(4, 4 * DIM + 2)), layout)
    assert out[0].any()
    assert not out[1:].any()
    assert {*layer.states[0].unique().tolist(), *layer.tails[0].unique().tolist()} == {7}

"""The definitions that the fast paths are held to."""

import gguf
import torch
from hypothesis import given

from paceline_kernels.formats import to_q8
from paceline_kernels.layout import Layout, Segment
from paceline_kernels.noise import gumbel, noise_key
from tests.trees import ancestors, trees


@given(trees)
def test_intervals_are_the_ancestor_mask(parents):
    layout = Layout([Segment([5, 2], 7, parents)], torch.device("cpu"))
    positions, slots, enters, exits, _ = (field.tolist() for field in layout.by_row)
    for row in range(len(parents)):
        seen = [key for key in range(len(parents)) if enters[key] <= enters[row] < exits[key]]
        assert seen == ancestors(parents, row)
        assert positions[row] == 7 + len(seen) - 1
    assert slots == [*range(87, 96), *range(32, 48)][: len(parents)]


def test_q8_is_what_gguf_defines():
    weight = torch.randn(20, 96, generator=torch.Generator().manual_seed(0))
    weight[3] = 0
    kind = gguf.GGMLQuantizationType.Q8_0
    assert torch.equal(to_q8(weight).data, torch.from_numpy(gguf.quantize(weight.numpy(), kind)))


def test_noise_is_gumbel_and_independent_between_keys():
    ids = torch.arange(200_000)
    keys = [noise_key(1, 5), noise_key(1, 6), noise_key(2, 5), noise_key(1, 5, choice=1)]
    noise = torch.stack([gumbel(key, ids) for key in keys])
    assert (noise.mean(1) - 0.5772).abs().max() < 0.01
    assert (noise.var(1) - torch.pi**2 / 6).abs().max() < 0.03
    with_neighbours = torch.cat([noise, noise[:1].roll(1)])
    assert (torch.corrcoef(with_neighbours) - torch.eye(5)).abs().max() < 0.01


def test_noise_stays_as_it_is():
    """Users' seeded texts depend on these values."""
    assert noise_key(42, 7) == 0xF2562053B3979CF2
    expected = torch.tensor([0.3563, -0.9284, 0.0377])
    torch.testing.assert_close(
        gumbel(noise_key(42, 7), torch.arange(3)), expected, atol=1e-4, rtol=0
    )

"""Token choice against the plain way: sort, cut, and take the best under the same noise."""

import torch
from hypothesis import given, strategies

from paceline_kernels.noise import gumbel, noise_key, pack_noise
from paceline_workers.requests import Sampling
from paceline_workers.target.adjustments import adjust
from paceline_workers.target.sampling import choose, cut_offs, floors
from tests.support import backend

BACKEND = backend()
LOGITS = 2 * torch.randn(300, generator=torch.Generator().manual_seed(0))


@given(
    temperature=strategies.floats(0.05, 2),
    top_k=strategies.none() | strategies.integers(1, 400),
    top_p=strategies.sampled_from([1e-9, 0.1, 0.5, 0.9, 1.0]),
    seed=strategies.integers(-(2**63), 2**64 - 1),
)
def test_matches_sorting(temperature, top_k, top_p, seed):
    biased = LOGITS.clone()
    biased[5] += 4
    scaled, ids = (part[:top_k] for part in (biased.double() / temperature).sort(descending=True))
    chances = scaled.softmax(0)
    kept = (chances.cumsum(0) - chances < top_p) | (top_p == 1)
    sampling = Sampling(temperature, top_k, top_p, seed, {5: 4.0})
    for position in range(5):
        expected = ids[kept][(scaled + gumbel(noise_key(seed, position), ids))[kept].argmax()]
        assert choose(BACKEND, adjust(LOGITS, sampling, None), sampling, position) == expected
        noise = pack_noise([(noise_key(seed, position), temperature)])
        lowest = floors(biased[None], torch.tensor([temperature]), cut_offs([sampling]))
        assert BACKEND.choose(biased[None], noise, lowest) == expected


def test_a_vanishing_temperature_is_greedy():
    for top_p in (0.5, 1.0):
        assert choose(BACKEND, LOGITS, Sampling(1e-300, top_p=top_p), 0) == LOGITS.argmax()

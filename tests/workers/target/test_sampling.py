"""Token choice against the plain way: sort, cut, and take the best under the same noise."""

import torch
from hypothesis import given, strategies

from paceline_kernels.noise import gumbel, noise_key
from paceline_kernels.reference.sampling import adjust
from paceline_kernels.rules import RuleWriter
from paceline_workers.requests import ReasoningLimit, Request, Sampling
from paceline_workers.target.logits_processor import LogitsProcessor
from paceline_workers.target.sampling import choose, rule_of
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
    rule, entries = rule_of(sampling), LogitsProcessor(Request("a", [1], 1, sampling), 300).entries
    for position in range(5):
        expected = ids[kept][(scaled + gumbel(noise_key(seed, position), ids))[kept].argmax()]
        adjusted, writer = adjust(LOGITS, rule, entries, [], None), RuleWriter(1)
        assert choose(BACKEND, adjusted, sampling, position) == expected
        writer.write(0, rule, [noise_key(seed, position)], entries)
        assert BACKEND.choose(LOGITS[None], writer.packed(), *torch.zeros(3, 1).int()) == expected


def test_penalties_count_the_prompt_the_output_and_the_path():
    penalties = {"presence_penalty": 0.5, "frequency_penalty": 0.25, "repetition_penalty": 2}
    sampling = Sampling(logit_bias={0: 2, 3: -9}, **penalties)
    logits_processor = LogitsProcessor(Request("a", [0, 1, 1], 9, sampling, output=[2, 3, 3]), 6)
    adjusted = adjust(
        torch.full([6], 4.0), rule_of(sampling), logits_processor.entries, [3, 4], None
    )
    assert adjusted.tolist() == [3, 2, 2 - 0.75, -10 - 1.25, 2 - 0.75, 4]


def test_a_vanishing_temperature_is_greedy():
    for top_p in (0.5, 1.0):
        assert choose(BACKEND, LOGITS, Sampling(1e-300, top_p=top_p), 0) == LOGITS.argmax()


def test_the_end_of_reasoning_is_forced_even_if_it_is_an_early_stop():
    limits = {"min_tokens": 4, "reasoning_limit": ReasoningLimit(0, None, 5)}
    request = Request("a", [1], 9, stop_token_ids=frozenset([5]), **limits)
    assert LogitsProcessor(request, 32).mask_after(()) == bytes([1 << 5, 0, 0, 0])

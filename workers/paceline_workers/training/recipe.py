"""The choices that make a drafter: its data, its shape and its schedule."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from paceline_workers.checkpoints.target import TargetConfig
from paceline_workers.requests import Request, Sampling

# Where the features come from, as shares of the target's depth. The last tap is the final residual,
# from which training rebuilds the target's distribution.
_TAP_DEPTHS = (0.13, 0.53, 0.87, 1.0)
# Answers take these in turn, since users ask for both greedy and sampled text.
_TEMPERATURES = (0.0, 0.0, 0.8)


@dataclass(frozen=True)
class Recipe:
    answer_tokens: int = 160
    epochs: float = 2.0
    layers: int = 2
    block_size: int = 5
    draft_vocab_size: int = 6144
    markov_rank: int = 128
    anchors_per_step: int = 768
    learning_rate: float = 0.004


def taps_for(target: TargetConfig) -> tuple[int, ...]:
    return tuple(sorted({round(depth * target.stack.num_hidden_layers) for depth in _TAP_DEPTHS}))


def digest(*parts: object) -> str:
    """A name for stored work that changes whenever anything it was made from does."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def requests_for(
    prompts: Sequence[Sequence[int]], target: str, ends: frozenset[int], recipe: Recipe
) -> list[Request]:
    requests = []
    for index, prompt in enumerate(prompts):
        sampling = Sampling(_TEMPERATURES[index % len(_TEMPERATURES)], seed=index)
        name = digest(target, _TAP_DEPTHS, list(prompt), recipe.answer_tokens, sampling.temperature, index)
        requests.append(Request(name, prompt, recipe.answer_tokens, sampling, ends))
    return requests

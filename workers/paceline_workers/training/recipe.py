"""The choices that make a drafter: its data, its shape and its schedule."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from paceline_workers.checkpoints.drafter import DrafterConfig, LayerMask
from paceline_workers.checkpoints.stack import Rope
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
    epochs: float = 1.5
    """How many times, on average, each answer token serves as an anchor."""
    layers: int = 2
    block_size: int = 5
    draft_vocab_size: int = 6144
    markov_rank: int = 128
    window: int = 256
    """Positions that a row sees. Training covers them all, so long prompts draft as well."""
    answers_per_step: int = 14
    anchors_per_answer: int = 48
    learning_rate: float = 0.006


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
        name = digest(
            target, _TAP_DEPTHS, list(prompt), recipe.answer_tokens, sampling.temperature, index
        )
        requests.append(Request(name, prompt, recipe.answer_tokens, sampling, ends))
    return requests


def drafter_config(target: TargetConfig, recipe: Recipe, mask_token_id: int) -> DrafterConfig:
    """A few layers with the target's heads and a narrower MLP, and both of DSpark's heads."""
    rope = Rope(
        rope_theta=10_000.0, original_max_position_embeddings=target.stack.max_position_embeddings
    )
    changes = {
        "num_hidden_layers": recipe.layers,
        "intermediate_size": 64 * round(target.stack.hidden_size / 36),
        "attention_bias": False,
        "qk_norm": True,
        "rope": rope,
    }
    return DrafterConfig(
        stack=target.stack.model_copy(update=changes),
        masks=(LayerMask(window=recipe.window),) * recipe.layers,
        taps=taps_for(target),
        block_size=recipe.block_size,
        first_row=0,
        mask_token_id=mask_token_id,
        markov_rank=recipe.markov_rank,
        enable_confidence_head=True,
    )

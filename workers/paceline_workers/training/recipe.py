"""The choices that make a drafter: its data, its shape and its schedule."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from paceline_workers.checkpoints.drafters import BlockConfig
from paceline_workers.checkpoints.drafters.heads import Domino, Head, Markov
from paceline_workers.checkpoints.rope import Rope
from paceline_workers.checkpoints.stack import Attention, Layer, Mlp
from paceline_workers.checkpoints.targets import TargetConfig
from paceline_workers.requests import Request, Sampling

# Where the features come from, as shares of the target's depth. The last tap is the final residual,
# from which training rebuilds the target's distribution.
_TAP_DEPTHS = (0.13, 0.53, 0.87, 1.0)
# Answers take these in turn, since users ask for both greedy and sampled text.
_TEMPERATURES = (0.0, 0.0, 0.8)

HeadKind = Literal["dspark", "domino", "none"]


@dataclass(frozen=True)
class Recipe:
    answer_tokens: int = 160
    epochs: float = 1.5
    """How many times, on average, each answer token serves as an anchor."""
    layers: int = 2
    block_size: int = 5
    draft_vocab_size: int = 6144
    head: HeadKind = "dspark"
    head_rank: int = 128
    """The Markov head's rank, or the width of Domino's correction. Its GRU is twice as wide."""
    window: int = 256
    """Positions that a row sees. Training covers them all, so long prompts draft as well."""
    answers_per_step: int = 14
    anchors_per_answer: int = 64
    learning_rate: float = 0.0045
    mlp_ratio: float = 16 / 9
    """The MLP's width over the hidden size."""
    muon_rows: int | None = None
    """Muon works on bands of so many rows. Whole matrices can cost it more than the gradients."""
    recency: float = 0.0
    """An answer is drawn in proportion to its length, times its place in the list to this power."""


QUICK = Recipe(
    epochs=2,
    layers=1,
    block_size=3,
    draft_vocab_size=4096,
    answers_per_step=4,
    anchors_per_answer=96,
    learning_rate=0.003,
    mlp_ratio=1,
    muon_rows=128,
)
"""For minutes of training on a CPU, in which a small drafter gets further than a large one."""


def taps_for(target: TargetConfig) -> tuple[int, ...]:
    return tuple(sorted({round(depth * len(target.stack.layers)) for depth in _TAP_DEPTHS}))


def digest(*parts: object) -> str:
    """A name for stored work that changes whenever anything it was made from does."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:20]


def requests_for(
    prompts: Sequence[Sequence[int]],
    target: str,
    ends: frozenset[int],
    recipe: Recipe,
    first: int = 0,
) -> list[Request]:
    requests = []
    for index, prompt in enumerate(prompts, first):
        sampling = Sampling(_TEMPERATURES[index % len(_TEMPERATURES)], seed=index)
        sizes = recipe.answer_tokens, recipe.window
        name = digest(target, _TAP_DEPTHS, list(prompt), sizes, sampling.temperature, index)
        requests.append(Request(name, prompt, recipe.answer_tokens, sampling, ends))
    return requests


def drafter_config(target: TargetConfig, recipe: Recipe, mask_token_id: int) -> BlockConfig:
    """A few layers with the target's attention heads and a narrower MLP."""
    stack, rank = target.stack, recipe.head_rank
    sizes = {"num_attention_heads", "num_key_value_heads", "head_dim"}
    attention = Attention(
        **stack.attentions[0].model_dump(include=sizes),
        rope=Rope(
            rope_theta=10_000, original_max_position_embeddings=stack.max_position_embeddings
        ),
        qk_norm=True,
        causal=False,
        sliding_window=recipe.window,
    )
    mlp = Mlp(intermediate_size=64 * max(1, round(stack.hidden_size * recipe.mlp_ratio / 64)))
    heads: dict[HeadKind, Head] = {
        "dspark": Markov(markov_rank=rank, enable_confidence_head=True),
        "domino": Domino(gru_hidden_dim=2 * rank, emb_dim=rank),
    }
    return BlockConfig(
        stack=stack.with_plain_layers((Layer(mixer=attention, mlp=mlp),) * recipe.layers),
        taps=taps_for(target),
        block_size=recipe.block_size,
        first_row=0,
        mask_token_id=mask_token_id,
        input_embedding_scale=stack.embedding_scale,
        num_target_layers=len(stack.layers),
        vocab_size=target.vocab_size,
        head=heads.get(recipe.head),
    )

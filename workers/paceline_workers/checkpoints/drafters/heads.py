"""Descriptions of what may follow a drafter's backbone, each with its tensors."""

from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from paceline_workers.checkpoints.description import Description
from paceline_workers.checkpoints.weights import Shapes

MARKOV_IN = "markov_head.markov_w1.weight"
MARKOV_OUT = "markov_head.markov_w2.weight"
CONFIDENCE = "confidence_head.proj"
DOMINO_START = "domino.start"
SELECTOR_HIDDEN = "candidate_selector.hidden_projection"


def _affine(matrices: dict[str, tuple[int, int]], biased: bool = True) -> Shapes:
    weights: Shapes = {f"{name}.weight": shape for name, shape in matrices.items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in matrices.items() if biased}


class Markov(Description):
    """DSpark's correction for the token before a draft, and its confidence."""

    markov_rank: PositiveInt
    markov_head_type: Literal["vanilla", "gated", "rnn"] = "vanilla"
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = True

    def __str__(self) -> str:
        confidence = ", with confidence" if self.enable_confidence_head else ""
        return f"{self.markov_head_type} Markov of rank {self.markov_rank}{confidence}"

    def shapes(self, width: int, vocab_size: int, drafted: int) -> Shapes:
        rank, matrices = self.markov_rank, {}
        if self.markov_head_type == "gated":
            matrices["markov_head.gate_proj"] = (rank, width + rank)
        if self.markov_head_type == "rnn":
            matrices["markov_head.joint_proj"] = (3 * rank, width + 2 * rank)
        if self.enable_confidence_head:
            matrices[CONFIDENCE] = (1, width + rank * self.confidence_head_with_markov)
        return {MARKOV_IN: (vocab_size, rank), MARKOV_OUT: (drafted, rank)} | _affine(matrices)


class Domino(Description):
    """A GRU over the block's tokens so far."""

    gru_hidden_dim: PositiveInt
    emb_dim: PositiveInt
    pure_draft_prefix_len: NonNegativeInt = 0
    """How many leading drafts go uncorrected."""
    learned_start: bool = False
    """Lucebox's form, which also has biases."""

    def __str__(self) -> str:
        start = "a learned start and biases" if self.learned_start else "a zero start"
        return (
            f"GRU of width {self.gru_hidden_dim} with {start}, "
            f"correcting from draft {self.pure_draft_prefix_len + 1}"
        )

    def shapes(self, width: int, vocab_size: int, drafted: int) -> Shapes:
        state, inner = self.gru_hidden_dim, self.emb_dim
        matrices = {
            "domino.input": (3 * state, width),
            "domino.recurrent": (3 * state, state),
            "domino.hidden": (inner, width + state),
            "domino.output": (drafted, inner),
        }
        start: Shapes = {DOMINO_START: (state,)} if self.learned_start else {}
        return _affine(matrices, self.learned_start) | start


class Selector(Description):
    """DFlash2's rescoring of each row's best few tokens."""

    selector_rank: PositiveInt
    selector_top_k: PositiveInt

    def __str__(self) -> str:
        return f"selector of rank {self.selector_rank} over the best {self.selector_top_k}"

    def shapes(self, width: int, vocab_size: int, drafted: int) -> Shapes:
        return {
            "candidate_selector.predecessor_codebook": (vocab_size, self.selector_rank),
            "candidate_selector.successor_codebook": (vocab_size, self.selector_rank),
            f"{SELECTOR_HIDDEN}.weight": (self.selector_rank, width),
        }


Head = Markov | Domino | Selector

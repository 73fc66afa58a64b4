"""The one description that every target format resolves to."""

from dataclasses import dataclass
from pathlib import Path

from paceline_workers.checkpoints.stack import EMBEDDING, HEAD, Stack
from paceline_workers.checkpoints.weights import Shapes, Weights
from paceline_workers.errors import PacelineError


@dataclass(frozen=True)
class TargetConfig:
    source: Path
    """The folder or GGUF file, which also holds the tokenizer."""
    architecture: str
    """As a config.json's `model_type` names it."""
    stack: Stack
    vocab_size: int
    head: str
    """The name of the output matrix, which may be the embedding."""
    end_token_ids: frozenset[int]
    has_mtp_head: bool = False
    """Whether `--drafter mtp` finds one: by the tensors, or where those were not read, the keys."""

    def shapes(self) -> Shapes:
        table = (self.vocab_size, self.stack.hidden_size)
        return self.stack.shapes() | {EMBEDDING: table, self.head: table}


@dataclass(frozen=True)
class TargetCheckpoint:
    config: TargetConfig
    weights: Weights


def head_name(tied: bool) -> str:
    return EMBEDDING if tied else HEAD


def not_a_target(source: Path) -> PacelineError:
    return PacelineError(
        f"{source} is a drafter, not a target. Name the model that it was made for, "
        "and pass this as --drafter"
    )

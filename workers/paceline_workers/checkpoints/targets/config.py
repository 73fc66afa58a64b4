"""The one description that every target format resolves to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from paceline_workers.checkpoints.stack import EMBEDDING, HEAD, PER_LAYER_EMBEDDING, Stack
from paceline_workers.checkpoints.weights import Shapes, Stored, Weights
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
    suppressed_token_ids: frozenset[int] = frozenset()
    """Those that the checkpoint says must never be generated."""

    def shapes(self) -> Shapes:
        table = (self.vocab_size, self.stack.hidden_size)
        shapes = self.stack.shapes() | {EMBEDDING: table, self.head: table}
        if own := self.stack.hidden_size_per_layer_input:
            shapes[PER_LAYER_EMBEDDING] = self.vocab_size, len(self.stack.layers) * own
        return shapes


class StoredFactors(NamedTuple):
    """A LoRA adapter adds `b @ a` to a matrix. Its scale is part of `b`."""

    a: Stored
    b: Stored


Adapter = Mapping[str, StoredFactors]
"""By module."""


@dataclass(frozen=True)
class TargetCheckpoint:
    config: TargetConfig
    weights: Weights
    adapters: Mapping[str, Adapter] = field(default_factory=dict)
    """By name."""


def head_name(tied: bool) -> str:
    return EMBEDDING if tied else HEAD


def not_a_target(source: Path) -> PacelineError:
    return PacelineError(
        f"{source} is a drafter, not a target. Name the model that it was made for, "
        "and pass this as --drafter"
    )

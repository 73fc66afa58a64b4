"""Where a drafter meets its target: the embedding and head that it may borrow."""

from typing import NamedTuple

import torch
from torch import Tensor

from paceline_kernels.reference import Embedding, Linear
from paceline_workers.checkpoints.drafters import DrafterCheckpoint
from paceline_workers.checkpoints.drafters.checks import read_token_ids
from paceline_workers.checkpoints.stack import EMBEDDING, HEAD
from paceline_workers.checkpoints.targets import TargetCheckpoint
from paceline_workers.models.builder import Builder


class Tables(NamedTuple):
    embed: Embedding
    head: Linear
    token_ids: Tensor | None
    """With a reduced vocabulary, the target's id for each column of the logits."""


def drafter_tables(
    build: Builder,
    checkpoint: DrafterCheckpoint,
    target: TargetCheckpoint,
    embed: Embedding | None,
    head: Linear | None,
) -> Tables:
    """`embed` and `head` are a colocated target's own, to use in place of copies."""
    backend, weights = build.backend, checkpoint.weights
    ids = read_token_ids(checkpoint, target.config.vocab_size)
    if HEAD in weights:
        head = build.linear(["lm_head"])
    elif head is None or ids is not None:
        borrowed = target.weights.matrix(target.config.head)
        head = backend.linear([borrowed if ids is None else borrowed[ids]])
    if EMBEDDING in weights:
        embed = backend.embedding(weights.matrix(EMBEDDING))
    elif embed is None:
        embed = backend.embedding(target.weights.matrix(EMBEDDING))
    return Tables(embed, head, None if ids is None else ids.to(backend.device, torch.int32))

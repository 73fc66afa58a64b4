"""Heads: corrections to a draft's logits that know the tokens before it on its path.

Every tensor is [nodes, width], for nodes of one depth.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from paceline_kernels.reference import Embedding
from paceline_workers.checkpoints.drafters import heads
from paceline_workers.models.builder import Builder


class Node(NamedTuple):
    """The places of some drafts."""

    depth: int
    previous: Tensor
    """[nodes]: the token before each, which at depth 0 is the anchor."""
    hidden: Tensor
    base_logits: Tensor


class Head(ABC):
    start: Tensor
    """[1, width]: the state before the anchor."""
    confident = False
    """Whether it has a confidence head."""

    @abstractmethod
    def correct(self, node: Node, state: Tensor) -> tuple[Tensor, Tensor]:
        """The node's logits, and the state that the drafts after it inherit."""

    def confidence(self, node: Node) -> Tensor:
        """[nodes, 1]: the chance that the best draft is accepted, or 1 if the head cannot say."""
        return torch.ones_like(node.hidden[:, :1], dtype=torch.float32)


class MarkovHead(Head):
    def __init__(self, build: Builder, described: heads.Markov) -> None:
        self._described, self._kind = described, described.markov_head_type
        self._table = build.backend.embedding(build.weights[heads.MARKOV_IN])
        self._to_logits = build.linear(["markov_head.markov_w2"])
        if self._kind != "vanilla":
            mixer = "gate_proj" if self._kind == "gated" else "joint_proj"
            self._mix = build.linear([f"markov_head.{mixer}"])
        self.confident = described.enable_confidence_head
        if self.confident:
            self._confidence = build.linear([heads.CONFIDENCE])
        self.start = build.backend.activations(torch.zeros(1, described.markov_rank))

    def correct(self, node: Node, state: Tensor) -> tuple[Tensor, Tensor]:
        message = self._table(node.previous)
        if self._kind == "gated":
            message = self._mix(torch.cat([node.hidden, message], dim=1)).sigmoid() * message
        elif self._kind == "rnn":
            joint = self._mix(torch.cat([state, message, node.hidden], dim=1))
            keep, update, out = joint.chunk(3, dim=1)
            message, state = out.tanh(), torch.lerp(update.tanh(), state, keep.sigmoid())
        return self._to_logits(message, node.base_logits.clone()), state

    def confidence(self, node: Node) -> Tensor:
        if not self.confident:
            return super().confidence(node)
        seen = node.hidden
        if self._described.confidence_head_with_markov:
            seen = torch.cat([seen, self._table(node.previous)], dim=1)
        return self._confidence(seen).float().sigmoid()


class DominoHead(Head):
    def __init__(self, build: Builder, described: heads.Domino, embed: Embedding) -> None:
        self._embed, self._uncorrected = embed, described.pure_draft_prefix_len
        self._input, self._recurrent, self._hidden, self._output = (
            build.linear([f"domino.{name}"]) for name in ("input", "recurrent", "hidden", "output")
        )
        learned, zero = described.learned_start, torch.zeros(described.gru_hidden_dim)
        self.start = build.backend.activations(
            build.floats(heads.DOMINO_START) if learned else zero
        )[None]

    def correct(self, node: Node, state: Tensor) -> tuple[Tensor, Tensor]:
        fed = self._input(self._embed(node.previous)).unflatten(1, (3, -1))
        carried = self._recurrent(state).unflatten(1, (3, -1))
        reset, update = (fed[:, :2] + carried[:, :2]).sigmoid().unbind(1)
        state = torch.lerp((fed[:, 2] + reset * carried[:, 2]).tanh(), state, update)
        if node.depth < self._uncorrected:
            return node.base_logits, state
        inner = functional.silu(self._hidden(torch.cat([node.hidden, state], dim=1)))
        return self._output(inner, node.base_logits.clone()), state


class SelectorHead(Head):
    def __init__(self, build: Builder, described: heads.Selector, token_ids: Tensor | None) -> None:
        self._top_k, self._token_ids = described.selector_top_k, token_ids
        self._predecessors, self._successors = (
            build.backend.embedding(build.weights[f"candidate_selector.{side}_codebook"])
            for side in ("predecessor", "successor")
        )
        self._project = build.linear([heads.SELECTOR_HIDDEN])
        self.start = build.backend.activations(torch.zeros(1, 1))

    def correct(self, node: Node, state: Tensor) -> tuple[Tensor, Tensor]:
        scores, columns = node.base_logits.topk(min(self._top_k, node.base_logits.shape[1]))
        tokens = columns if self._token_ids is None else self._token_ids[columns]
        candidates = self._successors(tokens.flatten()).unflatten(0, tokens.shape)
        query = self._predecessors(node.previous) * self._project(node.hidden)
        scores = scores + (candidates @ query[..., None])[..., 0]
        return torch.full_like(node.base_logits, -torch.inf).scatter_(1, columns, scores), state


def build_head(
    build: Builder, described: heads.Head | None, embed: Embedding, token_ids: Tensor | None
) -> Head | None:
    match described:
        case heads.Markov():
            return MarkovHead(build, described)
        case heads.Domino():
            return DominoHead(build, described, embed)
        case heads.Selector():
            return SelectorHead(build, described, token_ids)
    return None

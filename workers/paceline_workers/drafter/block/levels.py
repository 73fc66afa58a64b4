"""A batch of blocks as a search sees it, where a head corrects each node by its own path."""

import torch
from torch import Tensor

from paceline_workers.drafter.beam import Level
from paceline_workers.models.heads import Head, Node


class HeadLevels:
    def __init__(self, head: Head, hidden: Tensor, logits: Tensor, confident: bool) -> None:
        """Both tensors are [requests, depth, width]."""
        self._head, self._hidden, self._logits = head, hidden, logits
        self._confident = confident and head.confident
        self._requests = torch.arange(len(hidden), device=hidden.device)
        self._states = head.start.expand(len(hidden), -1)

    def expand(self, depth: int, tokens: Tensor, parents: Tensor) -> Level:
        self._requests = requests = self._requests[parents]
        node = Node(depth, tokens, self._hidden[requests, depth], self._logits[requests, depth])
        logits, self._states = self._head.correct(node, self._states[parents])
        return Level(logits, self._head.confidence(node) if self._confident else None)

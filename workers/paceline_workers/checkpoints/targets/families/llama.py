"""Llama and Mistral. In GGUF, both are `llama`."""

import re

import numpy as np

from paceline_workers.checkpoints.targets.families.base import Family
from paceline_workers.checkpoints.weights import Shapes, Weights


class Llama(Family):
    defaults = {"use_sliding_window": False}
    end_tokens = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")
    gguf_architecture = "llama"

    def convert_gguf(self, weights: Weights) -> None:
        super().convert_gguf(weights)
        restore_rotary_halves(weights, self.stack.shapes(), self.stack.attentions[0].head_dim)


class Mistral(Family):
    defaults = {"sliding_window": 4096}


def restore_rotary_halves(weights: Weights, shapes: Shapes, head_dim: int) -> None:
    """llama.cpp's converter interleaves the two rotary halves of each head's queries and keys."""
    for name, shape in shapes.items():
        if re.search(r"\.[qk]_proj\.", name):
            rows = np.arange(shape[0]).reshape(-1, head_dim // 2, 2)
            weights.stored[name] = weights.take(name, shape).pick(rows.mT.flatten(), shape)

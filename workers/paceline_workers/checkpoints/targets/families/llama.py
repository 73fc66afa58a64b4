"""Llama, Mistral and Mixtral. In GGUF, all three are `llama`."""

import re

import numpy as np

from paceline_workers.checkpoints.gguf_file import GgufFile
from paceline_workers.checkpoints.targets.families.base import Family
from paceline_workers.checkpoints.weights import Shapes, Weights


class Llama(Family):
    defaults = {"use_sliding_window": False}
    end_tokens = ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")
    gguf_architecture = "llama"

    @classmethod
    def reads(cls, file: GgufFile) -> bool:
        sparse = file.get("expert_count", int, 0) > 0
        return super().reads(file) and sparse == (cls.experts is not None)

    def convert_gguf(self, weights: Weights) -> None:
        super().convert_gguf(weights)
        restore_rotary_halves(weights, self.stack.shapes(), self.stack.attentions[0].head_dim)


class Mistral(Family):
    defaults = {"sliding_window": 4096}


class Mixtral(Llama):
    defaults = {"rope_theta": 1e6, "rms_norm_eps": 1e-5}
    experts = {"norm_topk_prob": True}
    aliases = {**Family.aliases, "moe_intermediate_size": "intermediate_size"}
    folder_names = {
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
    }


def restore_rotary_halves(weights: Weights, shapes: Shapes, head_dim: int) -> None:
    """llama.cpp's converter interleaves the two rotary halves of each head's queries and keys."""
    for name, shape in shapes.items():
        if re.search(r"\.[qk]_proj\.", name):
            rows = np.arange(shape[0]).reshape(-1, head_dim // 2, 2)
            weights.stored[name] = weights.take(name, shape).pick(rows.mT.flatten(), shape)

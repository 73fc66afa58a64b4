"""Qwen3-Next: the layers of Qwen3.5's mixture, with the recurrent projections in another order."""

from collections.abc import Sequence

import numpy as np

from paceline_workers.checkpoints.gguf_file import GgufFile
from paceline_workers.checkpoints.stack import DeltaNet
from paceline_workers.checkpoints.targets.families import qwen3_5
from paceline_workers.checkpoints.targets.families.base import Keys
from paceline_workers.checkpoints.weights import Weights


class Qwen3Next(qwen3_5.Moe):
    defaults = {**qwen3_5.Moe.defaults, "norm_topk_prob": True, "mtp_num_hidden_layers": 1}
    experts = {"shared_expert_gate": True}
    gguf_architecture = "qwen3next"
    gguf_names = {
        **qwen3_5.Moe.gguf_names,
        "blk.#.ssm_in": "layers.#.linear_attn.in_proj_qkvz",
        "blk.#.ssm_ba": "layers.#.linear_attn.in_proj_ba",
    }

    @classmethod
    def gguf_keys(cls, file: GgufFile, common: Keys, layers: range) -> Keys:
        return {**super().gguf_keys(file, common, layers), "tiled_value_heads": False}

    def convert_gguf(self, weights: Weights) -> None:
        self._sort_rows(weights)
        super().convert_gguf(weights)

    def convert_folder(self, weights: Weights) -> None:
        self._sort_rows(weights)
        super().convert_folder(weights)

    def _sort_rows(self, weights: Weights) -> None:
        """A merged matrix has all the parts of one key head, then all those of the next."""
        for index, layer in enumerate(self.stack.layers):
            if not isinstance(mixer := layer.mixer, DeltaNet):
                continue
            heads, keys = mixer.linear_num_key_heads, mixer.linear_key_head_dim
            values, group = mixer.value_width // heads, mixer.linear_num_value_heads // heads
            for merged, parts in ("qkvz", (keys, keys, values, values)), ("ba", (group, group)):
                if (name := f"layers.{index}.linear_attn.in_proj_{merged}.weight") in weights:
                    shape = heads * sum(parts), self.stack.hidden_size
                    rows = _by_part(heads, parts)
                    weights.stored[name] = weights.take(name, shape).pick(rows, shape)


def _by_part(heads: int, parts: Sequence[int]) -> list[int]:
    rows = np.arange(heads * sum(parts)).reshape(heads, -1)
    return [int(row) for part in np.hsplit(rows, np.cumsum(parts)) for row in part.flat]

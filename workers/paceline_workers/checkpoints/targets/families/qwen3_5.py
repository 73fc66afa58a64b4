"""Qwen3.5 and 3.6: gated DeltaNet layers, and gated attention in every few."""

from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from paceline_workers.checkpoints.description import Description, parse
from paceline_workers.checkpoints.gguf_file import GgufFile
from paceline_workers.checkpoints.gguf_names import inverse, translate
from paceline_workers.checkpoints.stack import Attention, DeltaNet
from paceline_workers.checkpoints.targets.families.base import Family, Keys, add_one_to_norms
from paceline_workers.checkpoints.targets.families.qwen import Qwen3
from paceline_workers.checkpoints.targets.merged import MERGES
from paceline_workers.checkpoints.weights import Weights

# In a recurrent layer of a GGUF file, two of attention's names mean something else.
_RECURRENT = {
    "layers.#.self_attn.qkv_proj": "layers.#.linear_attn.in_proj_qkv",
    "layers.#.self_attn.g_proj": "layers.#.linear_attn.in_proj_z",
}


class _OutputGate(Description):
    output_gate_type: Literal["swish", "silu"] = "silu"


class Dense(Family):
    defaults = {"partial_rotary_factor": 0.25, "full_attention_interval": 4}
    attention = {"qk_norm": True, "gate": "sigmoid"}
    end_tokens = Qwen3.end_tokens
    mtp = True
    merges = MERGES | {
        "linear_attn.in_proj_qkvz": ("linear_attn.in_proj_qkv", "linear_attn.in_proj_z"),
        "linear_attn.in_proj_ba": ("linear_attn.in_proj_b", "linear_attn.in_proj_a"),
    }
    gguf_architecture = "qwen35"
    gguf_names = {
        "blk.#.attn_qkv_gate": "layers.#.linear_attn.in_proj_qkvz",
        "blk.#.ssm_beta_alpha": "layers.#.linear_attn.in_proj_ba",
        "blk.#.ssm_beta": "layers.#.linear_attn.in_proj_b",
        "blk.#.ssm_alpha": "layers.#.linear_attn.in_proj_a",
        "blk.#.ssm_conv1d": "layers.#.linear_attn.conv1d",
        "blk.#.ssm_norm": "layers.#.linear_attn.norm",
        "blk.#.ssm_out": "layers.#.linear_attn.out_proj",
        "blk.#.ssm_dt.bias": "layers.#.linear_attn.dt_bias",
        "blk.#.ssm_a": "layers.#.linear_attn.decay",
    }

    def __init__(self, config: Keys, source: Path) -> None:
        super().__init__(config, source)
        parse(_OutputGate, config, source)  # Refuses any other gate.

    @classmethod
    def gguf_keys(cls, file: GgufFile, common: Keys, layers: range) -> Keys:
        value_heads = file.require("ssm.time_step_rank", int)
        recurrent = file.get("attention.recurrent_layers", list[bool], [])[: len(layers)]
        return {
            "full_attention_interval": file.get("full_attention_interval", int, 4),
            "layer_types": [f"{'linear' if r else 'full'}_attention" for r in recurrent] or None,
            "linear_conv_kernel_dim": file.require("ssm.conv_kernel", int),
            "linear_key_head_dim": file.require("ssm.state_size", int),
            "linear_num_key_heads": file.require("ssm.group_count", int),
            "linear_num_value_heads": value_heads,
            "linear_value_head_dim": file.require("ssm.inner_size", int) // max(value_heads, 1),
            "tiled_value_heads": True,
        }

    def convert_gguf(self, weights: Weights) -> None:
        recurrent, spell = tuple(self._layers_of(DeltaNet)), weights.spell
        weights.rename(
            lambda name: translate(name, _RECURRENT) if name.startswith(recurrent) else name
        )
        weights.spell = lambda name: spell(translate(name, inverse(_RECURRENT)))
        self._separate_gates(weights)
        super().convert_gguf(weights)

    def convert_folder(self, weights: Weights) -> None:
        self._separate_gates(weights)
        super().convert_folder(weights)
        shapes = self.stack.shapes()
        for layer in self._layers_of(DeltaNet):
            at = f"{layer}linear_attn"
            channels, taps = shapes[f"{at}.conv1d.weight"]
            kernel = weights.take(f"{at}.conv1d.weight", (channels, 1, taps))
            logarithm = weights.take(f"{at}.A_log", shapes[f"{at}.decay"])
            weights.stored[f"{at}.conv1d.weight"] = kernel.pick((slice(None), 0), (channels, taps))
            weights.stored[f"{at}.decay"] = logarithm.convert(lambda a_log: -a_log.exp())
        add_one_to_norms(weights)

    def _separate_gates(self, weights: Weights) -> None:
        """Each head's gate is stored after its query."""
        shapes = self.stack.shapes()
        for layer in self._layers_of(Attention):
            q, k, v, g, qkv = (f"{layer}self_attn.{x}_proj.weight" for x in (*"qkvg", "qkv"))
            packed = (2 * shapes[q][0], self.stack.hidden_size)
            weights.split(qkv, {q: packed, k: shapes[k], v: shapes[v]})
            both = weights.take(q, packed)
            rows = np.arange(packed[0]).reshape(-1, 2, self.stack.attentions[0].head_dim)
            for side, name in enumerate((q, g)):
                weights.stored[name] = both.pick(rows[:, side].flatten(), shapes[q])

    def _layers_of(self, mixer: type) -> Iterator[str]:
        for index, layer in enumerate(self.stack.layers):
            if isinstance(layer.mixer, mixer):
                yield f"layers.{index}."


class Moe(Dense):
    experts = {"norm_topk_prob": True, "shared_expert_gate": True}
    gguf_architecture = "qwen35moe"

    def convert_gguf(self, weights: Weights) -> None:
        super().convert_gguf(weights)
        for index in range(len(self.stack.layers)):
            weights.restore_row(f"layers.{index}.mlp.shared_expert_gate.weight")

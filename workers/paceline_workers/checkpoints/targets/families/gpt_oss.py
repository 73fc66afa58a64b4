"""gpt-oss: attention with sinks that slides in every other layer, and experts with biases."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

from paceline_kernels.formats.fp4 import MXFP4, to_mxfp4
from paceline_workers.checkpoints.description import Description, parse
from paceline_workers.checkpoints.gguf_file import GgufFile
from paceline_workers.checkpoints.targets.families.base import Family, Keys
from paceline_workers.checkpoints.weights import Shape, Stored, Weights
from paceline_workers.errors import PacelineError

# Each stored matrix, and which of its rows are which part's.
_MATRICES = {
    "gate_up": {"gate": slice(0, None, 2), "up": slice(1, None, 2)},
    "down": {"down": slice(None)},
}


class _Activation(Description):
    """The kernels have these two as constants."""

    swiglu_alpha: Literal[1.702] = 1.702  # type: ignore[valid-type]
    swiglu_limit: Literal[7] = 7


class GptOss(Family):
    defaults = {
        "rope_theta": 150_000.0,
        "rms_norm_eps": 1e-5,
        "attention_bias": True,
        "sliding_window": 128,
    }
    sliding_period = 2
    attention = {"qk_norm": False, "sinks": True}
    experts = {"norm_topk_prob": True, "biased": True}
    aliases = {**Family.aliases, "moe_intermediate_size": "intermediate_size"}
    end_tokens = ("<|return|>", "<|call|>", "<|endoftext|>")
    folder_names = {r"\.router\.": ".gate.", r"_proj_bias$": "_proj.bias"}
    gguf_architecture = "gpt-oss"
    gguf_names = {"blk.#.attn_sinks.weight": "layers.#.self_attn.sinks"}

    def stack_fields(self) -> Keys:
        parse(_Activation, self.config, self.source)
        return {"activation": "clamped"}

    @classmethod
    def gguf_keys(cls, file: GgufFile, common: Keys, layers: range) -> Keys:
        """Most files are older than the key for YaRN's truncation."""
        truncate = file.get("rope.scaling.yarn_truncate", bool, False)
        return {"rope_parameters": common["rope_parameters"] | {"truncate": truncate}}

    def convert_folder(self, weights: Weights) -> None:
        shapes = self.stack.shapes()
        for index in range(len(self.stack.layers)):
            at = f"layers.{index}.mlp.experts"
            for merged, parts in _MATRICES.items():
                names = {f"{at}.{part}_proj": rows for part, rows in parts.items()}
                shape = shapes[f"{next(iter(names))}.weight"]
                _separate(weights, f"{at}.{merged}_proj", names, shape)


def _separate(weights: Weights, merged: str, parts: Mapping[str, slice], shape: Shape) -> None:
    """`shape` is each part's. Unless they are in MXFP4, the matrices are stored transposed."""
    experts, outputs, inputs = shape
    height, groups = outputs * len(parts), inputs // MXFP4.block
    bias = weights.take(f"{merged}.bias", (experts, height))
    if f"{merged}_blocks" in weights:
        stored = weights.take(f"{merged}_blocks", (experts, height, groups, MXFP4.block // 2))
        scales = weights.take(f"{merged}_scales", (experts, height, groups))
        if {stored.type, scales.type} != {"U8"}:
            raise PacelineError(
                f"{weights.source}: {stored.name} and its scales must be of type U8"
            )
    else:
        stored, scales = weights.take(f"{merged}.weight", (experts, inputs, height)), None
    for part, rows in parts.items():
        weights.stored[f"{part}.bias"] = bias.pick((slice(None), rows), shape[:2])
        weights.stored[f"{part}.weight"] = replace(_rows_of(stored, scales, rows), shape=shape)


def _rows_of(stored: Stored, scales: Stored | None, rows: slice) -> Stored:
    if scales is None:
        return replace(stored, read=lambda: stored.values().mT[:, rows].contiguous())
    return replace(
        stored,
        type=MXFP4.name,
        read=lambda: to_mxfp4(stored.values()[:, rows].flatten(-2), scales.values()[:, rows]),
    )

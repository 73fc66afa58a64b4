"""Phi-3, 3.5 and 4: Llama's layers in merged matrices, and often LongRoPE."""

from pydantic import Field

from paceline_workers.checkpoints.description import Description, parse
from paceline_workers.checkpoints.gguf_file import GgufFile
from paceline_workers.checkpoints.rope import Rope, read_rope
from paceline_workers.checkpoints.targets.families.base import Family, Keys
from paceline_workers.checkpoints.targets.merged import MERGES
from paceline_workers.checkpoints.weights import Weights

_FACTORS = {"short_factor": "rope_factors_short.weight", "long_factor": "rope_factors_long.weight"}


class _Scaling(Description):
    original_max_position_embeddings: int = Field(4096, gt=1)
    rope_parameters: Keys = {}
    rope_scaling: Keys = {}


class Phi3(Family):
    defaults = {"rms_norm_eps": 1e-5}
    end_tokens = ("<|end|>", "<|endoftext|>", "<|im_end|>")
    merges = MERGES | {"mlp.gate_up_proj": ("mlp.gate_proj", "mlp.up_proj")}
    gguf_architecture = "phi3"
    gguf_names = {"blk.#.ffn_up": "layers.#.mlp.gate_up_proj"}

    def rope(self, layer_type: str) -> Rope:
        """Older configs call LongRoPE `su` or `yarn`, and leave its factor to be worked out."""
        keys = parse(_Scaling, self.config, self.source)
        stated, trained = (
            keys.rope_scaling or keys.rope_parameters,
            keys.original_max_position_embeddings,
        )
        if "long_factor" not in stated:
            return super().rope(layer_type)
        scaling = {"factor": self.keys.max_position_embeddings / trained, **stated}
        scaling |= {"rope_type": "longrope", "original_max_position_embeddings": trained}
        return read_rope(self.config | {"rope_scaling": scaling}, layer_type, self.source)

    @classmethod
    def gguf_keys(cls, file: GgufFile, common: Keys, layers: range) -> Keys:
        if not (held := {k: name for k, name in _FACTORS.items() if name in file.tensors()}):
            return {}
        trained = file.require("rope.scaling.original_context_length", int)
        return {
            "original_max_position_embeddings": trained,
            "rope_scaling": {key: file.floats(name) for key, name in held.items()}
            | {"attention_factor": file.get("rope.scaling.attn_factor", float, None)},
        }

    def convert_gguf(self, weights: Weights) -> None:
        weights.rename(lambda name: None if name in _FACTORS.values() else name)
        super().convert_gguf(weights)

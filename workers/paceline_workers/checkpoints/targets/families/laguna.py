"""Laguna: gated attention that slides in most layers, and experts chosen by sigmoid scores."""

from typing import Any, Literal

from paceline_workers.checkpoints.description import Description, parse
from paceline_workers.checkpoints.gguf_file import GgufFile
from paceline_workers.checkpoints.stack import Attention, DeltaNet
from paceline_workers.checkpoints.targets.families.base import Family, Keys
from paceline_workers.errors import PacelineError


class _Gating(Description):
    gating: Literal[True, "per-head", False, "per-element"] = False


class Laguna(Family):
    defaults = {
        "use_sliding_window": False,
        "gating": True,
        "norm_topk_prob": True,
        "mlp_only_layers": [0],
    }
    attention = {"qk_norm": True, "gate": "softplus"}
    experts = {"sigmoid_scores": True}
    end_tokens = ("\u3008|EOS|\u3009", "</assistant>")
    folder_names = {
        r"\.shared_experts\.": ".shared_expert.",
        r"\.experts\.e_score": ".gate.e_score",
    }
    gguf_architecture = "laguna"
    gguf_names = {"blk.#.exp_probs_b.bias": "layers.#.mlp.gate.e_score_correction_bias"}

    def mixer(self, index: int, **particular: Any) -> Attention | DeltaNet:
        gating = parse(_Gating, self.config, self.source).gating
        return super().mixer(index, gate_per_head=gating in (True, "per-head"), **particular)

    @classmethod
    def gguf_keys(cls, file: GgufFile, common: Keys, layers: range) -> Keys:
        if (scoring := file.get("expert_gating_func", int, 2)) != 2:
            raise PacelineError(
                f"{file.path}: laguna.expert_gating_func is {scoring}, but must be 2, for sigmoid"
            )
        head_dim, window = max(common["head_dim"], 1), common["sliding_window"]
        sliding = {
            "rope_theta": window and file.require("rope.freq_base_swa", float),
            "partial_rotary_factor": file.get("rope.dimension_count_swa", int, head_dim) / head_dim,
        }
        gate = file.tensors().get("blk.0.attn_gate.weight")
        # The file does not give the pattern: every fourth layer is full, from the first.
        kinds = [f"{'sliding' if window and i % 4 else 'full'}_attention" for i in layers]
        return {
            "layer_types": kinds,
            "rope_parameters": {
                "full_attention": common["rope_parameters"],
                "sliding_attention": sliding,
            },
            "mlp_only_layers": list(layers[: file.get("leading_dense_block_count", int, 1)]),
            "gating": gate is None or gate.shape[0] <= common["num_attention_heads"],
        }

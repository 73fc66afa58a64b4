"""Drafters in Lucebox's GGUF layout."""

from paceline_workers.checkpoints import gguf_names
from paceline_workers.checkpoints.backbone import MAX_LAYERS
from paceline_workers.checkpoints.drafters.checks import check_flag
from paceline_workers.checkpoints.drafters.config import BlockCheckpoint
from paceline_workers.checkpoints.drafters.heads import (
    CONFIDENCE,
    DOMINO_START,
    MARKOV_IN,
    MARKOV_OUT,
)
from paceline_workers.checkpoints.drafters.resolve import GATE, head_in, resolve
from paceline_workers.checkpoints.gguf_file import GgufFile
from paceline_workers.checkpoints.overrides import Overrides
from paceline_workers.checkpoints.targets import TargetConfig
from paceline_workers.checkpoints.weights import Weights
from paceline_workers.errors import PacelineError

ARCHITECTURES = ("qwen35-dflash-draft", "dflash-draft", "gemma4-dflash-draft")
_LAGUNA_WINDOW = 2048  # What Lucebox itself assumes.

DOMINO_TENSORS = {
    "dflash.domino.start": DOMINO_START,
    "dflash.domino.gru.weight_ih": "domino.input.weight",
    "dflash.domino.gru.bias_ih": "domino.input.bias",
    "dflash.domino.gru.weight_hh": "domino.recurrent.weight",
    "dflash.domino.gru.bias_hh": "domino.recurrent.bias",
    "dflash.domino.head.w1": "domino.hidden.weight",
    "dflash.domino.head.b1": "domino.hidden.bias",
    "dflash.domino.head.w2": "domino.output.weight",
    "dflash.domino.head.b2": "domino.output.bias",
}
HEAD_TENSORS = DOMINO_TENSORS | {
    "dflash.dspark.markov.w1": MARKOV_IN,
    "dflash.dspark.markov.w2": MARKOV_OUT,
    "dflash.dspark.confidence": CONFIDENCE,
}
_TENSORS = gguf_names.TENSORS | HEAD_TENSORS
_TENSORS |= {
    "dflash.fc": "fc",
    "dflash_fc": "fc",
    "dflash.hidden_norm": "hidden_norm",
    "dflash_hidden_norm": "hidden_norm",
    "dflash.aux_hidden_norm.#": "aux_hidden_norms.#",
}
_FLAGS = {
    "domino.enabled": DOMINO_START,
    "dspark.enabled": MARKOV_IN,
    "dspark.confidence.enabled": f"{CONFIDENCE}.weight",
}
# Keys that repeat a dimension of a tensor.
_SIZES = {
    "n_target_features": ("fc.weight", -1),
    "domino.gru_hidden_dim": ("domino.recurrent.weight", -1),
    "domino.emb_dim": ("domino.hidden.weight", 0),
    "domino.vocab_size": ("domino.output.weight", 0),
    "dspark.markov_rank": (MARKOV_IN, -1),
    "dspark.vocab_size": (MARKOV_IN, 0),
    "dspark.confidence_dim": (f"{CONFIDENCE}.weight", -1),
}


def read(file: GgufFile, target: TargetConfig | None, overrides: Overrides) -> BlockCheckpoint:
    weights = gguf_names.read_weights(file, _TENSORS)
    weights.restore_row(f"{CONFIDENCE}.weight")
    _check_keys(file, weights)
    backbone = gguf_names.read_backbone(file, file.require("attention.head_count", int))
    width, layers = max(backbone["hidden_size"], 1), min(backbone["num_hidden_layers"], MAX_LAYERS)
    count = weights.size("fc.weight", -1) // width  # `n_target_layers` is sometimes the depth.
    norms = [f"aux_hidden_norms.{tap}.weight" for tap in range(count)]
    weights.stack(norms, "aux_hidden_norms.weight", (count, width))
    laguna = GATE in weights or "aux_hidden_norms.weight" in weights
    ids = file.get("dflash.target_layer_ids", list[int], None) or _default_ids(count, target)
    stated = {
        "taps": [index + 1 for index in ids],
        "block_size": file.get("dflash.block_size", int, None),
        "first_row": 1,
        "mask_token_id": file.get("dflash.mask_token_id", int, None),
        "vocab_size": file.get("vocab_size", int, None),
        "final_logit_softcapping": file.get("final_logit_softcapping", float, None),
        "head": head_in(weights, width, learned_start=True),
        "tap_norms": "aux_hidden_norms.weight" in weights,
        "context_norm": laguna or file.get("dflash.context_kv_layer_norm", bool, False),
    }
    for_laguna = laguna or (target is not None and target.architecture == "laguna")
    assumed = for_laguna and not (overrides.window or backbone["sliding_window"])
    if assumed:
        backbone["sliding_window"] = _LAGUNA_WINDOW
    window = overrides.window or backbone["sliding_window"]
    config = resolve(
        *(file.path, backbone, stated, overrides),
        sliding=file.get(
            "attention.sliding_window_pattern", list[bool], guess_pattern(window, layers)
        ),
        causal=lambda slides: slides,
        window_rule="anchor",
        gate_rows=weights.size(GATE, 0) if GATE in weights else 0,
    )
    return BlockCheckpoint(config, weights, "Lucebox", window_stated=bool(window and not assumed))


def guess_pattern(window: int | None, layers: int) -> list[bool]:
    """A window without a pattern is for every layer but the last, as Lucebox has it for Laguna."""
    return [bool(window) and index < max(layers - 1, 1) for index in range(layers)]


def _default_ids(count: int, target: TargetConfig | None) -> list[int]:
    if not (target and target.architecture.startswith("qwen") and count > 1):
        return []
    return [1 + k * ((len(target.stack.layers) - 2) // (count - 1)) for k in range(count)]


def _check_keys(file: GgufFile, weights: Weights) -> None:
    for key, name in _FLAGS.items():
        check_flag(
            weights, file.full_name(f"dflash.{key}"), file.get(f"dflash.{key}", int, None), name
        )
    for key, (name, dimension) in _SIZES.items():
        stated = file.get(f"dflash.{key}", int, None)
        if name in weights and stated not in (None, weights.size(name, dimension)):
            stored = weights.stored[name]
            raise PacelineError(
                f"{file.path}: {file.full_name(f'dflash.{key}')} is {stated}, but tensor "
                f"{stored.name} has shape {list(stored.shape)}. Convert the drafter again"
            )

"""Drafters in llama.cpp's GGUF layout, with Paceline's additions to it (docs/drafters.md)."""

from typing import Any, cast

from paceline_workers.checkpoints import gguf_names
from paceline_workers.checkpoints.backbone import MAX_LAYERS
from paceline_workers.checkpoints.description import D, parse
from paceline_workers.checkpoints.drafters import lucebox
from paceline_workers.checkpoints.drafters.checks import check_flag
from paceline_workers.checkpoints.drafters.config import BlockCheckpoint, Convolution
from paceline_workers.checkpoints.drafters.heads import (
    CONFIDENCE,
    MARKOV_IN,
    SELECTOR_HIDDEN,
    Head,
    Selector,
)
from paceline_workers.checkpoints.drafters.resolve import GATE, head_in, resolve
from paceline_workers.checkpoints.drafters.variants import refuse_unknown_in_gguf
from paceline_workers.checkpoints.gguf_file import GgufFile
from paceline_workers.checkpoints.overrides import Overrides
from paceline_workers.checkpoints.stack import WindowRule
from paceline_workers.checkpoints.weights import Weights
from paceline_workers.errors import PacelineError

ARCHITECTURE = "dflash"
VERSION = 2
"""Of our additions. Each version only adds keys, and llama.cpp's own files read as version 1."""

TENSORS = gguf_names.TENSORS | lucebox.DOMINO_TENSORS
TENSORS |= {
    "enc.output_norm": "hidden_norm",
    "enc.aux_norm": "aux_hidden_norms",
    "markov_w1": "markov_head.markov_w1",
    "markov_w2": "markov_head.markov_w2",
    "markov_gate": "markov_head.gate_proj",
    "markov_joint": "markov_head.joint_proj",
    "conf_proj": CONFIDENCE,
    "selector_hidden": SELECTOR_HIDDEN,
    "selector_predecessor.weight": "candidate_selector.predecessor_codebook",
    "selector_successor.weight": "candidate_selector.successor_codebook",
    "blk.#.attn_conv_base": "layers.#.attention_conv.base_kernel",
    "blk.#.attn_conv_proj": "layers.#.attention_conv.kernel_projection",
    "blk.#.ffn_conv_base": "layers.#.mlp_conv.base_kernel",
    "blk.#.ffn_conv_proj": "layers.#.mlp_conv.kernel_projection",
}
KEYS = {
    "block_size": "block_size",
    "mask_token_id": "tokenizer.ggml.mask_token_id",
    "vocab_size": "vocab_size",
    "input_embedding_scale": "embedding_scale",
    "output_multiplier": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
    "num_target_layers": "paceline.num_target_layers",
}
# Those that `refuse_unknown` would otherwise take for a variant's.
_OTHER_KEYS = ("sample_from_anchor", "attention.causal", "attention.sliding_window_pattern")
HEAD_KEYS = {
    "markov_head_type": "paceline.markov_head_type",
    "pure_draft_prefix_len": "paceline.domino.pure_draft_prefix_len",
    "learned_start": "paceline.domino.learned_start",
}


def read(file: GgufFile, overrides: Overrides) -> BlockCheckpoint:
    if (version := file.get("paceline.format_version", int, 1)) > VERSION:
        raise PacelineError(
            f"{file.path} is of format version {version}, and this Paceline reads up to "
            f"{VERSION}: upgrade it"
        )
    weights = gguf_names.read_weights(file, TENSORS)
    weights.restore_row(f"{CONFIDENCE}.weight")
    backbone = gguf_names.read_backbone(file, file.require("attention.head_count", int))
    backbone["attention_bias"] = "layers.0.self_attn.q_proj.bias" in weights
    _refuse_variants(file, backbone["head_dim"])
    laguna = file.get("decoder_arch", str, "") == "laguna"
    gated, tap_norms = laguna or GATE in weights, laguna or "aux_hidden_norms.weight" in weights
    head = _head(file, weights, backbone["hidden_size"])
    stated: dict[str, Any] = {ours: file.get(key, object, None) for ours, key in KEYS.items()}
    stated |= {
        "vocab_size": stated["vocab_size"]
        or len(file.get("tokenizer.ggml.tokens", list, []))
        or None,
        "taps": file.require("target_layers", list[int]),
        "first_row": 0 if file.get("sample_from_anchor", bool, MARKOV_IN in weights) else 1,
        "head": head,
        "convolution": _described(file, Convolution) if isinstance(head, Selector) else None,
        "tap_norms": tap_norms,
        "context_norm": gated or tap_norms or file.get("paceline.context_norm", bool, False),
    }
    slides = [bool(backbone["sliding_window"])] * min(backbone["num_hidden_layers"], MAX_LAYERS)
    window_stated = file.get("paceline.window_stated", bool, True)
    if overrides.window and not (window_stated or any(slides)):
        slides = lucebox.guess_pattern(overrides.window, len(slides))
    causal = file.get("attention.causal", bool, laguna or None)
    rule = cast(
        WindowRule, file.get("paceline.window_rule", str, "behind")
    )  # Checked with the rest.
    config = resolve(
        *(file.path, backbone, stated, overrides),
        sliding=file.get("attention.sliding_window_pattern", list[bool], slides),
        causal=lambda slides: slides if causal is None else causal,
        window_rule=rule,
        gate_rows=weights.size(GATE, 0) if gated else 0,
    )
    claimed = file.get("paceline.lineage", str, config.lineage)
    if claimed != config.lineage:
        raise PacelineError(
            f"{file.path}: paceline.lineage is {claimed}, but the tensors are those of "
            f"{config.lineage}. Convert the drafter again"
        )
    kind = f"Paceline GGUF {version}" if "paceline.format_version" in file else "llama.cpp"
    return BlockCheckpoint(config, weights, kind, window_stated or bool(overrides.window))


def _refuse_variants(file: GgufFile, head_dim: int) -> None:
    plain: dict[str, list[object]] = {
        "rope.dimension_sections": [[head_dim // 2, 0, 0, 0]],
        "decoder_arch": ["qwen3", "laguna"],
        "attention.value_scale": [1],
    }
    refuse_unknown_in_gguf(file, (*KEYS.values(), *_OTHER_KEYS, *plain))
    for key, allowed in plain.items():
        if (value := file.get(key, object, allowed[0])) not in allowed:
            raise PacelineError(
                f"{file.path}: {file.full_name(key)} is {value}, and only "
                f"{' or '.join(map(str, allowed))} is supported. Use another drafter"
            )


def _head(file: GgufFile, weights: Weights, width: int) -> Head | None:
    """The tensors say which heads there are, and any flag must agree with them."""
    confidence = f"{CONFIDENCE}.weight"
    # Forks of llama.cpp spell the flag `confidence_head`, and use it to mean DSpark as a whole.
    for flag in ("has_confidence_head", "confidence_head"):
        claimed = file.get(flag, bool, None)
        covered = [confidence, MARKOV_IN] if claimed or flag == "confidence_head" else [confidence]
        check_flag(weights, file.full_name(flag), claimed, *covered)
    rank = file.get("selector_rank", int, None)
    check_flag(weights, file.full_name("selector_rank"), rank, f"{SELECTOR_HIDDEN}.weight")
    if f"{SELECTOR_HIDDEN}.weight" in weights:
        return _described(file, Selector)
    stated = {ours: file.require(key, object) for ours, key in HEAD_KEYS.items() if key in file}
    return head_in(weights, width, **stated)


def _described(file: GgufFile, kind: type[D]) -> D:
    return parse(kind, {name: file.require(name, int) for name in kind.model_fields}, file.path)

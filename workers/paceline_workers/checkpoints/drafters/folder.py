"""Drafters in Hugging Face folders: z-lab, DeepSpec, SpecForge, Domino, Laguna and speculators."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import Field, NonNegativeInt, PositiveInt

from paceline_workers.checkpoints.backbone import MAX_LAYERS, Backbone
from paceline_workers.checkpoints.description import Description, parse
from paceline_workers.checkpoints.drafters import gemma
from paceline_workers.checkpoints.drafters.checks import check_flag
from paceline_workers.checkpoints.drafters.config import (
    BlockCheckpoint,
    BlockConfig,
    Convolution,
)
from paceline_workers.checkpoints.drafters.heads import (
    CONFIDENCE,
    MARKOV_IN,
    Domino,
    Head,
    Markov,
    Selector,
)
from paceline_workers.checkpoints.drafters.resolve import (
    GATE,
    head_in,
    offsets_to_ids,
    resolve,
    resolve_block,
)
from paceline_workers.checkpoints.drafters.variants import refuse_unknown
from paceline_workers.checkpoints.files import config_file, read_json
from paceline_workers.checkpoints.formats import Maker, weights_in
from paceline_workers.checkpoints.gguf_names import inverse
from paceline_workers.checkpoints.lineage import FolderFormat, folder_format
from paceline_workers.checkpoints.overrides import Overrides
from paceline_workers.checkpoints.quantized.config import read_quantization
from paceline_workers.checkpoints.rope import ROPE_KEYS
from paceline_workers.checkpoints.safetensors_files import open_safetensors
from paceline_workers.checkpoints.stack import EMBEDDING, HEAD, Mlp
from paceline_workers.checkpoints.targets.merged import split_merged
from paceline_workers.checkpoints.weights import Weights
from paceline_workers.errors import PacelineError

_NAMES = {
    "prefix_gru.weight_ih_l0": "domino.input.weight",
    "prefix_gru.weight_hh_l0": "domino.recurrent.weight",
    "embed_proj.0.weight": "domino.hidden.weight",
    "embed_proj.2.weight": "domino.output.weight",
}
_STATED = {
    *("block_size", "mask_token_id", "num_target_layers", "vocab_size"),
    *("input_embedding_scale", "output_multiplier", "final_logit_softcapping"),
}


class _Proposal(Description):
    speculative_tokens: PositiveInt | None = None


class _Speculators(Description):
    proposal_methods: tuple[_Proposal, ...] = ()


class _Keys(Description):
    """Those whose meaning needs translating."""

    num_hidden_layers: int = Field(ge=1, le=MAX_LAYERS)
    block_size: int | None = None
    target_layer_ids: tuple[int, ...] | None = Field(None, min_length=1)
    aux_hidden_state_layer_ids: tuple[int, ...] | None = Field(None, min_length=1)
    eagle_aux_hidden_state_layer_ids: tuple[int, ...] | None = None
    num_target_layers: int | None = None
    target_hidden_size: PositiveInt | None = None
    draft_vocab_size: PositiveInt | None = None
    sample_from_anchor: bool | None = None
    shift_label: bool = False
    speculators_config: _Speculators = _Speculators()
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None
    use_swa: bool = False
    swa_window_size: PositiveInt | None = None
    is_causal: bool | None = None
    causal: bool | None = None
    causal_head: bool | None = None
    """JetSpec's spelling. Its rows are DFlash's, but each sees only those before it."""
    dflash_query_causal: bool | None = None
    sliding_window_non_causal: bool = True
    markov_rank: NonNegativeInt | None = None
    use_sliding_window: bool = False
    max_window_layers: NonNegativeInt = 28
    attention_value_scale: Literal[1] = 1
    enable_confidence_head: bool | None = None
    projector_type: Literal["domino", "causal_v5", "dspark"] | None = None
    rope_is_neox_style: Literal[True] = True
    is_neox_style: Literal[True] = True


_READ = (_Keys, Backbone, Mlp, Convolution, Markov, Domino, Selector)
_KNOWN = {*_STATED, *(name for each in _READ for name in each.model_fields), *ROPE_KEYS}


class _ConfigFile(NamedTuple):
    source: Path
    kind: FolderFormat
    config: dict[str, Any]
    """With the nested table's keys in place of the outer ones."""
    keys: _Keys
    is_dflash2: bool


def read(folder: Path, overrides: Overrides) -> BlockCheckpoint:
    file = _read_config(folder)
    weights = open_safetensors(folder, read_quantization(file.config, file.source))
    weights.spell = lambda name: inverse(_NAMES).get(name, name)
    weights.rename(_our_name)
    resolved = _resolve(file, overrides, _head(file, weights), weights.size(GATE, 0))
    _convert_tensors(file.kind, file.keys, resolved, weights)
    return BlockCheckpoint(resolved, weights, file.kind)


def describe(folder: Path, overrides: Overrides, vocab_size: int, make: Maker) -> BlockCheckpoint:
    """From config.json alone, with the tensors that its format usually holds."""
    file = _read_config(folder)
    config = _resolve(file, overrides, _head(file, None), gate_rows=1)
    vocab_size = config.vocab_size or vocab_size
    drafted = file.keys.draft_vocab_size or vocab_size
    shapes = config.shapes(len(config.taps), vocab_size, drafted)
    if drafted == vocab_size:
        del shapes["d2t"]
    if file.kind != "DeepSpec":  # Which alone saves its copies of the target's.
        del shapes[EMBEDDING]
        if drafted == vocab_size:
            del shapes[HEAD]
    weights = weights_in("BF16", folder, shapes, len(config.stack.layers), make)
    return BlockCheckpoint(config, weights, file.kind)


def _read_config(folder: Path) -> _ConfigFile:
    source = config_file(folder)
    top = read_json(source)
    kind = folder_format(top)
    if kind is None or kind == "other":
        raise PacelineError(
            f"{source}: {top.get('speculators_model_type') or top.get('architectures')} is not a "
            "drafter that Paceline runs. Use a DFlash, DFlash2, DSpark, Domino or EAGLE-3 one"
        )
    nested = top.get("transformer_layer_config" if kind == "speculators" else "dflash_config")
    config = top | {k: v for k, v in _table(nested).items() if v is not None}
    if top.get("is_causal") is not None:
        config["is_causal"] = top["is_causal"]
    is_gemma = _is_gemma(kind, config)
    _refuse_variants(folder, None if is_gemma else top.get("model_type"))
    refuse_unknown(source, config, _KNOWN.union(gemma.KEYS) if is_gemma else _KNOWN)
    refuse_unknown(source, _table(top.get("dflash_config")), _KNOWN, own_table=True)
    named = f"{top.get('architectures')} {top.get('speculators_model_type')}"
    is_dflash2 = "dflash2" in named.lower() or bool(config.get("selector_rank"))
    return _ConfigFile(source, kind, config, parse(_Keys, config, source), is_dflash2)


def _resolve(
    file: _ConfigFile, overrides: Overrides, head: Head | None, gate_rows: int
) -> BlockConfig:
    source, kind, config, keys, is_dflash2 = file
    stated = {key: config[key] for key in _STATED if key in config} | {
        "block_size": keys.block_size or (16 if kind in ("z-lab", "Domino", "Laguna") else None),
        "taps": _taps(kind, keys, source),
        "first_row": 0 if _from_anchor(kind, keys) else 1,
        "head": head,
        "convolution": parse(Convolution, config, source) if is_dflash2 else None,
        "tap_norms": kind == "Laguna",
        "context_norm": kind == "Laguna",
    }
    if _is_gemma(kind, config):
        stack = gemma.gemma_stack(source, config, overrides)
        scale = {"input_embedding_scale": stack.embedding_scale}
        return resolve_block(source, stack, scale | stated, overrides)
    sliding, causal = _masks(kind, keys)
    if keys.use_swa and "sliding_attention" not in (keys.layer_types or ()):
        config["sliding_window"] = keys.swa_window_size or config.get("sliding_window")
    return resolve(
        *(source, config, stated, overrides),
        sliding=sliding,
        causal=causal,
        window_rule="anchor" if kind == "speculators" else "around",
        gate_rows=gate_rows if kind == "Laguna" else 0,
    )


def _is_gemma(kind: FolderFormat, config: dict[str, Any]) -> bool:
    return kind == "DeepSpec" and config.get("model_type") in gemma.MODEL_TYPES


def _table(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _refuse_variants(folder: Path, model_type: Any) -> None:
    faults = []
    if str(model_type).startswith(("gemma", "deepseek")):
        faults.append(f"model_type is {model_type!r}")
    if (folder / "mask_embedding.pt").exists():
        faults.append("there is a mask_embedding.pt")
    if faults:
        raise PacelineError(
            f"{folder}: {faults[0]}, and such drafters are not supported. Use another one"
        )


def _our_name(name: str) -> str | None:
    name = re.sub(r"(?<=_codebook)\.weight$", "", name.removeprefix("logit_head."))
    return None if name == "t2d" else _NAMES.get(name, name)


def _taps(kind: FolderFormat, keys: _Keys, source: Path) -> list[int]:
    if kind == "speculators":
        if keys.aux_hidden_state_layer_ids is None:
            raise PacelineError(
                f"{source} lacks aux_hidden_state_layer_ids. Add those of its training"
            )
        return list(keys.aux_hidden_state_layer_ids)
    ids, layers, depth = keys.target_layer_ids, keys.num_hidden_layers, keys.num_target_layers
    if ids is None and depth and kind in ("z-lab", "Domino"):
        # z-lab's own default spreads one tap for each draft layer over the target.
        spread = (round(1 + k * (depth - 4) / (layers - 1)) for k in range(layers))
        ids = tuple(spread) if layers > 1 else (depth // 2,)
    if ids is None:
        raise PacelineError(f"{source} lacks target_layer_ids. Add those of its training")
    taps, again = [index + 1 for index in ids], keys.eagle_aux_hidden_state_layer_ids
    if again is not None and list(again) != taps:
        raise PacelineError(
            f"{source}: eagle_aux_hidden_state_layer_ids is {list(again)}, but target_layer_ids "
            f"calls for {taps}. Correct one of them"
        )
    return taps


def _from_anchor(kind: FolderFormat, keys: _Keys) -> bool:
    """Whether the anchor's own row drafts."""
    if keys.sample_from_anchor is not None:
        return keys.sample_from_anchor
    if kind == "speculators":
        proposals = keys.speculators_config.proposal_methods
        return bool(proposals) and proposals[0].speculative_tokens == keys.block_size
    return keys.shift_label if kind == "Domino" else kind in ("DeepSpec", "SpecForge")


def _masks(kind: FolderFormat, keys: _Keys) -> tuple[list[bool] | None, Callable[[bool], bool]]:
    marked = (
        [name == "sliding_attention" for name in keys.layer_types] if keys.layer_types else None
    )
    if marked is None and keys.use_sliding_window:
        marked = [index >= keys.max_window_layers for index in range(keys.num_hidden_layers)]
    if kind == "speculators" and not keys.causal_head:
        return marked, lambda slides: slides and not keys.sliding_window_non_causal
    spellings = keys.causal_head, keys.is_causal, keys.causal, keys.dflash_query_causal or None
    stated = next((each for each in spellings if each is not None), None)
    if keys.use_swa and not any(marked or ()):
        return [True] * len(marked or range(keys.num_hidden_layers)), lambda _: bool(stated)
    return marked, lambda slides: slides if stated is None else stated


def _head(file: _ConfigFile, weights: Weights | None) -> Head | None:
    source, kind, config, keys, is_dflash2 = file
    if weights:
        check_flag(weights, "markov_rank", keys.markov_rank, MARKOV_IN)
        check_flag(
            weights, "enable_confidence_head", keys.enable_confidence_head, f"{CONFIDENCE}.weight"
        )
    if is_dflash2:
        return parse(Selector, config, source)
    if kind == "Domino":
        return parse(Domino, config, source)
    if not weights:
        return parse(Markov, config, source) if keys.markov_rank else None
    if keys.markov_rank is None:  # DeepSpec's DFlash, which says DSpark too, states a rank of 0.
        declared = (
            kind in ("DeepSpec", "SpecForge") or config.get("speculators_model_type") == "dspark"
        )
        check_flag(weights, "the format's DSpark head", declared, MARKOV_IN)
    stated = {key: config[key] for key in Markov.model_fields if config.get(key) is not None}
    return (
        head_in(weights, weights.size("norm.weight", 0), **stated) if MARKOV_IN in weights else None
    )


def _convert_tensors(
    kind: FolderFormat, keys: _Keys, config: BlockConfig, weights: Weights
) -> None:
    width, source = config.stack.hidden_size, weights.source
    if keys.target_hidden_size not in (None, width):
        raise PacelineError(
            f"{source}: target_hidden_size is {keys.target_hidden_size} and hidden_size {width}, "
            "but only a drafter as wide as its target is supported"
        )
    split_merged(weights, config.stack)
    norms = [f"aux_hidden_norms.{tap}.weight" for tap in range(len(config.taps))]
    weights.stack(norms, "aux_hidden_norms.weight", (len(norms), width))
    drafted = keys.draft_vocab_size or config.vocab_size
    if kind == "speculators" and drafted and ("d2t" in weights or drafted != config.vocab_size):
        offsets_to_ids(weights, drafted)
    elif "d2t" in weights or drafted != config.vocab_size:
        raise PacelineError(
            f"{source} has a reduced vocabulary (d2t, or a draft_vocab_size below vocab_size), "
            f"which the {kind} format does not define. Use this drafter's speculators or GGUF form"
        )

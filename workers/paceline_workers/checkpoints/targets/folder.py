"""Targets in Hugging Face folders."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from paceline_workers.checkpoints.description import Description, parse
from paceline_workers.checkpoints.files import config_file, read_json
from paceline_workers.checkpoints.lineage import folder_format
from paceline_workers.checkpoints.quantized.config import Quantization, read_quantization
from paceline_workers.checkpoints.safetensors_files import open_safetensors
from paceline_workers.checkpoints.stack import HEAD
from paceline_workers.checkpoints.targets.config import (
    TargetCheckpoint,
    TargetConfig,
    head_name,
    not_a_target,
)
from paceline_workers.checkpoints.targets.families import FAMILIES, Family
from paceline_workers.checkpoints.weights import Weights
from paceline_workers.errors import PacelineError

MTP_PREFIX = "mtp."

_NAMES = {  # As a family's `folder_names`, and after them.
    r"^(model\.)?visual\.|\.rotary_emb\.inv_freq$": None,
    r"^model\.(language_model\.)?": "",
    r"\.experts\.(gate_up|down)_proj$": r"\g<0>.weight",
}


class _Model(Description):
    model_type: str
    text_config: dict[str, Any] = {}  # noqa: RUF012 - Pydantic copies defaults


class _Heads(Description):
    vocab_size: PositiveInt
    tie_word_embeddings: bool = False
    mtp_num_hidden_layers: NonNegativeInt = 0


class _EndTokens(Description):
    eos_token_id: int | list[int] = []  # noqa: RUF012


class _Suppressed(Description):
    suppress_tokens: frozenset[int] = frozenset()


def read_config(folder: Path) -> TargetConfig:
    return _describe(folder)[0]


def _describe(folder: Path) -> tuple[TargetConfig, Family]:
    source, generation = config_file(folder), folder / "generation_config.json"
    top = read_json(source)
    if folder_format(top):
        raise not_a_target(folder)
    model = parse(_Model, top, source)
    if (architecture := model.model_type.removesuffix("_text")) not in FAMILIES:
        raise PacelineError(
            f"{source}: the architecture (model_type) {model.model_type!r} is not supported. "
            f"Use a model of one of these: {', '.join(FAMILIES)}"
        )
    config = model.text_config | {k: v for k, v in top.items() if k not in model.text_config}
    heads = parse(_Heads, {**FAMILIES[architecture].defaults, **config}, source)
    generating = read_json(generation, required=False)
    ends: set[int] = set()
    places = (source, top), (source, config), (generation, generating)
    for path, values in places:
        ids = parse(_EndTokens, values, path).eos_token_id
        ends.update([ids] if isinstance(ids, int) else ids)
    head = head_name(heads.tie_word_embeddings or top.get("tie_word_embeddings") is True)
    family = FAMILIES[architecture](config, source)
    mtp = family.mtp and heads.mtp_num_hidden_layers > 0
    suppressed = parse(_Suppressed, generating, generation).suppress_tokens
    return TargetConfig(
        folder, architecture, family.stack, heads.vocab_size, head, frozenset(ends), mtp, suppressed
    ), family


def read(folder: Path) -> TargetCheckpoint:
    config, family, weights = read_tensors(folder)
    weights.rename(lambda name: None if name.startswith(MTP_PREFIX) else name)
    family.convert_folder(weights)
    return TargetCheckpoint(config, weights)


def read_tensors(folder: Path) -> tuple[TargetConfig, Family, Weights]:
    """Renamed but not yet converted, and with those of any MTP head."""
    (config, family), source = _describe(folder), folder / "config.json"
    weights = open_safetensors(folder, read_quantization(read_json(source), source))
    weights.spell = lambda name: name if name == HEAD else f"model.{name}"
    weights.rename(lambda name: _our_name(name, family))
    if HEAD in weights:  # As for transformers, it wins over a config that calls it tied.
        config = replace(config, head=HEAD)
    mtp = family.mtp and f"{MTP_PREFIX}fc.weight" in weights
    return replace(config, has_mtp_head=mtp), family, weights


def read_format(folder: Path) -> str | Quantization:
    """That of its weights, by config.json alone. Any unquantised one loads as another does."""
    source = config_file(folder)
    if not (quantization := read_quantization(read_json(source), source)):
        return "BF16"
    return "MXFP4" if quantization.quant_method == "mxfp4" else quantization


def _our_name(name: str, family: Family) -> str | None:
    for pattern, replacement in (*family.folder_names.items(), *_NAMES.items()):
        if replacement is not None:
            name = re.sub(pattern, replacement, name)
        elif re.search(pattern, name):
            return None
    return name

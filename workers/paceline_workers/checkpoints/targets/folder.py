"""Targets in Hugging Face folders."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from paceline_workers.checkpoints.description import Description, parse
from paceline_workers.checkpoints.files import config_file, read_json
from paceline_workers.checkpoints.lineage import folder_format
from paceline_workers.checkpoints.safetensors_files import open_safetensors, read_quantization
from paceline_workers.checkpoints.stack import HEAD, MLP_PARTS, DeltaNet, Experts, Stack
from paceline_workers.checkpoints.targets.architectures import FAMILIES, read_stack
from paceline_workers.checkpoints.targets.config import (
    TargetCheckpoint,
    TargetConfig,
    head_name,
    not_a_target,
)
from paceline_workers.checkpoints.targets.merged import split_merged
from paceline_workers.checkpoints.weights import Weights
from paceline_workers.errors import PacelineError

_UNUSED = re.compile(r"^(model\.)?(visual|mtp)\.|\.rotary_emb\.inv_freq$")
_RESPELLINGS = {
    r"^model\.(language_model\.)?": "",
    r"\.shared_experts\.": ".shared_expert.",
    r"\.experts\.e_score": ".gate.e_score",
    r"\.experts\.(gate_up|down)_proj$": r"\g<0>.weight",
}


class _Model(Description):
    model_type: str
    text_config: dict[str, Any] = {}  # noqa: RUF012 - Pydantic copies defaults


class _Vocabulary(Description):
    vocab_size: PositiveInt
    tie_word_embeddings: bool = False


class _EndTokens(Description):
    eos_token_id: int | list[int] = []  # noqa: RUF012


def read_config(folder: Path) -> TargetConfig:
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
    vocabulary = parse(_Vocabulary, config, source)
    ends: set[int] = set()
    places = (source, top), (source, config), (generation, read_json(generation, required=False))
    for path, values in places:
        ids = parse(_EndTokens, values, path).eos_token_id
        ends.update([ids] if isinstance(ids, int) else ids)
    head = head_name(vocabulary.tie_word_embeddings or top.get("tie_word_embeddings") is True)
    stack = read_stack(architecture, config, source)
    return TargetConfig(folder, architecture, stack, vocabulary.vocab_size, head, frozenset(ends))


def read(folder: Path) -> TargetCheckpoint:
    config, source = read_config(folder), folder / "config.json"
    weights = open_safetensors(folder, read_quantization(read_json(source), source))
    weights.spell = lambda name: name if name == HEAD else f"model.{name}"
    weights.rename(_our_name)
    if HEAD in weights:  # As for transformers, it wins over a config that calls it tied.
        config = replace(config, head=HEAD)
    split_merged(weights, config.stack)
    _convert_layers(weights, config.stack)
    if config.architecture.startswith("qwen3_5"):  # Its norms multiply by one plus their weight.
        for name, stored in weights.stored.items():
            if name.endswith("norm.weight") and ".linear_attn." not in name:
                weights.stored[name] = stored.convert(lambda weight: weight + 1)
    return TargetCheckpoint(config, weights)


def read_format(folder: Path) -> str:
    """That of its weights, by config.json alone. Any unquantised one loads as another does."""
    source = config_file(folder)
    return "FP8" if read_quantization(read_json(source), source) else "BF16"


def _our_name(name: str) -> str | None:
    if _UNUSED.search(name):
        return None
    for pattern, replacement in _RESPELLINGS.items():
        name = re.sub(pattern, replacement, name)
    return name


def _convert_layers(weights: Weights, stack: Stack) -> None:
    shapes = stack.shapes()
    for index, layer in enumerate(stack.layers):
        if isinstance(layer.mlp, Experts):
            at, experts = f"layers.{index}.mlp.experts", range(layer.mlp.num_experts)
            for part in MLP_PARTS:
                stacked = f"{at}.{part}_proj.weight"
                each = [f"{at}.{expert}.{part}_proj.weight" for expert in experts]
                weights.stack(each, stacked, shapes[stacked])
        if isinstance(layer.mixer, DeltaNet):
            at = f"layers.{index}.linear_attn"
            channels, taps = shapes[f"{at}.conv1d.weight"]
            kernel = weights.take(f"{at}.conv1d.weight", (channels, 1, taps))
            logarithm = weights.take(f"{at}.A_log", shapes[f"{at}.decay"])
            weights.stored[f"{at}.conv1d.weight"] = kernel.pick((slice(None), 0), (channels, taps))
            weights.stored[f"{at}.decay"] = logarithm.convert(lambda a_log: -a_log.exp())

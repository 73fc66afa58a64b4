"""LoRA adapters as PEFT saves them, matched to the matrices that a target's stack lists."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from re import Pattern
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt

from paceline_workers.checkpoints.description import Description, parse
from paceline_workers.checkpoints.files import read_json
from paceline_workers.checkpoints.hub import ADAPTER_CONFIG, locate_adapter
from paceline_workers.checkpoints.pickles import list_pickled
from paceline_workers.checkpoints.safetensors_files import list_tensors
from paceline_workers.checkpoints.stack import Attention, DeltaNet
from paceline_workers.checkpoints.targets.config import Adapter, StoredFactors, TargetConfig
from paceline_workers.checkpoints.targets.families import FAMILIES
from paceline_workers.checkpoints.weights import Shapes, Stored, Weights
from paceline_workers.errors import PacelineError

_VARIANTS = re.compile(  # The keys that ask for other arithmetic, or for other weights.
    r"use_(?!rslora)\w+|modules_to_save|lora_bias|trainable_token_indices|target_parameters"
    r"|alora_invocation_tokens|layer_replication|(arrow|kasa|monteclora)_config"
)
_KEEP_THE_BASE = True, False, "gaussian", "eva", "orthogonal", "mica", "nora"
_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_[AB]\.weight")
_TEXT_MODEL = re.compile(r"^((language_)?model\.)+")
_UNREAD = re.compile(  # Other modalities, and what VeLoRA keeps for its backward pass.
    r"\.(visual\.|vision_|audio_|embed_vision|embed_audio|multi_modal_|lora_velora_embed)"
)
_UNADAPTED = re.compile(r"expert|moe|router|\.gate$|conv1d|embed|lm_head")
_MERGE = "Merge the adapter into its model with PEFT's merge_and_unload, and serve that"


class _Config(Description):
    peft_type: Literal["LORA"]
    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: Mapping[Pattern[str], PositiveInt] = {}
    alpha_pattern: Mapping[Pattern[str], float] = {}
    init_lora_weights: bool | str = True

    def rank_and_scale(self, key: str) -> tuple[int, float]:
        """The first pattern counts that matches the whole key, or all that follows some dot."""
        endings = [key.split(".", dots)[-1] for dots in range(key.count(".") + 1)]
        ranks, alphas = (
            (value for pattern, value in patterns.items() if any(map(pattern.fullmatch, endings)))
            for patterns in (self.rank_pattern, self.alpha_pattern)
        )
        rank = int(next(ranks, self.r))
        return rank, next(alphas, self.lora_alpha) / (rank**0.5 if self.use_rslora else rank)


def open_adapter(ref: str, target: TargetConfig) -> Adapter:
    """Whatever the target's own format, since its rows are in the stack's order once it is read."""
    path = locate_adapter(ref)
    config, shapes = _read_config(path.with_name(ADAPTER_CONFIG)), target.stack.shapes()
    weights = Weights(path, list_pickled(path) if path.suffix == ".bin" else list_tensors(path))
    weights.rename(lambda name: None if _UNREAD.search(name) else name)
    adapter: dict[str, StoredFactors] = {}
    while name := next(iter(weights.stored), None):
        if not (match := _FACTOR.fullmatch(name)) or _UNADAPTED.search(match[1]):
            raise PacelineError(
                f"{path} holds {name}, but only the projections of attention, DeltaNet and dense "
                f"MLPs can be adapted: not experts, routers, embeddings or the head. {_MERGE}"
            )
        module, prefix = _TEXT_MODEL.sub("", match[1]), name.rpartition(".lora_")[0]
        if not (parts := _parts(module, target, shapes)):
            raise PacelineError(f"{path} adapts {match[1]}, which {target.source} does not have")
        rank, scale = config.rank_and_scale(match[1])
        inputs, outputs = shapes[f"{min(parts)}.weight"][1], sum(map(len, parts.values()))
        a = weights.take(f"{prefix}.lora_A.weight", (rank, inputs))
        b = weights.take(f"{prefix}.lora_B.weight", (outputs, rank))
        adapter |= _split(a, b, scale, parts, _mixer(module, target))
    if not adapter:
        raise PacelineError(f"{path} holds no LoRA weights for the text model")
    return adapter


def _read_config(source: Path) -> _Config:
    keys = read_json(source)
    config = parse(_Config, keys, source)
    if asked := [key for key, value in keys.items() if value and _VARIANTS.fullmatch(key)]:
        variant = " (DoRA)" * (asked[0] == "use_dora")
        raise PacelineError(f"{source} sets {asked[0]}{variant}, which is not supported. {_MERGE}")
    if config.init_lora_weights not in _KEEP_THE_BASE:
        raise PacelineError(
            f"{source}: init_lora_weights {config.init_lora_weights!r} is not supported, since it "
            f"may change the base model. Convert it to plain LoRA with PEFT, or merge it"
        )
    return config


def _mixer(module: str, target: TargetConfig) -> Attention | DeltaNet | None:
    match, layers = re.match(r"layers\.(\d{1,4})\.\w+_attn\.", module), target.stack.layers
    return layers[int(match[1])].mixer if match and int(match[1]) < len(layers) else None


def _parts(module: str, target: TargetConfig, shapes: Shapes) -> dict[str, NDArray[np.intp]]:
    """The stack's matrices that one of transformers' holds, and which of its rows each takes."""
    *layer, own = module.split(".", 2)
    mixer, groups = _mixer(module, target), 1
    names = FAMILIES[target.architecture].merges.get(own, (own,))
    if isinstance(mixer, Attention) and mixer.gate == "sigmoid" and own == "self_attn.q_proj":
        names, groups = (own, "self_attn.g_proj"), mixer.num_attention_heads
    modules = [".".join([*layer, name]) for name in names]
    if any(len(shapes.get(f"{each}.weight", ())) != 2 for each in modules):
        return {}
    heights = [shapes[f"{each}.weight"][0] for each in modules]
    runs = heights
    if isinstance(mixer, DeltaNet) and modules[1:]:
        groups, keys = mixer.linear_num_key_heads, (mixer.channels - mixer.value_width) // 2
        runs = [keys, keys, *[mixer.value_width] * 2] if own.endswith("qkvz") else heights
    # A merged matrix has its share of every run for one group of heads, then for the next.
    grouped = np.arange(sum(runs)).reshape(groups, -1)
    rows = np.concatenate([each.ravel() for each in np.hsplit(grouped, np.cumsum(runs) // groups)])
    return dict(zip(modules, np.split(rows, np.cumsum(heights)[:-1]), strict=True))


def _split(
    a: Stored,
    b: Stored,
    scale: float,
    parts: Mapping[str, NDArray[np.intp]],
    mixer: Attention | DeltaNet | None,
) -> Iterator[tuple[str, StoredFactors]]:
    b = b.convert(lambda values: values * scale)
    for module, rows in parts.items():
        if isinstance(mixer, DeltaNet) and mixer.tiled_value_heads:
            if module.endswith("out_proj"):
                a = a.pick_columns(_tiled(np.arange(a.shape[1]), mixer))
            else:
                rows = _tiled(rows, mixer)
        yield module, StoredFactors(a, b.pick(rows, (len(rows), b.shape[1])))


def _tiled(indices: NDArray[np.intp], mixer: DeltaNet) -> NDArray[np.intp]:
    """With the value heads, which come last, in the order that llama.cpp's converter gives them."""
    keys, values = indices[: -mixer.value_width], indices[-mixer.value_width :]
    heads = mixer.linear_num_key_heads
    by_key = values.reshape(heads, mixer.linear_num_value_heads // heads, -1)
    return np.concatenate([keys, by_key.swapaxes(0, 1).ravel()])

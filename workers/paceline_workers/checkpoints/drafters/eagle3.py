"""EAGLE-3 drafters, as EAGLE, SpecForge, AngelSlim, speculators, DeepSpec or llama.cpp saves."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from paceline_workers.checkpoints import gguf_names
from paceline_workers.checkpoints.backbone import Backbone
from paceline_workers.checkpoints.description import Description, parse
from paceline_workers.checkpoints.drafters.checks import check_pair, vocab_size_of
from paceline_workers.checkpoints.drafters.config import DrafterCheckpoint, DrafterConfig
from paceline_workers.checkpoints.drafters.resolve import offsets_to_ids, resolve_stack
from paceline_workers.checkpoints.drafters.variants import refuse_unknown, refuse_unknown_in_gguf
from paceline_workers.checkpoints.files import config_file, read_json
from paceline_workers.checkpoints.formats import Maker, weights_in
from paceline_workers.checkpoints.gguf_file import GgufFile
from paceline_workers.checkpoints.lineage import folder_format, may_be_eagle
from paceline_workers.checkpoints.overrides import Overrides
from paceline_workers.checkpoints.pickles import PICKLED, list_pickled
from paceline_workers.checkpoints.quantized.config import read_quantization
from paceline_workers.checkpoints.rope import ROPE_KEYS
from paceline_workers.checkpoints.safetensors_files import (
    UNINDEXED,
    open_safetensors,
)
from paceline_workers.checkpoints.stack import EMBEDDING, HEAD
from paceline_workers.checkpoints.targets import TargetConfig
from paceline_workers.checkpoints.targets.families.llama import restore_rotary_halves
from paceline_workers.checkpoints.weights import Shapes, Weights
from paceline_workers.errors import PacelineError

ARCHITECTURE = "eagle3"

_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
_FC, _HIDDEN_NORM = "fc.weight", "layers.0.hidden_norm.weight"
_GGUF_TENSORS = gguf_names.TENSORS | {
    "blk.#.attn_norm_2": "layers.#.hidden_norm",
    "enc.output_norm": "input_norm",
}


class Eagle3Config(DrafterConfig):
    """Llama's layers. The first attends from a token's embedding and a state, side by side."""

    projects = True

    target_hidden_size: PositiveInt
    norm_before_residual: bool = False
    """Whether the first layer adds to its normed state, and not to the state as it came."""
    norm_before_fc: bool = False
    """Whether the joined taps have one norm."""
    fc_norm: bool = False
    """Whether each tap has a norm of its own."""
    norm_output: bool = False
    """Whether a child receives its parent's state after the final norm."""

    @model_validator(mode="after")
    def _check_norms(self) -> Self:
        if self.norm_before_fc and self.fc_norm:
            raise ValueError("norm_before_fc and fc_norm exclude each other")
        return self

    @property
    def lineage(self) -> str:
        return ARCHITECTURE

    @property
    def num_taps(self) -> int:
        return len(self.taps) or 3

    def shapes(self, vocab_size: int, drafted: int) -> Shapes:
        """`drafted` is the size of the vocabulary that it drafts from."""
        width, features = self.stack.hidden_size, self.num_taps * self.target_hidden_size
        shapes = self.stack.shapes() | {
            _FC: (width, features),
            _HIDDEN_NORM: (width,),
            EMBEDDING: (vocab_size, width),
            HEAD: (drafted, width),
            "d2t": (drafted,),
        }
        for name in (f"layers.0.self_attn.{side}_proj.weight" for side in "qkv"):
            shapes[name] = (shapes[name][0], 2 * width)
        if self.norm_before_fc:
            shapes["input_norm.weight"] = (features,)
        for tap in range(self.num_taps if self.fc_norm else 0):
            shapes[f"fc_norm.{tap}.weight"] = (self.target_hidden_size,)
        return shapes


class _Nested(Description):
    """`eagle_config`. Its switches serve other kinds of EAGLE, whose arithmetic differs."""

    eagle_aux_hidden_state_layer_ids: tuple[NonNegativeInt, ...] = ()
    use_aux_hidden_state: Literal[True] = True
    use_input_layernorm_in_first_layer: Literal[True] = True
    use_last_layernorm: Literal[True] = True
    use_mtp_layernorm: Literal[False] = False
    parallel_draft_step: Literal[1] = 1


class _Keys(Description):
    speculators_model_type: str | None = None
    transformer_layer_config: dict[str, Any] = {}  # noqa: RUF012 - Pydantic copies defaults
    eagle_config: dict[str, Any] = {}  # noqa: RUF012
    eagle_aux_hidden_state_layer_ids: tuple[NonNegativeInt, ...] = ()
    target_layer_ids: tuple[NonNegativeInt, ...] = ()
    draft_vocab_size: PositiveInt | None = None
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None
    use_sliding_window: bool = False
    parallel_drafting: Literal[False] = False


_KNOWN = {
    *(name for each in (Eagle3Config, Backbone, _Nested, _Keys) for name in each.model_fields),
    *ROPE_KEYS,
    "max_window_layers",
}


def is_in(folder: Path) -> bool:
    config = read_json(config_file(folder))
    return may_be_eagle(config) and (bool(folder_format(config)) or _FC in _open_weights(folder))


def read(
    path: Path, target: TargetConfig | None, overrides: Overrides
) -> DrafterCheckpoint[Eagle3Config]:
    reader = _read_folder if path.is_dir() else _read_gguf
    return _checked(reader(path, target, overrides), target)


def describe(
    path: Path, target: TargetConfig, overrides: Overrides, make: Maker
) -> DrafterCheckpoint[Eagle3Config]:
    """From config.json alone. It has the tensors that its layout usually holds."""
    source = config_file(path)
    kind, values = _read_config(source)
    config = _resolve(source, values, target, overrides, values.get("model_type") == "qwen3")
    drafted = values.get("draft_vocab_size") or target.vocab_size
    shapes = config.shapes(target.vocab_size, drafted)
    if drafted == target.vocab_size:
        del shapes["d2t"]
    if kind == "EAGLE" and config.stack.hidden_size == config.target_hidden_size:
        del shapes[EMBEDDING]
    weights = weights_in("BF16", path, shapes, len(config.stack.layers), make)
    return _checked(DrafterCheckpoint(config, weights, kind), target)


def _read_config(source: Path) -> tuple[str, dict[str, Any]]:
    """The layout, and all its keys in one table, with `taps` in Paceline's numbering."""
    top = read_json(source)
    outer = parse(_Keys, top, source)
    values = top | outer.transformer_layer_config | outer.eagle_config
    keys = parse(_Keys, values, source)
    refuse_unknown(source, values, _KNOWN)
    nested = parse(_Nested, outer.eagle_config, source).eagle_aux_hidden_state_layer_ids
    taps = outer.eagle_aux_hidden_state_layer_ids
    if keys.speculators_model_type:
        kind = "speculators"
        values.setdefault("norm_before_residual", True)  # As vLLM reads such a file.
    elif keys.target_layer_ids:
        kind, taps = "DeepSpec", tuple(index + 1 for index in keys.target_layer_ids)
    else:
        kind = "EAGLE"
    if nested and not taps:  # They come in both numberings, which SGLang tells apart like this.
        taps = tuple(index + (nested[0] == 1) for index in nested)
    return kind, values | {"taps": taps, "draft_vocab_size": keys.draft_vocab_size}


def _resolve(
    source: Path,
    values: Mapping[str, Any],
    target: TargetConfig | None,
    overrides: Overrides,
    qk_norm: bool,
) -> Eagle3Config:
    overrides.allow_only(("rope_theta", "window", "taps"), f"{source} describes EAGLE-3")
    keys, layers = parse(_Keys, values, source), parse(Backbone, values, source).num_hidden_layers
    marked = [kind == "sliding_attention" for kind in keys.layer_types or ()]
    stack = resolve_stack(
        *(source, {"rope_theta": 10_000.0, **values}, overrides),  # Never the target's base.
        sliding=marked or [keys.use_sliding_window] * layers,
        qk_norm=qk_norm,
    )
    stated = {
        **values,
        "target_hidden_size": values.get("target_hidden_size") or stack.hidden_size,
        "taps": overrides.taps or values["taps"],
    }
    if target:
        depth = len(target.stack.layers)
        stated["taps"] = stated["taps"] or (2, depth // 2, max(depth - 3, 0))
        stated["vocab_size"] = stated.get("vocab_size") or target.vocab_size
        # Its own number is the length of its training texts, and no limit.
        limit = {"max_position_embeddings": target.stack.max_position_embeddings}
        stack = stack.model_copy(update=limit)
    return parse(Eagle3Config, stated | {"stack": stack}, source)


def _read_folder(
    folder: Path, target: TargetConfig | None, overrides: Overrides
) -> DrafterCheckpoint[Eagle3Config]:
    source = config_file(folder)
    kind, values = _read_config(source)
    weights = _open_weights(folder)
    if kind == "EAGLE":
        weights.spell = lambda name: name.replace("layers.0.", "midlayer.")
    query = weights.size("layers.0.self_attn.q_proj.weight", -1)
    if _HIDDEN_NORM not in weights and query == values.get("hidden_size"):
        raise PacelineError(f"{folder} is a drafter of EAGLE-1 or 2. Use an EAGLE-3 one")
    qk_norm = "layers.0.self_attn.q_norm.weight" in weights
    config = _resolve(source, values, target, overrides, qk_norm)
    drafted = values["draft_vocab_size"] or config.vocab_size
    if "d2t" in weights or drafted != config.vocab_size:
        offsets_to_ids(weights, drafted or weights.size("d2t", 0))
    return DrafterCheckpoint(config, weights, kind)


def _open_weights(folder: Path) -> Weights:
    source = config_file(folder)
    if (folder / PICKLED).exists() and not any(folder.glob(UNINDEXED)):
        weights = Weights(folder, list_pickled(folder / PICKLED))
    else:
        weights = open_safetensors(folder, read_quantization(read_json(source), source))
    weights.rename(_our_name)
    return weights


def _our_name(name: str) -> str | None:
    name = name.removeprefix("model.").replace("midlayer.", "layers.0.")
    for_training = name == "t2d" or name.startswith("verifier_") or name.endswith(".inv_freq")
    return None if for_training else name


def _read_gguf(
    path: Path, target: TargetConfig | None, overrides: Overrides
) -> DrafterCheckpoint[Eagle3Config]:
    file = GgufFile(path)
    refuse_unknown_in_gguf(file, _FLAGS)
    weights = gguf_names.read_weights(file, _GGUF_TENSORS)
    values = gguf_names.read_backbone(file, file.require("attention.head_count", int))
    values |= {flag: file.get(flag, bool, False) for flag in _FLAGS}
    values |= {key: file.get(key, int, None) for key in ("target_hidden_size", "vocab_size")}
    values["use_sliding_window"] = bool(values["sliding_window"])
    values["attention_bias"] = "layers.0.self_attn.q_proj.bias" in weights
    values["taps"] = file.get("target_layers", list[int], file.get("extract_layers", list[int], ()))
    config = _resolve(file.path, values, target, overrides, qk_norm=False)
    restore_rotary_halves(weights, config.shapes(1, 1), config.stack.attentions[0].head_dim)
    return DrafterCheckpoint(config, weights, "llama.cpp")


def _checked(
    checkpoint: DrafterCheckpoint[Eagle3Config], target: TargetConfig | None
) -> DrafterCheckpoint[Eagle3Config]:
    config, weights = checkpoint.config, checkpoint.weights
    width, theirs = config.stack.hidden_size, config.target_hidden_size
    if target:
        check_pair(checkpoint, target, theirs)
    if _FC in weights and (columns := weights.size(_FC, -1)) != config.num_taps * theirs:
        raise PacelineError(
            f"{weights.source}: fc reads {columns} values, and not {config.num_taps} taps of "
            f"{theirs}. Correct target_hidden_size, or give its taps with --drafter-taps"
        )
    vocab_size = vocab_size_of(checkpoint) or 1
    drafted = weights.size("d2t", 0) if "d2t" in weights else vocab_size
    borrowed = [EMBEDDING, HEAD] if width == theirs else []
    weights.check(config.shapes(vocab_size, drafted), optional=["d2t", *borrowed])
    return checkpoint

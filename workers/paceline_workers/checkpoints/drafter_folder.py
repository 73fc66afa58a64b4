"""Drafters in the Hugging Face folders that z-lab and DeepSpec publish."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from paceline_workers.checkpoints.drafter import DrafterCheckpoint, DrafterConfig
from paceline_workers.checkpoints.hub import read_json
from paceline_workers.checkpoints.stack import Description, parse, read_stack
from paceline_workers.checkpoints.weights import open_safetensors
from paceline_workers.errors import PacelineError


class _Keys(Description):
    """The keys whose meaning needs translating, and those that mark a variant we cannot run."""

    target_layer_ids: tuple[int, ...] | None = None
    num_target_layers: int | None = None
    sample_from_anchor: bool | None = None
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None
    sliding_window: int | None = None
    use_swa: bool = False
    swa_window_size: int | None = None
    is_causal: bool | None = None
    causal: bool | None = None

    speculators_model_type: None = None
    projector_type: None = None
    layer_fusion: None = None
    attention_value_scale: None = None
    rope_is_neox_style: Literal[True] = True
    is_neox_style: Literal[True] = True


def read_folder(folder: Path) -> DrafterCheckpoint:
    source = folder / "config.json"
    top = read_json(source)
    nested = top.get("dflash_config")
    config = top | (nested if isinstance(nested, dict) else {})
    keys = parse(_Keys, config, source)
    deepspec = _is_deepspec(top, source)
    if (folder / "mask_embedding.pt").exists():
        raise PacelineError(f"{folder} has a mask_embedding.pt, which Paceline cannot use")
    stack = read_stack(top, source, qk_norm=True)
    from_anchor = deepspec if keys.sample_from_anchor is None else keys.sample_from_anchor
    resolved = {
        "stack": stack,
        "masks": _masks(keys, stack.num_hidden_layers, source),
        "taps": [
            index + 1 for index in _layer_ids(keys, stack.num_hidden_layers, deepspec, source)
        ],
        "first_row": 0 if from_anchor else 1,
    }
    defaults = {} if deepspec else {"block_size": 16}
    weights = open_safetensors(folder)
    if "d2t" in weights:  # In folders it holds offsets, where GGUF's holds ids.
        raise PacelineError(
            f"{folder} has a reduced vocabulary (d2t), which is only read from GGUF"
        )
    return DrafterCheckpoint(parse(DrafterConfig, defaults | config | resolved, source), weights)


def _is_deepspec(config: Mapping[str, Any], source: Path) -> bool:
    architectures = config.get("architectures")
    if (
        architectures in (["Qwen3DSparkModel"], ["DSparkDraftModel"])
        and "dflash_config" not in config
    ):
        return True
    if architectures == ["DFlashDraftModel"]:
        return False
    raise PacelineError(
        f"{source}: architectures is {architectures}, but the drafter folders that Paceline reads "
        "are z-lab's (DFlashDraftModel) and DeepSpec's (Qwen3DSparkModel)"
    )


def _layer_ids(keys: _Keys, layers: int, deepspec: bool, source: Path) -> tuple[int, ...]:
    if keys.target_layer_ids is not None:
        return keys.target_layer_ids
    if deepspec or keys.num_target_layers is None:
        raise PacelineError(f"{source} lacks target_layer_ids")
    # z-lab's own default spreads one tap per draft layer over the target.
    if layers == 1:
        return (keys.num_target_layers // 2,)
    return tuple(round(1 + k * (keys.num_target_layers - 4) / (layers - 1)) for k in range(layers))


def _masks(keys: _Keys, layers: int, source: Path) -> list[dict[str, Any]]:
    marked = [
        kind == "sliding_attention" for kind in keys.layer_types or ["full_attention"] * layers
    ]
    all_slide = keys.use_swa and not any(marked)
    window = (all_slide and keys.swa_window_size) or keys.sliding_window
    if (all_slide or any(marked)) and not window:
        raise PacelineError(f"{source} has sliding layers but lacks sliding_window")
    causal = keys.causal if keys.is_causal is None else keys.is_causal
    return [
        {
            "causal": slides if causal is None else causal,
            "window": window if slides or all_slide else None,
        }
        for slides in marked
    ]

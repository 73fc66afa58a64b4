"""The safetensors files of a Hugging Face folder, with FP8 weights expanded as they are read."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import PositiveInt
from safetensors import SafetensorError, safe_open

from paceline_workers.checkpoints.description import Description, parse
from paceline_workers.checkpoints.files import read_json, refuse_lfs_pointer
from paceline_workers.checkpoints.weights import Stored, Weights
from paceline_workers.errors import PacelineError

if TYPE_CHECKING:
    from torch import Tensor

UNINDEXED = "model*.safetensors"
INDEX = "model.safetensors.index.json"
MODELOPT = "hf_quant_config.json"
# Tensors that give away a quantisation which config.json does not declare.
_PACKED = {".qweight": "AWQ or GPTQ", ".weight_scale_2": "NVFP4", ".scales": "MLX"}
_UNREAD = (
    "which Paceline cannot read. Use an unquantised checkpoint, GGUF, or FP8 whose quant_method "
    "is fp8, fbgemm_fp8 or compressed-tensors"
)
# Scales for rounding activations and the cache to FP8, which Paceline does not do.
_ACTIVATION_SCALES = (".input_scale", ".k_scale", ".v_scale", ".kv_scale")
_TYPES = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


class _Index(Description):
    weight_map: dict[str, str] = {}  # noqa: RUF012 - Pydantic copies defaults


class Quantization(Description):
    quant_method: str | None = None
    format: str | None = None
    quant_algo: str | None = None
    """NVIDIA's ModelOpt writes this, and not always a method."""
    quantized_layers: dict[str, Quantization] = {}  # noqa: RUF012
    """Where ModelOpt mixes several."""
    group_size: int | None = None
    """MLX writes little else."""
    weight_block_size: tuple[PositiveInt, PositiveInt] = (128, 128)


def indexed_files(folder: Path) -> list[str]:
    index = parse(_Index, read_json(folder / INDEX, required=False), folder / INDEX)
    return sorted(set(index.weight_map.values()))


def read_quantization(config: Mapping[str, Any], source: Path) -> Quantization | None:
    stated, key = config.get("quantization_config"), "quantization_config"
    if stated is None:
        source, key = source.with_name(MODELOPT), "quantization"
        if (stated := read_json(source, required=False).get(key)) is None:
            return None
    found = parse(Quantization, stated, source)
    kind = found.quant_method, found.format
    if kind[0] in ("fp8", "fbgemm_fp8", "mxfp4") or kind == (
        "compressed-tensors",
        "float-quantized",
    ):
        return found
    if found.quant_algo:
        each = {layer.quant_algo or "" for layer in found.quantized_layers.values()}
        kind = "ModelOpt", " and ".join(sorted(each)) or found.quant_algo
    method = " ".join(filter(None, kind)) or (found.group_size and "MLX")
    if not method:
        raise PacelineError(f"{source}: {key} lacks quant_method")
    raise PacelineError(f"{source}: {key} is for {method}, {_UNREAD}")


def open_safetensors(folder: Path, quantization: Quantization | None) -> Weights:
    paths = [folder / name for name in indexed_files(folder)] or sorted(folder.glob(UNINDEXED))
    if not paths:
        raise PacelineError(f"{folder} holds no model.safetensors")
    if missing := [path.name for path in paths if not path.exists()]:
        raise PacelineError(
            f"{folder} lacks the shard {missing[0]}, which {INDEX} lists. Download it"
        )
    stored = {name: each for path in paths for name, each in list_tensors(path).items()}
    for ending, method in _PACKED.items():
        if any(name.endswith(ending) for name in stored):
            raise PacelineError(f"{folder} holds {method} weights, {_UNREAD}")
    weights = Weights(folder, stored)
    if quantization:
        weights.rename(lambda name: None if name.endswith(_ACTIVATION_SCALES) else name)
    for name in [name for name, each in stored.items() if each.type in ("F8_E4M3", "F8_E5M2")]:
        _attach_scale(weights, name, quantization or Quantization())
    return weights


def list_tensors(path: Path) -> dict[str, Stored]:
    """The library checks the file, but tensors are read by their offsets.

    It would either keep every page mapped, or parse the header again for each of 30,000 tensors.
    """
    refuse_lfs_pointer(path)
    try:
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (OSError, SafetensorError) as error:
        raise PacelineError(
            f"{path} is not a whole safetensors file ({error}). Download it again"
        ) from None
    header.pop("__metadata__", None)
    stored = {}
    for name, entry in header.items():
        (begin, end), kind, shape = entry["data_offsets"], entry["dtype"], tuple(entry["shape"])
        stored[name] = Stored(
            name, shape, kind, partial(_read, path, 8 + length + begin, end - begin, kind, shape)
        )
    return stored


def _read(path: Path, offset: int, size: int, kind: str, shape: tuple[int, ...]) -> Tensor:
    import torch

    if kind not in _TYPES:
        raise PacelineError(f"{path} holds tensors of type {kind}, which is not supported")
    data = torch.from_numpy(np.memmap(path, np.uint8, "c", offset, size))
    return data.view(getattr(torch, _TYPES[kind])).view(shape)


def _attach_scale(weights: Weights, name: str, quantization: Quantization) -> None:
    """One scale serves the whole matrix, a row, or a block."""
    weight = weights.stored[name]
    key = f"{name}_scale" if f"{name}_scale" in weights else f"{name}_scale_inv"
    *stack, rows, columns = (1, 1, *weight.shape)[-max(2, len(weight.shape)) :]
    height, width = quantization.weight_block_size
    spans = {
        (*stack, -(-rows // height), -(-columns // width)): (height, width),
        (*stack, rows, 1): (1, columns),
        (1,): (rows, columns),
        (): (rows, columns),
    }
    found = weights.stored[key].shape if key in weights else None
    scale = weights.take(key, found if found in spans else next(iter(spans)))

    def expand() -> Tensor:
        import torch

        down, across = spans[scale.shape]
        scales: Tensor = torch.atleast_2d(scale.values().float())
        scales = scales.repeat_interleave(down, -2).repeat_interleave(across, -1)
        return weight.values().float() * scales[..., :rows, :columns]

    weights.stored[name] = replace(weight, read=expand)

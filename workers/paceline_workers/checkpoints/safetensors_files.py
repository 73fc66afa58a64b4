"""The safetensors files of a Hugging Face folder."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np
from safetensors import SafetensorError, safe_open

from paceline_workers.checkpoints.description import Description, parse
from paceline_workers.checkpoints.files import read_json, refuse_lfs_pointer
from paceline_workers.checkpoints.quantized.config import Quantization
from paceline_workers.checkpoints.quantized.layouts import Layouts
from paceline_workers.checkpoints.weights import Shape, Stored, Weights
from paceline_workers.errors import PacelineError

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

UNINDEXED = "model*.safetensors"
INDEX = "model.safetensors.index.json"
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


@dataclass(frozen=True, slots=True)
class _Extent:
    path: Path
    offset: int
    size: int
    kind: str
    shape: Shape

    def __call__(self) -> Tensor:
        import torch

        if self.kind not in _TYPES:
            raise PacelineError(
                f"{self.path} holds tensors of type {self.kind}, which is not supported"
            )
        data = torch.from_numpy(np.memmap(self.path, np.uint8, "c", self.offset, self.size))
        return data.view(getattr(torch, _TYPES[self.kind])).view(self.shape)

    def integers(self) -> NDArray[np.int64]:
        data = np.fromfile(self.path, np.uint8, self.size, offset=self.offset)
        return data.view(_TYPES[self.kind]).astype(np.int64)


def indexed_files(folder: Path) -> list[str]:
    index = parse(_Index, read_json(folder / INDEX, required=False), folder / INDEX)
    return sorted(set(index.weight_map.values()))


def open_safetensors(folder: Path, quantization: Quantization | None) -> Weights:
    paths = [folder / name for name in indexed_files(folder)] or sorted(folder.glob(UNINDEXED))
    if not paths:
        raise PacelineError(f"{folder} holds no model.safetensors")
    if missing := [path.name for path in paths if not path.exists()]:
        raise PacelineError(
            f"{folder} lacks the shard {missing[0]}, which {INDEX} lists. Download it"
        )
    stored = {name: each for path in paths for name, each in list_tensors(path).items()}
    weights, stated = Weights(folder, stored), quantization or Quantization()
    Layouts(weights, stated, lambda each: cast(_Extent, each.read).integers()).join()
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
            name, shape, kind, _Extent(path, 8 + length + begin, end - begin, kind, shape)
        )
    return stored

"""A GGUF file's keys and tensors, whole or split into shards.

The header is parsed here because `gguf.GGUFReader` makes an array of every token: it takes 6 s and
150 MB for a vocabulary of 49,000, in each of the several processes that open the file.
"""

from __future__ import annotations

import math
import mmap
import re
import struct
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as Value
from pydantic import TypeAdapter, ValidationError

from paceline_kernels.formats import NVFP4_SCALED, WEIGHT_FORMATS, Matrix, Quantized
from paceline_workers.checkpoints.files import refuse_lfs_pointer
from paceline_workers.checkpoints.weights import Shape, Stored
from paceline_workers.errors import PacelineError, describe

SHARD = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")

T = TypeVar("T")
D = TypeVar("D")

_SCALARS = dict(zip([*range(8), 10, 11, 12], "BbHhIif?Qqd", strict=True))
_ELEMENTS = {
    Type.F32: "float32",
    Type.F16: "float16",
    Type.BF16: "bfloat16",
    Type.F64: "float64",
    Type.I8: "int8",
    Type.I16: "int16",
    Type.I32: "int32",
    Type.I64: "int64",
}
# With those that the gguf package lacks: three that llama.cpp withdrew, and its newest.
_TYPE_NAMES = {31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8", 42: "Q2_0", 43: "F8_E4M3"}
_TYPE_NAMES |= {kind.value: kind.name for kind in Type}


class _Extent(NamedTuple):
    path: Path
    offset: int
    shape: Shape
    type: Type

    @property
    def byte_shape(self) -> Shape:
        return tuple(gguf.quant_shape_to_byte_shape(self.shape, self.type))

    def map(self) -> np.ndarray[Any, Any]:
        """Mapped by itself, so that its pages leave this process when it is dropped."""
        return np.memmap(self.path, np.uint8, "c", self.offset, self.byte_shape)


class GgufFile:
    """Keys may be named without the architecture that prefixes them."""

    def __init__(self, path: Path) -> None:
        """`path` may be any of the shards."""
        self.path, *others = _shards(path)
        self.keys, self._extents = _read_header(self.path)
        for other in others:
            self._extents |= _read_header(other)[1]
        self.architecture = ""
        self.architecture = self.require("general.architecture", str)
        if (count := self.get("split.count", int, 1)) > 1 + len(others):
            raise PacelineError(
                f"{path} is one of {count} shards, which must keep their names ending in "
                f"-00001-of-{count:05}.gguf and so on"
            )

    def full_name(self, key: str) -> str:
        general = key.startswith(("general.", "tokenizer.", "split.", "paceline."))
        return key if general else f"{self.architecture}.{key}"

    def __contains__(self, key: str) -> bool:
        return self.full_name(key) in self.keys

    def require(self, key: str, kind: type[T]) -> T:
        name = self.full_name(key)
        if name not in self.keys:
            raise PacelineError(f"{self.path} lacks the key {name}. Convert the model again")
        try:
            return TypeAdapter(kind).validate_python(self.keys[name])
        except ValidationError as error:
            found = f"{self.keys[name]!r:.80}"
            raise PacelineError(f"{self.path}: {name} is {found}: {describe(error)}") from None

    def get(self, key: str, kind: type[T], default: D) -> T | D:
        return self.require(key, kind) if key in self else default

    def tensors(self) -> dict[str, Stored]:
        tensors = {
            name: Stored(name, extent.shape, extent.type.name, partial(_read_tensor, extent))
            for name, extent in self._extents.items()
        }
        for blocks in [each for each in tensors.values() if each.type == "NVFP4"]:
            module = blocks.name.removesuffix(".weight")
            tensors.pop(f"{module}.input_scale", None)  # Activations are not quantised.
            scale = tensors.get(f"{module}.scale")
            if scale and scale.shape == (blocks.shape[:-2] or (1,)):  # One for each expert.
                read = partial(_read_scaled, blocks, tensors.pop(scale.name))
                tensors[blocks.name] = replace(blocks, type=NVFP4_SCALED.name, read=read)
        return tensors

    def floats(self, name: str) -> list[float]:
        """A small tensor that is part of the description, read without torch."""
        extent = self._extents[name]
        return [float(x) for x in gguf.dequantize(extent.map(), extent.type).flat]


def shard_names(name: str) -> list[str]:
    """All the shards, given the name of one. Empty for a file that is whole."""
    if not (match := SHARD.search(name)):
        return []
    stem, count = name[: match.start()], max(int(match[2]), 1)
    return [f"{stem}-{n + 1:05}-of-{match[2]}.gguf" for n in range(count)]


def _shards(path: Path) -> list[Path]:
    if not (shards := [path.with_name(name) for name in shard_names(path.name)]):
        return [path]
    if missing := [shard.name for shard in shards if not shard.exists()]:
        raise PacelineError(f"{path} is one of {len(shards)} shards: put {missing[0]} beside it")
    return shards


class _Cursor:
    def __init__(self, data: mmap.mmap) -> None:
        self._data, self.offset = data, 0

    def unpack(self, code: str, count: int = 1) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{count}{code}", self._data, self.offset)
        self.offset += count * struct.calcsize(code)
        return values

    def value(self, kind: int) -> Any:
        if kind == Value.STRING:
            return self.unpack("s", *self.unpack("Q"))[0].decode(errors="replace")
        if kind != Value.ARRAY:
            return self.unpack(_SCALARS[kind])[0]
        (kind,), (count,) = self.unpack("I"), self.unpack("Q")
        if kind in _SCALARS:
            return list(self.unpack(_SCALARS[kind], count))
        return [self.value(kind) for _ in range(count)]

    def tensors(self, count: int) -> Iterator[tuple[str, Shape, int, int]]:
        for _ in range(count):
            name, shape = self.value(Value.STRING), self.unpack("Q", *self.unpack("I"))[::-1]
            yield name, shape, self.unpack("I")[0], self.unpack("Q")[0]


def _read_header(path: Path) -> tuple[dict[str, Any], dict[str, _Extent]]:
    refuse_lfs_pointer(path)
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            cursor, size = _Cursor(data), len(data)
            magic, version = cursor.unpack("I", 2)
            if magic != gguf.GGUF_MAGIC:
                raise PacelineError(f"{path} is not a GGUF file, nor a Hugging Face folder")
            if version not in (2, 3):
                raise PacelineError(f"{path} is of GGUF version {version}, and not of 2 or 3")
            tensor_count, key_count = cursor.unpack("Q", 2)
            keys = {
                cursor.value(Value.STRING): cursor.value(*cursor.unpack("I"))
                for _ in range(key_count)
            }
            listed = list(cursor.tensors(tensor_count))
        start = cursor.offset + -cursor.offset % keys.get("general.alignment", 32)
        extents = {
            name: _Extent(path, start + offset, shape or (1,), _tensor_type(path, name, kind))
            for name, shape, kind, offset in listed
        }
        needed = max((e.offset + math.prod(e.byte_shape) for e in extents.values()), default=0)
    except (struct.error, ValueError, KeyError, TypeError, ArithmeticError, RecursionError):
        raise PacelineError(
            f"{path} is not a whole GGUF file: its header is truncated or damaged. "
            "Download it again"
        ) from None
    if size < needed:
        raise PacelineError(
            f"{path} is not a whole GGUF file: it is truncated to {size} of {needed} bytes. "
            "Download it again"
        )
    return keys, extents


def _tensor_type(path: Path, name: str, number: int) -> Type:
    try:
        kind = Type(number)
        if kind not in _ELEMENTS:
            gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
    except (ValueError, NotImplementedError):
        raise PacelineError(
            f"{path}: tensor {name} is of GGML type {_TYPE_NAMES.get(number, number)}, which "
            "Paceline cannot read. Use another quantisation, such as Q4_K_M"
        ) from None
    return kind


def _read_tensor(extent: _Extent) -> Matrix:
    import torch

    data = torch.from_numpy(extent.map())
    if extent.type in _ELEMENTS:
        return data.view(getattr(torch, _ELEMENTS[extent.type]))
    return Quantized(WEIGHT_FORMATS[extent.type.name], data)


def _read_scaled(blocks: Stored, scale: Stored) -> Matrix:
    matrix = blocks.read()
    assert isinstance(matrix, Quantized)
    return NVFP4_SCALED.build(matrix, scale.values().view(*blocks.shape[:-2], 1))

"""A `quantization_config`, as each maker writes it: whether it is read, and what it implies."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import translate
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import AliasChoices, Field, PositiveInt, StringConstraints

from paceline_kernels.formats import MXFP4, NVFP4_SCALED, Blocks, grouped_format
from paceline_workers.checkpoints.description import Description, parse
from paceline_workers.checkpoints.files import read_json
from paceline_workers.errors import PacelineError

MODELOPT = "hf_quant_config.json"
UNREAD = (
    "which Paceline cannot read. Use a checkpoint in 16 bits, GGUF, FP8, NVFP4 or MXFP4, or in "
    "AWQ, GPTQ or compressed-tensors with 4 or 8 bits"
)


class Scheme(NamedTuple):
    """How one matrix is quantised."""

    code: Literal["INT4", "INT8", "FP8", "NVFP4", "MXFP4"]
    group: int = 0
    """The inputs that share a scale, or 0 for a whole row."""
    ordered: bool = False
    """GPTQ's activation order, in which a group's inputs are not neighbours."""

    def held_as(self, inputs: int) -> Blocks | None:
        """None if no format has such groups or rows."""
        if self.code == "NVFP4" or self.code == "MXFP4":
            blocks = NVFP4_SCALED if self.code == "NVFP4" else MXFP4
            return None if inputs % blocks.block else blocks
        return grouped_format(self.code, self.group or inputs, inputs, self.ordered)


# For each quant_method, the layouts that are read.
_LAYOUTS = {
    "fp8": (),
    "fbgemm_fp8": (),
    "mxfp4": (),  # gpt-oss, whose family reads its experts.
    "modelopt": (),
    "awq": ("gemm",),
    "gptq": ("gptq", "gptq_v2"),
    "compressed-tensors": (
        *("dense", "mixed-precision", "pack-quantized", "nvfp4-pack-quantized"),
        *(f"{kind}-quantized" for kind in ("float", "int", "naive", "mxfp8", "mxfp4-pack")),
    ),
}
_ALGORITHMS = {  # ModelOpt's.
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"), Scheme("FP8")),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), Scheme("NVFP4")),
    **dict.fromkeys(("MXFP4", "W4A8_MXFP4_FP8"), Scheme("MXFP4")),
    "MXFP8": Scheme("FP8", 32),
}
_Algorithm = Annotated[str, StringConstraints(to_upper=True)]
_IGNORE = "ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers"


class _Weights(Description):
    num_bits: int = 8
    type: str = "int"
    group_size: int | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    actorder: str | bool | None = None
    symmetric: bool = True

    @property
    def scheme(self) -> Scheme:
        group = self.block_structure[1] if self.block_structure else max(self.group_size or 0, 0)
        if self.type == "int":
            return integers(self.num_bits, group, self.actorder in ("group", "dynamic", True))
        if self.num_bits == 4:
            return Scheme("NVFP4" if group == 16 else "MXFP4")
        return Scheme("FP8", group)


class _Group(Description):
    targets: tuple[str, ...] = ("Linear",)
    weights: _Weights | None = None
    format: str | None = None


class _Layer(Description):
    quant_algo: _Algorithm


class _Sparsity(Description):
    format: str = "dense"


class _Applied(Description):
    location: str


class _Transform(Description):
    apply: tuple[_Applied, ...] = ()


class _Transforms(Description):
    config_groups: dict[str, _Transform] = {}  # noqa: RUF012 - Pydantic copies defaults


class Quantization(Description):
    quant_method: str | None = None
    format: str | None = Field(None, validation_alias=AliasChoices("checkpoint_format", "format"))
    ignore: tuple[str, ...] = Field((), validation_alias=AliasChoices(*_IGNORE))
    weight_block_size: tuple[PositiveInt, PositiveInt] = (128, 128)
    # AWQ's and GPTQ's.
    bits: int = 4
    group_size: int | None = None
    version: str | int | float | None = None
    desc_act: bool = False
    static_groups: bool = False
    is_marlin_format: bool = False
    lm_head: bool = False
    dynamic: dict[str, Any] = {}  # noqa: RUF012
    # ModelOpt's.
    quant_algo: _Algorithm | None = None
    quantized_layers: dict[str, _Layer] = {}  # noqa: RUF012
    # compressed-tensors'.
    config_groups: dict[str, _Group] = {}  # noqa: RUF012
    sparsity_config: _Sparsity = _Sparsity()
    transform_config: _Transforms = _Transforms()

    @property
    def method(self) -> str | None:
        """ModelOpt does not always state one, and MLX never does."""
        if self.quant_algo:
            return "modelopt"
        return (self.quant_method or "").lower() or ("MLX" if self.group_size else None)

    @cached_property
    def blocks(self) -> list[tuple[int, int]]:
        """The rows and columns that may share a scale. 32 columns do in the MX formats."""
        stated = [group.weights for group in self.config_groups.values() if group.weights]
        blocks = [each.block_structure or (1, each.scheme.group or 32) for each in stated]
        return [*blocks, self.weight_block_size, (1, max(self.group_size or 0, 0) or 32)]

    @cached_property
    def has_zero_points(self) -> bool:
        """Whether all of compressed-tensors' integers must."""
        stated = [group.weights for group in self.config_groups.values() if group.weights]
        return bool(stated) and not any(each.symmetric for each in stated)

    def unread(self) -> str | None:
        """What it describes, in words, if Paceline cannot read that."""
        if self.method not in _LAYOUTS:
            return self.method
        if self.quant_algo:
            each = {layer.quant_algo for layer in self.quantized_layers.values()}
            others = sorted((each or {self.quant_algo}) - _ALGORITHMS.keys())
            return f"ModelOpt {' and '.join(others)}" if others else None
        groups = self.config_groups.values()
        layouts = [self.format, *(group.format for group in groups)]
        layouts.append(str(self.version) if self.method == "awq" and self.version else None)
        layouts.append("marlin" if self.is_marlin_format else None)
        for layout in filter(None, layouts):
            if (known := _LAYOUTS[self.method]) and layout.lower() not in known:
                return f"{self.method} in the layout {layout}"
        for bits in (self.bits, *(group.weights.num_bits for group in groups if group.weights)):
            if bits != 4 and (bits != 8 or self.method == "awq"):
                return f"{self.method} with {bits} bits"
        if self.sparsity_config.format != "dense":
            return f"{self.method} in the layout {self.sparsity_config.format}"
        transforms = self.transform_config.config_groups.values()
        if any(not at.location.startswith("weight") for each in transforms for at in each.apply):
            return f"{self.method} with transforms of activations"
        return None

    def scheme_of(self, spellings: Sequence[str]) -> Scheme | None:
        """That of a linear module, given the names that it may have. Files are read without it."""
        if any(name in self._ignored for name in spellings):
            return None
        for modules, scheme in self._named:
            if any(name in modules for name in spellings):
                return scheme
        has_head = self.lm_head or self.method == "compressed-tensors"
        return self._others if has_head or spellings[0] != "lm_head" else None

    @cached_property
    def _ignored(self) -> _Modules:
        skipped = [f"re:{key[2:]}" for key in self.dynamic if key.startswith("-:")]
        return _Modules([*self.ignore, *skipped])

    @cached_property
    def _named(self) -> list[tuple[_Modules, Scheme]]:
        if layers := self.quantized_layers.items():
            return [
                (_Modules(name for name, layer in layers if layer.quant_algo == algorithm), scheme)
                for algorithm, scheme in _ALGORITHMS.items()
            ]
        groups = self.config_groups.values()
        return [(_Modules(each.targets), each.weights.scheme) for each in groups if each.weights]

    @cached_property
    def _others(self) -> Scheme | None:
        if self.quant_algo:
            return _ALGORITHMS.get(self.quant_algo)
        if self.method in ("awq", "gptq"):
            group = max(self.group_size or 128, 0)
            return integers(self.bits, group, self.desc_act and not self.static_groups)
        if self.method in ("fp8", "fbgemm_fp8"):
            return Scheme("FP8", self.weight_block_size[1])
        groups = [each for each in self.config_groups.values() if "Linear" in each.targets]
        return next((each.weights.scheme for each in groups if each.weights), None)


class _Modules:
    """A list of names, parts of names, globs, and regular expressions after `re:`."""

    def __init__(self, entries: Iterable[str]) -> None:
        self._names = set(entries)
        patterns = [name[3:] for name in self._names if name.startswith("re:")]
        patterns += [translate(name) for name in self._names if "*" in name and name[:3] != "re:"]
        try:
            self._patterns = [re.compile(each) for each in patterns]
        except re.error as error:
            raise PacelineError(
                f"quantization_config has the bad pattern {error.pattern!r}: {error}"
            ) from None

    def __contains__(self, module: str) -> bool:
        parts = module.split(".")
        runs = (".".join(parts[i:j]) for i, j in combinations(range(len(parts) + 1), 2))
        return not self._names.isdisjoint(runs) or any(p.match(module) for p in self._patterns)


def integers(bits: int, group: int, ordered: bool) -> Scheme:
    return Scheme("INT4" if bits == 4 else "INT8", group, ordered and group > 0)


def read_quantization(config: Mapping[str, Any], source: Path) -> Quantization | None:
    stated, key = config.get("quantization_config"), "quantization_config"
    if stated is None:
        source, key = source.with_name(MODELOPT), "quantization"
        if (stated := read_json(source, required=False).get(key)) is None:
            return None
        if isinstance(stated, dict):  # It has no algorithm if only the cache is quantised.
            stated = {"quant_method": "modelopt", **stated}
    found = parse(Quantization, stated, source)
    if not found.method:
        raise PacelineError(f"{source}: {key} lacks quant_method")
    if unread := found.unread():
        raise PacelineError(f"{source}: {key} is for {unread}, {UNREAD}")
    return found

"""Finds each quantised matrix among a checkpoint's tensors, and makes one tensor of its parts.

Names, shapes and types decide, since a config need not say how each matrix is stored.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

import numpy as np

from paceline_kernels.formats import Blocks, Grouped, Matrix
from paceline_workers.checkpoints.quantized import codes
from paceline_workers.checkpoints.quantized.config import UNREAD, Quantization, Scheme, integers
from paceline_workers.checkpoints.weights import Shape, Stored, Weights
from paceline_workers.errors import PacelineError

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from torch import Tensor

# The endings of tensors that give a method away, whatever config.json declares.
_UNREAD = {
    (".absmax", ".SCB"): "bitsandbytes",
    (".biases",): "MLX",
    (".q_weight",): "EXL2",
    (".trellis",): "EXL3",
    (".W_q",): "HQQ",
    (".codebooks",): "AQLM",
    (".B",): "Marlin",
    ("._data",): "Quanto",
    ("._weight_qdata",): "TorchAO",
    (".bitmask",): "sparse compressed-tensors",
    (".pre_quant_scale",): "ModelOpt AWQ or SmoothQuant",
}
# For rounding activations and the cache, which Paceline does in its own way or not at all.
_NOT_OF_WEIGHTS = re.compile(
    r"\.(input|input_global|output|activation|q|k|v|kv|prob)_(scale|scale_ub|zero_point)$"
    r"|_proj\.[kv]_bias$"
)
_FLOATS = "BF16", "F16", "F32"
_FP8 = "F8_E4M3", "F8_E5M2"
_EXPONENTS = "U8", "F8_E8M0"


@dataclass
class Layouts:
    weights: Weights
    stated: Quantization
    peek: Callable[[Stored], NDArray[np.int64]]
    """Reads a small tensor of integers without torch."""

    def join(self) -> None:
        weights = self.weights
        for endings, method in _UNREAD.items():
            if any(name.endswith(endings) for name in weights.stored):
                raise PacelineError(f"{weights.source} holds {method} weights, {UNREAD}")
        weights.rename(lambda name: None if _NOT_OF_WEIGHTS.search(name) else name)
        for name, stored in list(weights.stored.items()):
            if len(stored.shape) < 2 or "_scale" in name.rpartition(".")[2]:
                continue
            if name.endswith(".qweight"):
                self._awq_or_gptq(name.removesuffix(".qweight"), stored)
            elif name.endswith(".weight_packed"):
                read = self._fp4 if stored.type == "U8" else self._packed_integers
                read(name.removesuffix("_packed"), stored)
            elif stored.type == "U8" and f"{name}_scale" in weights:
                self._fp4(name, stored)
            elif stored.type in _FP8 or (stored.type == "I8" and f"{name}_scale" in weights):
                self._bytes(name, stored)

    def _awq_or_gptq(self, module: str, packed: Stored) -> None:
        """Both are transposed. AWQ's words run along the outputs, and GPTQ's along the inputs."""
        if self.stated.method not in ("awq", "gptq"):
            raise PacelineError(
                f"{self.weights.source} holds AWQ or GPTQ weights, but its config.json does not "
                "say which. Add the quantization_config of the model that they came from"
            )
        awq, weights = self.stated.method == "awq", self.weights
        count, outputs = (weights.size(f"{module}.scales", axis) for axis in (0, 1))
        bits = 4 if awq else 32 * weights.size(f"{module}.qzeros", 1) // max(outputs, 1)
        scales = self._take(f"{module}.scales", (count, outputs), _FLOATS)
        if bits not in (4, 8) and f"{module}.qzeros" in weights:
            raise PacelineError(f"{weights.source} holds GPTQ weights with {bits} bits, {UNREAD}")
        zeros = self._take(f"{module}.qzeros", (count, outputs * bits // 32), ["I32"])
        rows = packed.shape[0]
        self._take(packed.name, (rows, outputs // 8 if awq else outputs), ["I32"])
        version = 2 if self.stated.format == "gptq_v2" else 1

        def read() -> tuple[Tensor, Tensor, Tensor]:
            if awq:
                weight, zero = codes.awq_fields(packed.values()).T, codes.awq_fields(zeros.values())
            else:
                weight = codes.fields(packed.values().T, bits)
                zero = codes.gptq_zeros(zeros.values(), bits, version)
            return weight, scales.values().T, zero.T

        shape = outputs, rows if awq else rows * 32 // bits
        self._add_integers(f"{module}.weight", packed, shape, bits, count, f"{module}.g_idx", read)
        if not awq and (bias := weights.stored.get(f"{module}.bias")):
            weights.stored[f"{module}.bias"] = replace(bias, spare=True)

    def _packed_integers(self, name: str, packed: Stored) -> None:
        """compressed-tensors': codes run along the inputs, and zero points along the outputs."""
        stated = self._take(f"{name}_shape", (len(packed.shape),), ["I64", "I32"])
        *stack, outputs, inputs = shape = tuple(self.peek(stated).tolist())
        bits = 4 if packed.shape[-1] == -(-inputs // 8) else 8
        self._take(packed.name, (*stack, outputs, -(-inputs * bits // 32)), ["I32"])
        count = self.weights.size(f"{name}_scale", -1)
        scales = self._take(f"{name}_scale", (*stack, outputs, count), _FLOATS)
        zeros = None
        if (key := f"{name}_zero_point") in self.weights or self.stated.has_zero_points:
            zeros = self._take(key, (*stack, -(-outputs * bits // 32), count), ["I32"])

        def read() -> tuple[Tensor, Tensor, Tensor | int]:
            weight = codes.fields(packed.values(), bits)[..., :inputs]
            if zeros is None:
                return weight, scales.values(), 1 << bits - 1
            return weight, scales.values(), codes.fields(zeros.values().mT, bits)[..., :outputs].mT

        self._add_integers(name, packed, shape, bits, count, f"{name}_g_idx", read)

    def _add_integers(
        self,
        name: str,
        packed: Stored,
        shape: Shape,
        bits: int,
        count: int,
        index: str,
        read: Callable[[], tuple[Tensor, Tensor, Tensor | int]],
    ) -> None:
        """`read` gives codes, and `count` scales and zeros a row. `index` names any g_idx."""
        inputs = shape[-1]
        sizes = [width for height, width in self.stated.blocks if height == 1]
        sizes.append(inputs // max(count, 1))
        if not (group := next((n for n in sizes if n and -(-inputs // n) == count > 0), 0)):
            raise self._damaged(packed, f"has {inputs} inputs, which {count} groups do not divide")
        g_idx, regular = None, True
        if index in self.weights:
            g_idx = self._take(index, (inputs,), ["I32", "I64"])
            groups, in_turn = self.peek(g_idx), np.arange(inputs) // group
            if groups.min() < 0 or groups.max() >= count:
                raise self._damaged(g_idx, f"names groups other than the {count} that there are")
            if np.array_equal(groups, in_turn):
                g_idx = None
            else:
                regular = len(shape) == 2 and np.array_equal(np.sort(groups), in_turn)
        held = integers(bits, group, g_idx is not None).held_as(inputs) if regular else None

        def matrix() -> Matrix:
            order = g_idx.values() if g_idx else None
            return codes.grouped(cast(Grouped | None, held), group, *read(), order)

        self._add(name, packed, shape, held, matrix)

    def _bytes(self, name: str, weight: Stored) -> None:
        """FP8 or integers, whose scales each serve the whole matrix, a row, or a block."""
        *stack, rows, columns = weight.shape
        blocks = [*self.stated.blocks, (1, columns), (rows, columns)]
        spans: dict[Shape, tuple[int, int]] = {(): blocks[-1], (1,): blocks[-1]}
        for height, width in blocks[::-1]:
            down, across = -(-rows // height), -(-columns // width)
            spans[*stack, down, across] = spans[*stack, down, 1, across, 1] = height, width
        spans.setdefault((*stack, rows), (1, columns))
        key = f"{name}_scale" if f"{name}_scale" in self.weights else f"{name}_scale_inv"
        found = self.weights.stored[key].shape if key in self.weights else None
        shape = found if found in spans else (*stack, rows, 1)
        scales, (height, width) = self._take(key, shape, _FLOATS + _EXPONENTS), spans[shape]
        is_fp8, zeros = weight.type in _FP8, None
        if not is_fp8 and (f"{name}_zero_point" in self.weights or self.stated.has_zero_points):
            zeros = self._take(f"{name}_zero_point", shape, ["I8"])
        held = Scheme("FP8" if is_fp8 else "INT8", width).held_as(columns)
        if weight.type == "F8_E5M2":
            held = None

        def by_row(values: Tensor) -> Tensor:
            blocked = values.reshape(-1, -(-rows // height), -(-columns // width))
            return codes.block_scales(blocked if stack else blocked[0], rows, height)

        def matrix() -> Matrix:
            values = weight.values() if is_fp8 else codes.unsigned(weight.values())
            zero = 0 if is_fp8 else 128 + by_row(zeros.values()) if zeros else 128
            scale = by_row(scales.values())
            return codes.grouped(cast(Grouped | None, held), width, values, scale, zero)

        self._add(name, self.weights.take(name, weight.shape), weight.shape, held, matrix)

    def _fp4(self, name: str, packed: Stored) -> None:
        """For NVFP4, ModelOpt multiplies by a second scale, and compressed-tensors divides."""
        self._take(packed.name, packed.shape, ["U8"])
        *rows, inputs = shape = (*packed.shape[:-1], 2 * packed.shape[-1])
        key = f"{name}_scale_2" if packed.name == name else f"{name}_global_scale"
        first, second = self.weights.stored.get(f"{name}_scale"), None
        if first and first.type in _EXPONENTS and key not in self.weights:
            code, group, types = Scheme("MXFP4"), 32, _EXPONENTS
        else:
            code, group, types = Scheme("NVFP4"), 16, ("F8_E4M3", "U8")
            one = () if key in self.weights and not self.weights.stored[key].shape else (1,)
            second = self._take(key, one, _FLOATS)
        if inputs % group:
            raise self._damaged(packed, f"has {inputs} inputs, which {group} does not divide")
        scales = self._take(f"{name}_scale", (*rows, inputs // group), types)

        def matrix() -> Matrix:
            scale = second.values().float() if second else None
            if scale is not None and packed.name != name:
                scale = scale.reciprocal()
            return codes.fp4(packed.values(), scales.values(), scale)

        self._add(name, packed, shape, code.held_as(inputs), matrix)

    def _add(
        self, name: str, part: Stored, shape: Shape, held: Blocks | None, read: Callable[[], Matrix]
    ) -> None:
        self.weights.add(name, Stored(part.name, shape, held.name if held else "F32", read))

    def _take(self, name: str, shape: Shape, types: Collection[str]) -> Stored:
        stored = self.weights.take(name, shape)
        if stored.type not in types:
            raise self._damaged(stored, f"is of type {stored.type}, and not {' or '.join(types)}")
        return stored

    def _damaged(self, stored: Stored, fault: str) -> PacelineError:
        return PacelineError(f"{self.weights.source}: tensor {stored.name} {fault}")

"""Named tensors on disk, and the check that they are exactly the ones a model needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline_kernels.formats import (
    FLOATS,
    Blocks,
    Grouped,
    Matrix,
    Quantized,
    WeightFormat,
    dense,
    format_of,
    weight_format,
)
from paceline_workers.errors import PacelineError

if TYPE_CHECKING:  # Checking a file should not cost the import of torch.
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

Shape = tuple[int, ...]
Shapes = dict[str, Shape]

_REMEDY = "Check that the weights and their configuration belong together, or fetch both again"


@dataclass(frozen=True)
class Stored:
    name: str
    """As the file spells it."""
    shape: Shape
    type: str
    read: Callable[[], Matrix]
    spare: bool = False
    """Dropped if the model has no place for it: AutoGPTQ wrote a bias of zeros for each matrix."""

    @property
    def format(self) -> WeightFormat[Any]:
        return weight_format(self.type)

    def values(self) -> Tensor:
        return dense(self.read())

    def pick(self, index: Any, shape: Shape) -> Stored:
        """Some of its rows, which stay quantised."""
        return replace(self, shape=shape, read=lambda: self.read()[index])

    def pick_columns(self, columns: NDArray[np.intp]) -> Stored:
        """They stay quantised, unless a cut falls inside a block."""
        whole = self if self.format.can_take(columns) else self.expanded()

        def read() -> Matrix:
            matrix = whole.read()
            taken: Matrix = format_of(matrix).take_columns(matrix, columns)
            return taken

        return replace(whole, shape=(*self.shape[:-1], len(columns)), read=read)

    def expanded(self) -> Stored:
        return self if self.format is FLOATS else replace(self, type="F32", read=self.values)

    def convert(self, function: Callable[[Tensor], Tensor], shape: Shape | None = None) -> Stored:
        return replace(
            self, shape=shape or self.shape, read=lambda: function(self.values().float())
        )


@dataclass
class Weights:
    """A checkpoint's tensors, each read when asked for.

    A format's reader renames, splits and stacks them until they are the ones that models ask for.
    """

    source: Path
    stored: dict[str, Stored]
    spell: Callable[[str], str] = str
    """What this format would call a tensor that it lacks."""

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    def __getitem__(self, name: str) -> Tensor:
        return self.stored[name].values()

    def matrix(self, name: str) -> Matrix:
        """Still in its blocks, if it is quantised."""
        return self.stored[name].read()

    def size(self, name: str, dimension: int) -> int:
        """One dimension of a tensor. If that is missing or misshapen, `check` will say so."""
        shape = self.stored[name].shape if name in self else ()
        return shape[dimension] if -len(shape) <= dimension < len(shape) else 1

    @property
    def count(self) -> int:
        """The number of parameters."""
        return sum(math.prod(stored.shape) for stored in self.stored.values())

    @property
    def quantized(self) -> bool:
        """If so, a tied embedding is held once, even where it must be rounded as the head is."""
        return any(stored.format is not FLOATS for stored in self.stored.values())

    def rename(self, rule: Callable[[str], str | None]) -> None:
        """Those that the rule gives no name are dropped."""
        before, self.stored = self.stored, {}
        for name, stored in before.items():
            if new := rule(name):
                self.add(new, stored)

    def take(self, name: str, shape: Shape) -> Stored:
        """Remove a tensor, which must have this shape."""
        self._check_present([name])
        self._check_shape(self.stored[name], shape)
        return self.stored.pop(name)

    def restore_row(self, name: str) -> None:
        """For a matrix of one row in GGUF: llama.cpp's quantiser writes it as a vector."""
        if name in self and len((stored := self.stored[name]).shape) == 1:
            self.stored[name] = stored.pick(None, (1, *stored.shape))

    def split(self, name: str, parts: Mapping[str, Shape]) -> None:
        """If the file has the parts' rows merged in one tensor, undo that."""
        if name not in self:
            return
        first = next(iter(parts.values()))
        axis = max(len(first) - 2, 0)
        ends = list(accumulate(shape[axis] for shape in parts.values()))
        merged = self.take(name, (*first[:axis], ends[-1], *first[axis + 1 :]))
        for (part, shape), end in zip(parts.items(), ends, strict=True):
            rows = (*[slice(None)] * axis, slice(end - shape[axis], end))
            self.add(part, merged.pick(rows, shape))

    def stack(self, names: Sequence[str], into: str, shape: Shape) -> None:
        """If the file has a tensor's slices as tensors of their own, join them.

        They stay quantised, unless they differ in format or each has an order of its own.
        """
        if any(name in self for name in names):
            parts = [self.take(name, shape[1:]) for name in names]
            first, *others = {part.format for part in parts}
            if others or (isinstance(first, Grouped) and first.ordered):
                parts = [part.expanded() for part in parts]
            self.add(into, replace(parts[0], shape=shape, read=partial(_read_stack, parts)))

    def check(self, expected: Shapes, optional: Collection[str] = ()) -> None:
        """Refuse a missing, misshapen or unused tensor: any of them would give wrong numbers."""
        self.stored = {k: v for k, v in self.stored.items() if k in expected or not v.spare}
        unused = [stored.name for name, stored in self.stored.items() if name not in expected]
        self._check_present([name for name in expected if name not in optional], unused)
        for name, stored in self.stored.items():
            self._check_shape(stored, expected[name])
            if is_integer(stored) != (name == "d2t"):
                wanted = "integers" if name == "d2t" else "floating-point or quantised values"
                raise PacelineError(
                    f"{self.source}: tensor {stored.name} is of type {stored.type}, but must hold "
                    f"{wanted}. Use a checkpoint that does"
                )

    def add(self, name: str, stored: Stored) -> None:
        if name in self:
            raise PacelineError(
                f"{self.source} holds the same weights twice, as {self.stored[name].name} and as "
                f"{stored.name}. Remove one"
            )
        self.stored[name] = stored

    def _check_present(self, names: Sequence[str], unused: Sequence[str] = ()) -> None:
        missing = [self.spell(name) for name in names if name not in self]
        faults = [
            f"{fault} {', '.join(some[:3])}" + (f" and {len(some) - 3} more" if some[3:] else "")
            for fault, some in (
                ("lacks the tensor", missing),
                ("has the unexpected tensor", list(dict.fromkeys(unused))),
            )
            if some
        ]
        if faults:
            raise PacelineError(f"{self.source} {' and '.join(faults)}. {_REMEDY}")

    def _check_shape(self, stored: Stored, shape: Shape) -> None:
        if stored.shape != shape:
            raise PacelineError(
                f"{self.source}: tensor {stored.name} has shape {list(stored.shape)}, "
                f"but the configuration calls for {list(shape)}. {_REMEDY}"
            )


def is_integer(stored: Stored) -> bool:
    return stored.type == "BOOL" or (stored.type[0] in "IU" and stored.type[1:].isdigit())


def held(tensors: Mapping[str, Tensor]) -> dict[str, Stored]:
    """Tensors that are already in memory."""
    return {
        name: Stored(
            name,
            tuple(tensor.shape),
            "BF16"
            if str(tensor.dtype) == "torch.bfloat16"
            else f"{'F' if tensor.is_floating_point() else 'I'}{8 * tensor.itemsize}",
            tensor.detach,
        )
        for name, tensor in tensors.items()
    }


def _read_stack(parts: Sequence[Stored]) -> Matrix:
    def rows(part: Stored) -> Tensor:
        return matrix.data if isinstance(matrix := part.read(), Quantized) else matrix

    first = rows(parts[0])
    stacked = first.new_empty(len(parts), *first.shape)
    for place, part in zip(stacked, parts, strict=True):  # One mapping of the file at a time.
        place.copy_(rows(part))
    return Quantized(held, stacked) if isinstance(held := parts[0].format, Blocks) else stacked

"""Named tensors on disk, and the check that they are exactly the ones a model needs."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from paceline_workers.errors import PacelineError

if TYPE_CHECKING:
    from torch import Tensor

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Stored:
    name: str
    """As the file spells it."""
    shape: tuple[int, ...]
    read: Callable[[], Tensor]


@dataclass(frozen=True)
class Weights:
    """A checkpoint's tensors under their Hugging Face names, each read when asked for."""

    source: Path
    stored: Mapping[str, Stored]
    spell: Callable[[str], str] = str
    """What this format would call a tensor that it lacks."""

    def __contains__(self, name: str) -> bool:
        return name in self.stored

    def __getitem__(self, name: str) -> Tensor:
        return self.stored[name].read()

    @property
    def count(self) -> int:
        """The number of parameters."""
        return sum(math.prod(stored.shape) for stored in self.stored.values())

    def check(self, expected: Shapes, optional: Collection[str] = ()) -> None:
        """Refuse a missing, misshapen or unused tensor: any of them would give wrong numbers."""
        missing = [
            self.spell(name) for name in expected if name not in self and name not in optional
        ]
        unused = [stored.name for name, stored in self.stored.items() if name not in expected]
        faults = [
            f"{fault} {', '.join(names[:3])}" + (f" and {len(names) - 3} more" if names[3:] else "")
            for fault, names in (
                ("lacks the tensor", missing),
                ("has the unexpected tensor", unused),
            )
            if names
        ]
        if faults:
            raise PacelineError(f"{self.source} {' and '.join(faults)}")
        for name, stored in self.stored.items():
            if stored.shape != expected[name]:
                raise PacelineError(
                    f"{self.source}: tensor {stored.name} has shape {list(stored.shape)}, "
                    f"but the configuration calls for {list(expected[name])}"
                )


def open_safetensors(folder: Path) -> Weights:
    stored = {}
    for path in sorted(folder.glob("model*.safetensors")):
        try:
            with safe_open(path, framework="numpy") as file:
                for name in file.keys():  # noqa: SIM118 - not a dict
                    shape = tuple(file.get_slice(name).get_shape())
                    stored[name] = Stored(name, shape, partial(_read, path, name))
        except (OSError, SafetensorError) as error:
            raise PacelineError(f"cannot read {path}: {error}") from None
    if not stored:
        raise PacelineError(f"{folder} holds no model.safetensors")
    return Weights(folder, stored)


def _read(path: Path, name: str) -> Tensor:
    with safe_open(path, framework="pt") as file:
        tensor: Tensor = file.get_tensor(name)
    return tensor

"""A stand-in for a CUDA device, so that the engines take the paths that they take on a card.

Its tensors say that they are on `cuda`, and really lie on the meta device or in host memory.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from paceline_kernels.graphs import Graphs
from tools.gpu_rehearse.clock import Clock
from tools.gpu_rehearse.cuda import cuda_module

T = TypeVar("T")

LAUNCH_SECONDS = 8e-6
"""What the host is charged for a kernel, a copy or a graph. Assumed, not measured."""


_READS = {"tolist", "item", "__bool__", "__int__", "__float__", "__index__"}
_TAKE_HOST_TENSORS = {"__getitem__", "__setitem__", "view_as", "expand_as"}


def tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
            yield from tensors_in(value)


def _is(tensor: Tensor, mark: str) -> bool:
    return hasattr(tensor.untyped_storage(), mark)


def _on_card(tensor: Tensor) -> bool:
    return tensor.is_meta or _is(tensor, "on_card")


class Card(TorchFunctionMode):
    """On `meta`, every integer that is read back is 0, and every other number a half."""

    def __init__(self, architecture: int, backing: str) -> None:
        super().__init__()
        self.architecture = architecture
        # Numbered by its architecture, so that nothing cached for one card serves another.
        self.device, self._backing = torch.device("cuda", architecture), torch.device(backing)
        self.clock = Clock()
        self.captures, self._overhead = 0, 0.0

    @contextmanager
    def installed(self) -> Iterator[None]:
        with (
            patch.multiple(torch.cuda, **cuda_module(self.architecture, self.clock)),
            patch.object(ThreadPoolExecutor, "submit", self._submit),
            patch.object(Tensor, "record_stream", lambda *_: None),
            patch.object(Graphs, "_capture", self.capture),
            self,
        ):
            self._overhead = min(self._time_a_call() for _ in range(5))
            yield

    def capture(self, step: Callable[[], T]) -> Callable[[], T]:
        def replay() -> T:
            with self.clock.launch(LAUNCH_SECONDS):
                return step()

        self.captures += 1
        return replay

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        self.clock.stop()
        try:
            return self._call(function, arguments, dict(options or {}))
        finally:
            self.clock.start(after=self._overhead)

    def _time_a_call(self) -> float:
        """What it costs to get here and back, which a real card would not."""
        tensor, began = torch.empty(0, device=self.device), self.clock.host
        for _ in range(100):
            tensor.dim()
        return (self.clock.host - began) / 100

    def _call(self, function: Any, arguments: Any, options: dict[str, Any]) -> Any:
        name, given = function.__name__, list(tensors_in((*arguments, *options.values())))
        there = [_on_card(tensor) for tensor in given]
        if name == "__get__":
            facts = {"device": self.device, "is_cuda": True, "is_cpu": False, "is_meta": False}
            fact = facts.get(getattr(function.__self__, "__name__", "")) if there[0] else None
            return function(*arguments) if fact is None else fact
        if name in ("to", "cpu", "cuda"):
            return self._move(name, *arguments, **options)
        if name == "copy_" and there[0] != there[1]:
            return self._transfer(*arguments, **options)
        if name == "is_pinned":
            return _is(given[0], "pinned")
        if name == "pin_memory":
            return self._pin(self._on_host(given[0].clone))
        if options.pop("pin_memory", False):
            return self._pin(self._call(function, arguments, options))
        asked = options.get("device")
        if not (torch.device(asked).type != "cpu" if asked is not None else any(there)):
            return self._on_host(lambda: function(*arguments, **options))
        if name in _READS:
            return function(self._move("cpu", given[0]))
        if name in ("numpy", "__array__") or (
            asked is None
            and name not in _TAKE_HOST_TENSORS
            and any(tensor.dim() and not on for tensor, on in zip(given, there, strict=True))
        ):
            raise RuntimeError(f"{name} mixes the host's memory with the card's")
        if asked is not None and torch.device(asked).type == "cuda":
            options["device"] = self._backing
        result = function(*arguments, **options)
        fresh = [_mark(tensor, "on_card") for tensor in tensors_in([result])]
        in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if in_place or (any(fresh) and "empty" not in name):
            self.clock.spend(LAUNCH_SECONDS)
        return result

    def _submit(self, work: Callable[..., object], *arguments: Any) -> Any:
        done_at = self.clock.in_background(partial(work, *arguments))
        return SimpleNamespace(
            result=partial(self.clock.idle_until, done_at),
            done=partial(self.clock.reached, done_at),
        )

    def _on_host(self, work: Callable[[], T]) -> T:
        self.clock.start()
        result = work()
        self.clock.stop()
        return result

    def _move(self, name: str, tensor: Tensor, *arguments: Any, **options: Any) -> Tensor:
        there, copy = _on_card(tensor), options.pop("copy", False)
        if name != "to":
            arguments = name, *arguments
        device, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **options)
        if like := list(tensors_in(arguments)):
            device = self.device if _on_card(like[0]) else device
        if (wanted := there if device is None else device.type != "cpu") == there:
            moved: Tensor = self._call(Tensor.type, (tensor, dtype or tensor.dtype), {})
            return self._call(Tensor.clone, (moved,), {}) if copy and moved is tensor else moved
        place = self._backing if wanted else "cpu"
        moved = torch.empty(tensor.shape, dtype=dtype or tensor.dtype, device=place)
        if wanted:
            _mark(moved, "on_card")
        elif non_blocking:  # As torch does.
            self._pin(moved)
        return self._transfer(moved, tensor, non_blocking)

    def _transfer(self, destination: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
        """Unless the host's memory is pinned, the driver copies it through some that is."""

        def copy() -> Tensor:
            if self._backing.type != "meta":
                return destination.copy_(source)
            if destination.is_meta:
                return destination
            return destination.fill_(0.5 if destination.is_floating_point() else 0)

        download = _on_card(source)
        pinned = _is(destination if download else source, "pinned")
        self.clock.spend(LAUNCH_SECONDS)
        if not non_blocking or (download and not pinned):
            self.clock.wait()
        return copy() if pinned else self._on_host(copy)

    def _pin(self, tensor: Tensor) -> Tensor:
        _mark(tensor, "pinned")
        return tensor


def _mark(tensor: Tensor, mark: str) -> bool:
    """Marks its storage, and so every view of it. Returns whether the mark is new."""
    new = not _is(tensor, mark)
    setattr(tensor.untyped_storage(), mark, True)
    return new

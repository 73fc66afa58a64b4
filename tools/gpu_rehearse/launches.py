"""A card that runs nothing, and notes every kernel that it is given."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from paceline_kernels.formats import Matrix
from paceline_workers.checkpoints.formats import absent
from paceline_workers.checkpoints.weights import Shape
from tools.gpu_rehearse.card import Card, T, tensors_in

_GATHERS = {"index", "index_select", "gather", "embedding", "take"}
_OVERWRITE = {"copy_", "fill_", "zero_", "index_copy_", "index_put_", "index_fill_", "scatter_"}
_ONLY_SHAPES = ("_like", "new_empty", "new_zeros", "new_ones", "new_full")


class Launch(NamedTuple):
    name: str
    weight_bytes: int
    intermediate_bytes: int
    triton: tuple[Any, tuple[Any, ...], dict[str, Any]] | None = None
    """The function, its arguments and its options, unless it is one of torch's own."""
    graphed: bool = False
    drafts: bool = False


class NotingCard(Card):
    def __init__(self, architecture: int) -> None:
        super().__init__(architecture, "meta")
        self.launches: list[Launch] = []
        self.stepping = False
        """Whether new tensors are intermediates, as against weights."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        def run(function: Any, *arguments: Any, warmup: bool, **options: Any) -> None:
            with torch._C.DisableTorchFunction():
                read = _triton_bytes(
                    dict(zip(function.arg_names, arguments, strict=False)) | options
                )
            self.launches.append(Launch(function.__name__, *read, (function, arguments, options)))

        with super().installed(), patch.object(triton.JITFunction, "run", run), _Operators(self):
            yield

    def capture(self, step: Callable[[], T]) -> Callable[[], T]:
        @cache  # At the first replay, since most graphs have none.
        def recorded() -> tuple[T, list[Launch]]:
            outer, self.launches = self.launches, []
            waits = self.clock.waits
            with patch.object(self, "stepping", True):
                outputs = step()
            if self.clock.waits > waits:
                raise RuntimeError("a graph waits for the card")
            inner, self.launches = self.launches, outer
            return outputs, [launch._replace(graphed=True) for launch in inner]

        def replay() -> T:
            outputs, launches = recorded()
            self.launches += launches
            return outputs

        self.captures += 1
        return replay


class _Operators(TorchDispatchMode):
    """Counts one launch for each of torch's operators, though a sort or a top-k takes several."""

    def __init__(self, card: NotingCard) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._card = card

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        with self:
            if (result := function.decompose(*arguments, **options)) is not NotImplemented:
                return result
        result, name = function(*arguments, **options), function.overloadpacket.__name__
        made = [tensor for tensor in tensors_in([result]) if tensor.is_meta and tensor.numel()]
        if not made or function.is_view or name == "_unsafe_view":
            return result
        gathers = name in _GATHERS and self._card.stepping
        read = made if gathers else list(tensors_in(arguments[name in _OVERWRITE :]))
        read = [] if name.endswith(_ONLY_SHAPES) else read
        of_weights = any(_marks(tensor).get("use") == "weight" for tensor in read)
        for marks in map(_marks, made):
            if self._card.stepping and not name.endswith("_"):
                marks["use"] = "intermediate"
            elif of_weights and not self._card.stepping:
                marks["use"] = "weight"
        if "empty" in name:
            _marks(made[0])["unwritten"] = True
        else:
            self._card.launches.append(Launch(f"torch.{name}", *_bytes(read)))
            _bytes(made)
        return result


def absent_weight(name: str, shape: Shape, kind: str) -> Matrix:
    """It and whatever the loader makes of it count as weights."""
    matrix = absent(name, shape, kind)
    marks = _marks(matrix if isinstance(matrix, Tensor) else matrix.data)
    marks["use"] = "weight"
    del marks["unwritten"]
    return matrix


def _marks(tensor: Tensor) -> dict[str, Any]:
    return vars(tensor.untyped_storage())


def _triton_bytes(arguments: dict[str, Any]) -> tuple[int, int]:
    if arguments.get("picked") is not None:  # An embedding's rows.
        return _bytes([arguments["picked"], arguments["out"]])
    return _bytes(tensors_in(arguments.values()))


def _bytes(tensors: Iterable[Tensor]) -> tuple[int, int]:
    """Of weights and of intermediates. A tensor counts whole, unless this launch first fills it.

    Of a cache, a kernel reads only its sequences' part, which the caller must add.
    """
    sizes, distinct = Counter[str | None](), {id(tensor): tensor for tensor in tensors}.values()
    for tensor in distinct:
        if "unwritten" not in (marks := _marks(tensor)):
            sizes[marks.get("use")] += min(tensor.nbytes, tensor.untyped_storage().nbytes())
    for tensor in distinct:
        _marks(tensor).pop("unwritten", None)
    return sizes["weight"], sizes["intermediate"]

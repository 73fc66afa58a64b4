"""A model's LoRA adapters, which stay beside its matrices so that one batch can mix them."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from paceline_kernels.layout import Layout
from paceline_kernels.reference import Backend, Factors, Linear, Lora, Norm
from paceline_workers.checkpoints.targets.config import Adapter
from paceline_workers.errors import PacelineError


class Adapters:
    def __init__(self, backend: Backend, adapters: Mapping[str, Adapter]) -> None:
        self._backend, self._adapters = backend, adapters
        self.numbers = {name: number for number, name in enumerate(["", *adapters])}
        """As a `Segment` gives them. The base model has no name."""
        self._layout: Layout | None = None

    def select(self, layout: Layout) -> None:
        """Before a pass: which rows have which adapter."""
        self._layout = None if layout.adapters is None else layout

    def adapt(self, base: Linear, heights: Sequence[tuple[str, int]], norm: Norm | None) -> Linear:
        """`base` is the matmul of these modules, with their numbers of outputs."""
        factors = {
            self.numbers[name]: _joined(name, adapter, heights)
            for name, adapter in self._adapters.items()
            if any(module in adapter for module, _ in heights)
        }
        return partial(self._multiply, base, self._backend.lora(factors), norm) if factors else base

    def _multiply(
        self, base: Linear, lora: Lora, norm: Norm | None, x: Tensor, add_to: Tensor | None = None
    ) -> Tensor:
        if self._layout is None:
            return base(x, add_to)
        return base(x, add_to, lora(self._backend.rms_norm(x, norm) if norm else x, self._layout))


def _joined(name: str, adapter: Adapter, heights: Sequence[tuple[str, int]]) -> Factors:
    """One pair for matrices side by side. Each keeps its own part of the rank."""
    a = torch.cat(
        [adapter[module].a.values().float() for module, _ in heights if module in adapter]
    )
    b = torch.block_diag(
        *(
            adapter[module].b.values() if module in adapter else torch.empty(height, 0)
            for module, height in heights
        )
    )
    if not (a.isfinite().all() and b.isfinite().all()):  # On a GPU it would reach every row.
        raise PacelineError(f"the adapter {name} has NaN or infinite weights for {heights[0][0]}")
    return Factors(a, b)

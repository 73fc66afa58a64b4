"""LoRA: what each row's own adapter adds to a matmul, before its gate."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from paceline_kernels.layout import Layout
from paceline_kernels.reference.linear import Linear


class Factors(NamedTuple):
    """An adapter adds `b @ a` to a matrix."""

    a: Tensor
    b: Tensor


class Lora:
    """Multiplies each adapter's rows by its own factors, so an adapter that is absent is free."""

    def __init__(self, factors: Mapping[int, Factors], linear: Callable[[Tensor], Linear]) -> None:
        """By the adapters' numbers. One that is left out adds nothing."""
        self._factors = {number: (linear(a), linear(b)) for number, (a, b) in factors.items()}
        (self._outputs,) = {len(b) for _, b in factors.values()}

    def __call__(self, x: Tensor, layout: Layout) -> Tensor:
        """[rows, inputs] to [rows, outputs], which are zero for the base model's rows."""
        shifts = x.new_zeros(len(x), self._outputs)
        for number, rows in layout.rows_by_adapter.items():
            if number in self._factors:
                a, b = self._factors[number]
                shifts.index_copy_(0, rows, b(a(x.index_select(0, rows))).to(x.dtype))
        return shifts


class StackedLora(Lora):
    """Two matmuls for all the adapters together, between which a row keeps only its own part.

    Its launches do not depend on which rows have which adapter, so a graph can hold them.
    """

    def __init__(
        self, factors: Mapping[int, Factors], linear: Callable[[Tensor], Linear], on: torch.device
    ) -> None:
        self._a = linear(torch.cat([a for a, _ in factors.values()]))
        self._b = linear(torch.cat([b for _, b in factors.values()], dim=1))
        owners = [number for number, (a, _) in factors.items() for _ in range(len(a))]
        self._owners = torch.tensor(owners, dtype=torch.int32, device=on)

    def __call__(self, x: Tensor, layout: Layout) -> Tensor:
        assert layout.adapters is not None
        return self._b(self._a(x).masked_fill_(layout.adapters[:, None] != self._owners, 0))

"""Matmul, with the norm before it and the gate or residual after it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Norm:
    """An RMS norm, with its weight in float32."""

    weight: Tensor
    eps: float


def rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return functional.rms_norm(x.float(), x.shape[-1:], norm.weight, norm.eps).to(x.dtype)


Activation = Literal["silu", "gelu", "clamped"]
"""How a gate scales the columns beside it. `gelu` is the tanh form, and `clamped` is gpt-oss's."""


def activate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    if activation == "clamped":
        gate = gate.clamp(max=7)
        return gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)
    if activation == "gelu":
        return functional.gelu(gate, approximate="tanh") * up
    return functional.silu(gate) * up


Embedding = Callable[[Tensor], Tensor]
"""Token ids [rows] to their rows of a table, [rows, width]."""


class Linear(Protocol):
    def __call__(
        self, x: Tensor, add_to: Tensor | None = None, shifts: Tensor | None = None
    ) -> Tensor:
        """[rows, inputs] to [rows, outputs]. Given `add_to`, adds to it in place and returns it.

        `shifts` are a further bias for each row, and so are added before any gate. They may be
        overwritten.
        """


@dataclass(frozen=True)
class TorchLinear:
    weight: Tensor
    norm: Norm | None
    bias: Tensor | None
    gated: Activation | None

    def __call__(
        self, x: Tensor, add_to: Tensor | None = None, shifts: Tensor | None = None
    ) -> Tensor:
        out = functional.linear(
            rms_norm(x, self.norm).to(self.weight.dtype), self.weight, self.bias
        )
        if shifts is not None:
            out += shifts
        if self.gated:
            gate, up = out.chunk(2, dim=-1)
            out = activate(gate, up, self.gated)
        return out if add_to is None else add_to.add_(out)

"""From a checkpoint's tensors to one back end's operators."""

import logging
import math
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from paceline_kernels.formats import FLOATS, Matrix, dense, format_of
from paceline_kernels.reference import Activation, Backend, Linear, MlpWeights, Norm
from paceline_kernels.reference.ordering import in_stored_order
from paceline_workers.checkpoints.rope import Rope
from paceline_workers.checkpoints.stack import MLP_PARTS, Stack
from paceline_workers.checkpoints.targets.config import Adapter
from paceline_workers.checkpoints.weights import Weights
from paceline_workers.models.lora import Adapters
from paceline_workers.models.rope import rope_angles

logger = logging.getLogger(__name__)


class Builder:
    def __init__(
        self,
        backend: Backend,
        weights: Weights,
        stack: Stack,
        positions: int,
        adapters: Mapping[str, Adapter] | None = None,
    ) -> None:
        self.backend, self.weights, self.stack = backend, weights, stack
        self.adapters = Adapters(backend, adapters or {})
        self._positions = positions
        self._angles: dict[tuple[Rope, int], Tensor] = {}
        self._sizes: dict[str, int] = {}
        self._expanded: set[object] = set()

    @property
    def parameters(self) -> int:
        """How many have been read."""
        return sum(self._sizes.values())

    def read(self, name: str) -> Matrix:
        matrix = self.weights.matrix(name)
        self._sizes[name] = math.prod(matrix.shape)
        return matrix

    def floats(self, name: str) -> Tensor:
        return self.backend.floats(dense(self.read(name)))

    def norm(self, module: str) -> Norm:
        return Norm(self.floats(f"{module}.weight"), self.stack.rms_norm_eps)

    def matrix(self, module: str) -> Matrix:
        """One that will be multiplied."""
        matrix = self.read(f"{module}.weight")
        stored = format_of(matrix)
        if not self.backend.keeps(stored) and stored not in (FLOATS, *self._expanded):
            self._expanded.add(stored)
            logger.info(
                "%s: %s tensors have no kernel here, so they are dequantised as they load, and run "
                "as %s",
                self.weights.source.name,
                stored.name,
                "Q8_0" if self.backend.quantized else str(self.backend.dtype),
            )
        return matrix

    def linear(
        self, modules: Sequence[str], norm: Norm | None = None, gated: Activation | None = None
    ) -> Linear:
        """One matmul for the named matrices together, their outputs side by side."""
        matrices, bias = [self.matrix(module) for module in modules], None
        if any(f"{module}.bias" in self.weights for module in modules):
            biases = [
                self.floats(name)
                if name in self.weights
                else self.backend.floats(torch.zeros(len(m)))
                for name, m in zip((f"{module}.bias" for module in modules), matrices, strict=True)
            ]
            bias = torch.cat(biases)
        make = partial(self.backend.linear, bias=bias, gated=gated)
        base = in_stored_order(make, matrices, norm, self.backend.device)
        return self.adapters.adapt(base, list(zip(modules, map(len, matrices), strict=True)), norm)

    def mlp(self, module: str) -> MlpWeights:
        return MlpWeights(*(self.matrix(f"{module}.{part}_proj") for part in MLP_PARTS))

    def angles(self, rope: Rope, head_dim: int) -> Tensor:
        if (key := (rope, head_dim)) not in self._angles:
            self._angles[key] = self.backend.floats(rope_angles(rope, head_dim, self._positions))
        return self._angles[key]

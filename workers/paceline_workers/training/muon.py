"""Muon. Torch's own always runs in bfloat16, which most CPUs only emulate."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.05
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)


def orthogonalize(matrix: Tensor, rows: int | None) -> Tensor:
    """Push every singular value close to 1, in each band of up to `rows` along the shorter side.

    The work is in proportion to `rows`.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T, rows).T
    a, b, c = _NEWTON_SCHULZ
    bands = []
    for band in matrix.chunk(math.ceil(len(matrix) / rows) if rows else 1):
        x = band / band.norm().clamp(min=1e-12)
        for _ in range(5):
            gram = x @ x.T
            x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        bands.append(x)
    return torch.cat(bands)


class Muon(nn.Module):
    """A module only so that its momentum is saved and moved like any other state."""

    def __init__(self, matrices: Iterable[Tensor], rows: int | None) -> None:
        super().__init__()
        self._matrices, self._rows = list(matrices), rows
        for index, matrix in enumerate(self._matrices):
            self.register_buffer(f"momentum_{index}", torch.zeros_like(matrix))

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        for matrix, momentum in zip(self._matrices, self.buffers(), strict=True):
            assert matrix.grad is not None
            momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
            update = orthogonalize(matrix.grad.lerp(momentum, _MOMENTUM), self._rows)
            matrix.mul_(1 - learning_rate * _WEIGHT_DECAY)
            # Scaled to the size of an Adam update, so that one learning rate serves both.
            matrix.sub_(update, alpha=learning_rate * 0.2 * max(matrix.shape) ** 0.5)

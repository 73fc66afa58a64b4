"""DFlash2's convolutions along a block's rows."""

import torch
from torch import Tensor

from paceline_kernels.layout import Layout
from paceline_kernels.reference import Norm
from paceline_workers.models.builder import Builder
from paceline_workers.models.layers import Sublayer


class Convolved:
    """A sublayer with one convolution before it and one after. Each row adjusts its own kernels."""

    def __init__(
        self, build: Builder, module: str, norm: Norm, inner: Sublayer, block_size: int
    ) -> None:
        self._backend, self._norm, self._inner = build.backend, norm, inner
        self._block_size = block_size
        self._kernels = build.backend.activations(build.floats(f"{module}.base_kernel"))
        self._adjust = build.linear([f"{module}.kernel_projection"])

    def __call__(self, x: Tensor, layout: Layout, add_to: Tensor) -> Tensor:
        normed, (_, taps, _) = self._backend.rms_norm(x, self._norm), self._kernels.shape
        by_group = self._adjust(normed).view(
            len(x) // self._block_size, self._block_size, 2, taps, -1, 1
        )
        kernels = by_group + self._kernels.unflatten(2, (by_group.shape[4], -1))
        before, after = kernels.flatten(4).unbind(2)
        inner = self._inner(_convolve(normed, before), layout, torch.zeros_like(x))
        return add_to.add_(_convolve(inner, after))


def _convolve(rows: Tensor, kernels: Tensor) -> Tensor:
    """`kernels` is [blocks, block_size, taps, hidden]. Nothing lies before a block's first row."""
    blocks = rows.view(*kernels.shape[:2], -1)
    out = kernels[:, :, 0] * blocks
    for tap in range(1, kernels.shape[2]):
        out[:, tap:] += kernels[:, tap:, tap] * blocks[:, :-tap]
    return out.flatten(0, 1)

"""A drafter's first matmul, which turns a position's taps into one row of the drafter's width."""

import torch
from torch import Tensor

from paceline_kernels.reference import Norm
from paceline_workers.models.builder import Builder


class Projection:
    """It reads nothing but a position's own taps, so it can run at either end of the link.

    A drafter whose weights lack it is sent rows that its target has projected.
    """

    def __init__(self, build: Builder) -> None:
        weights, self._backend = build.weights, build.backend
        self.inputs = self.outputs = build.stack.hidden_size
        self._fc, self._tap_norms = None, list[Norm]()
        if "fc.weight" not in weights:
            return
        self.inputs = weights.size("fc.weight", -1)
        if "aux_hidden_norms.weight" in weights:
            rows = build.floats("aux_hidden_norms.weight")
            self._tap_norms = [Norm(row, build.stack.rms_norm_eps) for row in rows]
        while f"fc_norm.{len(self._tap_norms)}.weight" in weights:
            self._tap_norms.append(build.norm(f"fc_norm.{len(self._tap_norms)}"))
        norm = build.norm("input_norm") if "input_norm.weight" in weights else None
        self._fc = build.linear(["fc"], norm)

    def __call__(self, features: Tensor) -> Tensor:
        features = self._backend.activations(features)
        if norms := self._tap_norms:
            taps = [tap.contiguous() for tap in features.chunk(len(norms), dim=1)]
            features = torch.cat(list(map(self._backend.rms_norm, taps, norms)), dim=1)
        return self._fc(features) if self._fc else features

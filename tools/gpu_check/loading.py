"""A synthetic pair as the loader of `paceline serve` takes it, with random weights."""

import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from paceline.loading.models import Models
from paceline_kernels.formats import WEIGHT_FORMATS, Matrix, Quantized
from paceline_workers.checkpoints.drafters import DrafterCheckpoint, DrafterConfig, Overrides, mtp
from paceline_workers.checkpoints.formats import Maker, weights_in
from paceline_workers.checkpoints.stack import EMBEDDING
from paceline_workers.checkpoints.targets import TargetCheckpoint, TargetConfig
from paceline_workers.checkpoints.targets.config import StoredFactors
from paceline_workers.checkpoints.weights import Shape, held
from tools.gpu_check.synthetic import Pair

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_EAGLE_VOCABULARY = 32_000
_ADAPTER_RANK = 16

# For each float16 scale in a block, its place, and what it must divide random codes by to give
# weights of size 1 with no mean.
_SCALES = {"Q4_K": {0: 260, 1: 35}, "Q6_K": {-1: 1370}, "Q5_0": {0: 9}, "Q8_0": {0: 74}}


@dataclass(frozen=True, kw_only=True)
class Synthetic(Models):
    pair: Pair
    make: Maker

    @classmethod
    def of(cls, pair: Pair, make: Maker, max_model_len: int | None = None) -> "Synthetic":
        name, length = pair.name, max_model_len or pair.target.stack.max_position_embeddings
        return cls(
            name, name, f"{name}-{pair.kind}", (), pair.taps, length, {}, pair=pair, make=make
        )

    def open_target(self) -> TargetCheckpoint:
        config, form = self.pair.target, self._form
        layers, source = len(config.stack.layers), Path(self.name)
        return TargetCheckpoint(
            config, weights_in(form, source, config.shapes(), layers, self.make)
        )

    def open_with_adapters(self) -> TargetCheckpoint:
        """Each is zeros, on every projection of a dense model."""
        target, adapter = self.open_target(), {}
        for name, shape in target.config.stack.shapes().items() if self.adapters else ():
            if "_proj" in name and len(shape) == 2:
                a, b = torch.zeros(_ADAPTER_RANK, shape[1]), torch.zeros(shape[0], _ADAPTER_RANK)
                adapter[name.removesuffix(".weight")] = StoredFactors(**held({"a": a, "b": b}))
        return replace(target, adapters=dict.fromkeys(self.adapters, adapter))

    def open_drafter(self, target: TargetConfig, overrides: Overrides) -> DrafterCheckpoint:
        pair, source = self.pair, Path(str(self.drafter))
        if pair.kind == "MTP":
            return mtp.describe(
                replace(target, has_mtp_head=True), overrides, self._form, self.make
            )
        config: DrafterConfig
        if pair.kind == "EAGLE-3":
            config, shapes = pair.eagle3, pair.eagle3.shapes(target.vocab_size, _EAGLE_VOCABULARY)
            del shapes[EMBEDDING]
        else:
            config, shapes = pair.drafter, pair.drafter_shapes
        return DrafterCheckpoint(config, weights_in("BF16", source, shapes, 1, self.make))

    @property
    def _form(self) -> str:
        if "quantization_config" in self.pair.keys:
            return "MXFP4"
        return "Q4_K_M" if self.pair.q4_k_m else "BF16"


def random_weights(name: str, shape: Shape, kind: str) -> Matrix:
    """Made on the device, and the same in every process."""
    if len(shape) == 1:
        return torch.full(shape, -0.1 if name.endswith("decay") else 1.0, device=DEVICE)
    generator, spread = torch.Generator(DEVICE), shape[-1] ** -0.5
    generator.manual_seed(zlib.crc32(name.encode()))
    if kind not in _SCALES:
        weights = torch.empty(shape, dtype=torch.bfloat16, device=DEVICE)
        return weights.normal_(0, spread, generator=generator)
    blocks = WEIGHT_FORMATS[kind]
    count, size = blocks.block, blocks.block_bytes
    data = torch.empty(*shape[:-1], shape[-1] // count, size, dtype=torch.uint8, device=DEVICE)
    data.random_(256, generator=generator)
    for place, divisor in _SCALES[kind].items():
        data.view(torch.float16)[..., place] = spread / divisor
    return Quantized(blocks, data.flatten(-2))

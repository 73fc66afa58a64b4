"""Targets and drafters of real shapes, with random weights that are made on the device."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import torch
from gguf import GGMLQuantizationType as Type

from paceline_kernels.gpu.backend import TritonBackend
from paceline_kernels.quantized import Matrix, Quantized
from paceline_workers.checkpoints.drafters import DrafterCheckpoint, DrafterConfig
from paceline_workers.checkpoints.drafters.heads import Markov
from paceline_workers.checkpoints.stack import EMBEDDING, HEAD, Experts, Layer, Mlp
from paceline_workers.checkpoints.targets import TargetCheckpoint
from paceline_workers.checkpoints.targets.shapes_only import PUBLISHED, shapes_only
from paceline_workers.checkpoints.weights import Shape, Shapes, Stored, Weights
from paceline_workers.drafter.device import DeviceDrafter
from paceline_workers.drafter.engine import DrafterEngine
from paceline_workers.models.dflash import DFlashModel

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = (
    torch.bfloat16 if DEVICE.type == "cuda" else torch.float16
)  # The interpreter lacks bfloat16.

_TOY = {
    "vocab_size": 64,
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}
_TOY_HYBRID = {
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "intermediate_size": 256,
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 1),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 16),
}


@dataclass(frozen=True)
class Pair:
    """A published target, and a block-16 DFlash drafter of the shape that z-lab gives it."""

    name: str
    q4_k_m: bool = False
    toy: bool = False
    head: bool = False
    """Whether the drafter has DSpark's Markov and confidence heads."""
    layers: int | None = None
    """Fewer than the published number, at the same widths."""
    vocab_size: int | None = None
    device: str = DEVICE.type

    @property
    def keys(self) -> dict[str, Any]:
        toy = _TOY | (_TOY_HYBRID if self.q4_k_m else {})
        fewer = {"num_hidden_layers": self.layers, "vocab_size": self.vocab_size}
        changes = toy if self.toy else {name: size for name, size in fewer.items() if size}
        return PUBLISHED[self.name] | changes

    @property
    def taps(self) -> tuple[int, ...]:
        layers = self.keys["num_hidden_layers"]
        few = self.toy or self.layers
        return (1,) if few else tuple(2 + k * (layers - 4) // 4 for k in range(5))

    def target(self) -> TargetCheckpoint:
        config = shapes_only(self.keys).config
        return TargetCheckpoint(config, self._weights(config.shapes(), self.q4_k_m))

    def drafter_checkpoint(self) -> DrafterCheckpoint:
        stack, vocab_size = self.target().config.stack, self.keys["vocab_size"]
        sizes = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
        plain = stack.attentions[0].rope.model_copy(update={"partial_rotary_factor": 1})
        changes = {"causal": False, "gate": None, "rope": plain, **({} if self.toy else sizes)}
        mlp = stack.layers[0].mlp
        if isinstance(mlp, Experts):
            mlp = Mlp(intermediate_size=3 * stack.hidden_size)
        layer = Layer(mixer=stack.attentions[0].model_copy(update=changes), mlp=mlp)
        head = Markov(markov_rank=16 if self.toy else 256, enable_confidence_head=True)
        config = DrafterConfig(
            stack=stack.model_copy(update={"layers": (layer,) * len(self.taps)}),
            taps=self.taps,
            block_size=16,
            first_row=1,
            mask_token_id=1,
            head=head if self.head else None,
        )
        shapes = config.shapes(len(self.taps), vocab_size, vocab_size)
        own = {
            name: shape for name, shape in shapes.items() if name not in (EMBEDDING, HEAD, "d2t")
        }
        return DrafterCheckpoint(config, self._weights(own, q4_k_m=False))

    def drafter(self, positions: int, pages: int) -> DrafterEngine:
        backend = TritonBackend(DEVICE, DTYPE)
        model = DFlashModel(self.drafter_checkpoint(), self.target(), backend, positions, pages)
        drafter = DeviceDrafter(model, graphs=True)
        drafter.warm_up()
        return DrafterEngine(drafter, lookup=False)

    def _weights(self, shapes: Shapes, q4_k_m: bool) -> Weights:
        stored = {}
        for name, shape in shapes.items():
            kind = _stock_type(name) if q4_k_m and shape[1:] and shape[-1] % 256 == 0 else None
            each = Stored(name, shape, "BF16", partial(_random, name, shape, self.device))
            blocks = partial(_random_blocks, kind or Type.Q4_K, shape, self.device)
            stored[name] = replace(each, type=kind.name, read=blocks) if kind else each
        return Weights(Path(self.name), stored)


def _stock_type(name: str) -> Type:
    """llama.cpp's Q4_K_M: Q6_K for the head, and for three matrices in half the layers."""
    favoured = name.endswith(("v_proj.weight", "in_proj_qkv.weight", "down_proj.weight"))
    return (
        Type.Q6_K if name == HEAD or (favoured and int(name.split(".")[1]) // 4 % 2) else Type.Q4_K
    )


def _random(name: str, shape: Shape, device: str) -> Matrix:
    if device == "meta":
        return torch.empty(shape, device=device, dtype=torch.bfloat16)
    if len(shape) == 1:
        return torch.full(shape, -0.1 if name.endswith("decay") else 1.0, device=device)
    return torch.randn(shape, device=device, dtype=DTYPE).mul_(shape[-1] ** -0.5)


def _random_blocks(kind: Type, shape: Shape, device: str) -> Matrix:
    """Random codes, under scales that give the weights about the usual size and no mean."""
    size, spread = gguf.GGML_QUANT_SIZES[kind][1], shape[-1] ** -0.5
    data = torch.randint(
        256, (*shape[:-1], shape[-1] // 256, size), device=device, dtype=torch.uint8
    )
    halves = {0: spread / 260, 1: spread / 35} if kind == Type.Q4_K else {-1: spread / 1370}
    for index, value in halves.items():
        data.view(torch.float16)[..., index] = value
    return Quantized(kind, data.flatten(-2))

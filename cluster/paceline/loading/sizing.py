"""How much memory a model's weights take, as a back end holds them."""

import math
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from paceline_kernels.formats import FLOATS
from paceline_kernels.reference import Backend
from paceline_workers.checkpoints.drafters import BlockConfig, DrafterCheckpoint
from paceline_workers.checkpoints.drafters.heads import MARKOV_IN
from paceline_workers.checkpoints.drafters.small import SmallModelConfig
from paceline_workers.checkpoints.stack import (
    EMBEDDING,
    HEAD,
    IN_FLOAT32,
    PER_LAYER_EMBEDDING,
    Attention,
    Stack,
)
from paceline_workers.checkpoints.targets import TargetCheckpoint
from paceline_workers.checkpoints.weights import Stored, Weights

_LOOKED_UP = EMBEDDING, PER_LAYER_EMBEDDING, MARKOV_IN

_BESIDE_OTHERS = re.compile(r"([qkvg]_proj|(gate|up)_proj|in_proj_\w+)\.weight$")


def on_gpu(backend: Backend) -> bool:
    return backend.device.type != "cpu"


def stored_bytes(stored: Stored, backend: Backend, looked_up: bool = False) -> int:
    """Of a matrix, with any padding of its rows."""
    held = backend.held_as(stored.format, stored.shape[-1], looked_up)
    return held.nbytes(stored.shape, backend.kernels, backend.dtype)


def target_bytes(checkpoint: TargetCheckpoint, backend: Backend) -> int:
    """Keys that also give the values are held twice, as is a tied embedding if the head is
    quantised as it loads and the checkpoint is not.
    """
    config, stored = checkpoint.config, checkpoint.weights.stored
    again = _keys_as_values(config.stack, checkpoint.weights)
    head, total = stored[config.head], own_bytes(checkpoint.weights, backend)
    if config.head == EMBEDDING and not backend.ties(head.format, head.shape[-1]):
        again.append(head)
        if checkpoint.weights.quantized:
            total -= stored_bytes(head, backend, looked_up=True)
    return total + sum(stored_bytes(each, backend) for each in again)


def _keys_as_values(stack: Stack, weights: Weights) -> list[Stored]:
    return [
        weights.stored[f"layers.{index}.self_attn.k_proj.weight"]
        for index, layer in enumerate(stack.layers)
        if isinstance(layer.mixer, Attention) and "kk" in layer.mixer.projections
    ]


def adapter_bytes(checkpoint: TargetCheckpoint, backend: Backend) -> int:
    """Where matrices are multiplied side by side, each one's `b` is as tall as all of them."""
    heights = Counter[str]()
    for name, stored in checkpoint.weights.stored.items():
        heights[_BESIDE_OTHERS.sub("", name)] += stored.shape[0]
    return backend.activation_dtype.itemsize * sum(
        a.shape[0] * (a.shape[1] + heights[_BESIDE_OTHERS.sub("", f"{module}.weight")])
        for adapter in checkpoint.adapters.values()
        for module, (a, _) in adapter.items()
    )


def drafter_bytes(
    checkpoint: DrafterCheckpoint, target: TargetCheckpoint, backend: Backend, lent: Collection[str]
) -> int:
    """With its copies of the target's embedding and head, unless those are `lent` to it."""
    weights, theirs = checkpoint.weights, target.weights.stored
    if isinstance(checkpoint.config, SmallModelConfig):
        return target_bytes(TargetCheckpoint(checkpoint.config.own, weights), backend)
    again = _keys_as_values(checkpoint.config.stack, weights)
    if isinstance(checkpoint.config, BlockConfig):  # Once for the block, and once for the context.
        sides = "k_proj.weight", "v_proj.weight"
        again = 2 * again + [each for name, each in weights.stored.items() if name.endswith(sides)]
    if HEAD not in weights and HEAD not in lent:
        head = theirs[target.config.head]
        rows = weights.size("d2t", 0) if "d2t" in weights else head.shape[0]
        again.append(replace(head, shape=(rows, head.shape[1])))
    total = own_bytes(weights, backend) + sum(stored_bytes(each, backend) for each in again)
    if EMBEDDING not in weights and EMBEDDING not in lent:
        total += stored_bytes(theirs[EMBEDDING], backend, looked_up=True)
    return total


def lendable(
    target: TargetCheckpoint, theirs: Backend, drafter: DrafterCheckpoint, ours: Backend
) -> set[str]:
    """Which of the embedding and the head a drafter would use, of a target in its process.

    A quantised drafter copies an unquantised head, and so reads half the bytes in every round.
    """
    head = target.weights.stored[target.config.head]
    copied = "d2t" in drafter.weights or (ours.quantized and not _blocks(head, theirs))
    names = (EMBEDDING,) if copied else (EMBEDDING, HEAD)
    return {name for name in names if name not in drafter.weights and drafter.config.borrows}


def held_types(weights: Weights, backend: Backend) -> dict[str, str]:
    """For each type that matrices are stored in, the one that the back end holds them in."""
    dtype = str(backend.dtype).removeprefix("torch.")
    matrices = (each for name, each in weights.stored.items() if not _in_float32(name, each))
    return {each.type: _blocks(each, backend) or dtype for each in matrices}


def position_bytes(stack: Stack) -> int:
    """Of the rotary tables, for each position."""
    tables = {(layer.rope, layer.head_dim) for layer in stack.attentions}
    return 4 * sum(rope.rotated(head_dim) for rope, head_dim in tables)


def _blocks(stored: Stored, backend: Backend) -> str | None:
    """The quantised format that the back end multiplies a matrix in, if any."""
    held = backend.held_as(stored.format, stored.shape[-1], looked_up=False)
    return None if held is FLOATS else held.name


def _in_float32(name: str, stored: Stored) -> bool:
    return len(stored.shape) == 1 or bool(IN_FLOAT32.search(name))


def own_bytes(weights: Weights, backend: Backend) -> int:
    return sum(
        4 * math.prod(stored.shape)
        if _in_float32(name, stored)
        else stored_bytes(stored, backend, name in _LOOKED_UP or "_codebook" in name)
        for name, stored in weights.stored.items()
    )

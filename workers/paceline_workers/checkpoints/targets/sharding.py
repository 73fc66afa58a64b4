"""One rank's share of a target, as a smaller checkpoint that reads only its part of each tensor.

A sublayer's first matrices are cut by rows and its last by columns, so the ranks' results add up.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from paceline_workers.checkpoints.description import Description
from paceline_workers.checkpoints.stack import TABLES, DeltaNet, Layer, Mlp
from paceline_workers.checkpoints.targets.config import StoredFactors, TargetCheckpoint
from paceline_workers.checkpoints.weights import Stored
from paceline_workers.errors import PacelineError

D = TypeVar("D", bound=Description)

_BY_COLUMNS = re.compile(r"\.((o|out|down)_proj\.weight|bias)$")


def shard(checkpoint: TargetCheckpoint, rank: int, size: int) -> TargetCheckpoint:
    config = checkpoint.config
    _check(config.vocab_size, "vocab_size", size)
    layers = tuple(_shard_layer(layer, size) for layer in config.stack.layers)
    smaller = replace(config, stack=config.stack.model_copy(update={"layers": layers}))
    shapes, stored = smaller.shapes(), {}
    adapters = {name: dict(adapter) for name, adapter in checkpoint.adapters.items()}
    for name, whole in checkpoint.weights.stored.items():
        shape = shapes[name]
        if name in TABLES:
            shape = (shape[0] // size, shape[1])
        if name.endswith(("o_proj.bias", "down_proj.bias")) and rank:  # The sum must hold it once.
            continue
        if shape == whole.shape:
            stored[name] = whole
            continue
        axis = -1 if _BY_COLUMNS.search(name) or len(shape) == 1 else -2
        length, count = whole.shape[axis], whole.shape[axis] // shape[axis]
        runs = [length]
        if ".linear_attn." in name:
            mixer = config.stack.layers[int(name.split(".")[1])].mixer
            assert isinstance(mixer, DeltaNet)
            runs = _head_runs(mixer, length)
        # There are fewer parts than ranks where ranks share a key-value head.
        cut = partial(_cut, axis=axis, runs=runs, part=rank * count // size, parts=count)
        stored[name], module = cut(whole), name.removesuffix(".weight")
        for adapter in (each for each in adapters.values() if module in each):
            a, b = adapter[module]
            adapter[module] = StoredFactors(cut(a), b) if axis == -1 else StoredFactors(a, cut(b))
    return TargetCheckpoint(smaller, replace(checkpoint.weights, stored=stored), adapters)


def _shard_layer(layer: Layer, size: int) -> Layer:
    mixer, mlp = layer.mixer, layer.mlp
    if isinstance(mixer, DeltaNet):
        mixer = _divide(mixer, size, "linear_num_key_heads", "linear_num_value_heads")
    elif size % mixer.num_key_value_heads == 0:
        mixer = _divide(mixer, size, "num_attention_heads").model_copy(
            update={"num_key_value_heads": 1}
        )
    else:
        mixer = _divide(mixer, size, "num_attention_heads", "num_key_value_heads")
    if isinstance(mlp, Mlp):
        mlp = _divide(mlp, size, "intermediate_size")
    else:
        mlp = _divide(mlp, size, "moe_intermediate_size", "shared_expert_intermediate_size")
    dense = layer.dense and _divide(layer.dense, size, "intermediate_size")
    return layer.model_copy(update={"mixer": mixer, "mlp": mlp, "dense": dense})


def _divide(part: D, size: int, *keys: str) -> D:
    return part.model_copy(update={key: _check(getattr(part, key), key, size) for key in keys})


def _check(value: int, key: str, size: int) -> int:
    if value % size:
        raise PacelineError(
            f"tensor_parallel_size {size} does not divide this model's {key} of {value}"
        )
    return value // size


def _head_runs(mixer: DeltaNet, length: int) -> list[int]:
    """An axis as runs that each go through all the key heads once, and so are cut alike."""
    keys = [(mixer.channels - mixer.value_width) // 2] * 2 if length == mixer.channels else []
    cycles = (
        mixer.linear_num_value_heads // mixer.linear_num_key_heads if mixer.tiled_value_heads else 1
    )
    return keys + [(length - sum(keys)) // cycles] * cycles


def _cut(whole: Stored, axis: int, runs: Sequence[int], part: int, parts: int) -> Stored:
    """The same part of each run."""
    each = np.split(np.arange(sum(runs)), np.cumsum(runs)[:-1])
    picked = np.concatenate([run.reshape(parts, -1)[part] for run in each])
    if axis == -1:
        return whole.pick_columns(picked)
    return whole.pick((..., picked, slice(None)), (*whole.shape[:-2], len(picked), whole.shape[-1]))

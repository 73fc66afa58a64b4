"""A misread drafter leaves the text right and only loses speed, so these checks are strict."""

from __future__ import annotations

from typing import TYPE_CHECKING

from paceline_workers.checkpoints.drafters.config import BlockCheckpoint, DrafterCheckpoint
from paceline_workers.checkpoints.drafters.heads import CONFIDENCE, MARKOV_IN
from paceline_workers.checkpoints.stack import EMBEDDING, HEAD
from paceline_workers.checkpoints.targets import TargetConfig
from paceline_workers.checkpoints.weights import Weights
from paceline_workers.errors import PacelineError

if TYPE_CHECKING:
    from torch import Tensor


def check_flag(weights: Weights, key: str, value: object, *tensors: str) -> None:
    """A key that declares a head must agree with that head's tensors, in both directions."""
    for name in tensors:
        if value is not None and bool(value) != (name in weights):
            raise PacelineError(
                f"{weights.source}: {key} is {value}, but the tensor {weights.spell(name)} is "
                f"{'absent' if value else 'present'}. Correct the key, or convert the drafter again"
            )


def check_drafter(checkpoint: BlockCheckpoint, target: TargetConfig | None) -> None:
    config, weights = checkpoint.config, checkpoint.weights
    if target:
        check_pair(checkpoint, target, config.stack.hidden_size)
    vocab = target.vocab_size if target else vocab_size_of(checkpoint)
    if vocab and config.mask_token_id >= vocab:
        raise PacelineError(
            f"{weights.source}: its mask id (mask_token_id) is {config.mask_token_id}, outside the "
            f"vocabulary of {vocab} tokens. Give the right one with --drafter-mask-token-id"
        )
    plain = (layer for layer in config.stack.attentions if not layer.v_norm)  # Gemma 4's may.
    if any(layer.rope.partial_rotary_factor != 1 for layer in plain):
        raise PacelineError(
            f"{weights.source} rotates only part of each head (partial_rotary_factor, or "
            "rope.dimension_count), which is not supported in a drafter"
        )
    width = config.stack.hidden_size
    if config.convolution and width % (group := config.convolution.conv_group_size):
        raise PacelineError(f"{weights.source}: conv_group_size {group} does not divide {width}")
    drafted = weights.size("d2t", 0) if "d2t" in weights else vocab
    shapes = config.shapes(checkpoint.num_taps, vocab or 1, drafted or 1)
    weights.check(shapes, optional=[EMBEDDING, HEAD, "d2t", f"{CONFIDENCE}.bias"])


def check_pair(checkpoint: DrafterCheckpoint, target: TargetConfig, width: int) -> None:
    """`width` is that of the features which the drafter reads."""
    if fault := _misfit(checkpoint, target, width):
        raise PacelineError(
            f"{checkpoint.weights.source} was not made for {target.source}: {fault}. "
            "Use a drafter trained for this model, or the lookup drafter"
        )


def vocab_size_of(checkpoint: DrafterCheckpoint) -> int | None:
    """The target's vocabulary size, if the drafter states it or its tensors show it."""
    config, weights = checkpoint.config, checkpoint.weights
    tables = [EMBEDDING, MARKOV_IN, "candidate_selector.predecessor_codebook"]
    if "d2t" not in weights:
        tables += [HEAD, "domino.output.weight"]
    return config.vocab_size or next((weights.size(t, 0) for t in tables if t in weights), None)


def read_token_ids(checkpoint: DrafterCheckpoint, vocab_size: int | None) -> Tensor | None:
    """With a reduced vocabulary, the target's id for each column of the logits."""
    if "d2t" not in checkpoint.weights:
        return None
    ids = checkpoint.weights["d2t"].long()
    low, high, distinct = int(ids.min()), int(ids.max()), len(ids.unique())
    if low < 0 or high >= (vocab_size or high + 1) or distinct < len(ids):
        raise PacelineError(
            f"{checkpoint.weights.source}: d2t must name {len(ids)} different tokens of the "
            f"target's{f' {vocab_size}' if vocab_size else ''}, but names {distinct}, from {low} "
            f"to {high}. speculators stores offsets in it and GGUF ids: convert the drafter again"
        )
    return ids


def _misfit(checkpoint: DrafterCheckpoint, target: TargetConfig, width: int) -> str | None:
    config, stated = checkpoint.config, vocab_size_of(checkpoint)
    layers = len(target.stack.layers)
    if width != target.stack.hidden_size:
        return f"its width is {width} and the target's {target.stack.hidden_size}"
    if stated not in (None, target.vocab_size):
        return f"its vocabulary has {stated} tokens and the target's {target.vocab_size}"
    if not config.taps:
        return "it does not say which layers it taps, and only Qwen targets have a default"
    if (last := max(config.taps)) > layers:
        return (
            f"its tap {last} is the output of layer {last - 1} and the target has {layers} layers"
        )
    if config.num_target_layers not in (None, layers):
        return f"num_target_layers is {config.num_target_layers} and the target has {layers}"
    return None

"""From what a format states, and what the user overrides, to the description of a drafter."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from paceline_workers.checkpoints.backbone import Backbone
from paceline_workers.checkpoints.description import parse
from paceline_workers.checkpoints.drafters.config import BlockConfig
from paceline_workers.checkpoints.drafters.heads import (
    CONFIDENCE,
    DOMINO_START,
    MARKOV_IN,
    Domino,
    Markov,
)
from paceline_workers.checkpoints.overrides import Overrides
from paceline_workers.checkpoints.rope import read_rope
from paceline_workers.checkpoints.stack import Layer, Mlp, Stack, WindowRule
from paceline_workers.checkpoints.weights import Weights
from paceline_workers.errors import PacelineError

if TYPE_CHECKING:
    from torch import Tensor

GATE = "layers.0.self_attn.g_proj.weight"


def resolve(
    source: Path,
    backbone: Mapping[str, Any],
    stated: Mapping[str, Any],
    overrides: Overrides,
    *,
    sliding: Sequence[bool] | None,
    causal: Callable[[bool], bool],
    window_rule: WindowRule,
    gate_rows: int = 0,
) -> BlockConfig:
    """`backbone` has config.json's keys, and `stated` the fields of `BlockConfig`."""
    stack = resolve_stack(source, backbone, overrides, sliding, causal, window_rule, gate_rows)
    return resolve_block(source, stack, stated, overrides)


def resolve_block(
    source: Path, stack: Stack, stated: Mapping[str, Any], overrides: Overrides
) -> BlockConfig:
    values = {**stated, "stack": stack, "taps": overrides.taps or stated["taps"]}
    for name in ("mask_token_id", "block_size", "first_row"):
        if (value := getattr(overrides, name)) is not None:
            values[name] = value
        if values.get(name) is None:
            option = f"--drafter-{name.replace('_', '-')}"
            raise PacelineError(f"{source} lacks {name}. Give it with {option}")
    return parse(BlockConfig, values, source)


def resolve_stack(
    source: Path,
    backbone: Mapping[str, Any],
    overrides: Overrides,
    sliding: Sequence[bool] | None,
    causal: Callable[[bool], bool] = lambda _: True,
    window_rule: WindowRule = "behind",
    gate_rows: int = 0,
    qk_norm: bool = True,
) -> Stack:
    """A drafter's layers.

    `causal` says whether a layer is, given whether it slides. A window that the user gives replaces
    the sliding layers' own; if there are none, every layer gets it and keeps its causality.
    """
    keys = parse(Backbone, backbone, source)
    if sliding is None:
        sliding = [False] * keys.num_hidden_layers
    keys.per_layer("the list of layer types", sliding, source)
    window = overrides.window or keys.sliding_window
    if any(sliding) and not window:
        raise PacelineError(
            f"{source} has sliding layers but lacks sliding_window. Give it with --drafter-window"
        )
    base = {"rope_theta": overrides.rope_theta} if overrides.rope_theta else {}
    rope = read_rope({**backbone, **base}, "sliding_attention", source).model_copy(update=base)
    everywhere = overrides.window and not any(sliding)
    layers = [
        Layer(
            mixer=keys.attention(
                source,
                rope=rope,
                qk_norm=qk_norm,
                causal=causal(slides),
                sliding_window=window if slides or everywhere else None,
                window_rule=window_rule,
                gate="softplus" if gate_rows else None,
                gate_per_head=0 < gate_rows <= keys.num_attention_heads,
            ),
            mlp=parse(Mlp, backbone, source),
        )
        for slides in sliding
    ]
    return keys.stack(layers)


def offsets_to_ids(weights: Weights, drafted: int) -> None:
    """In a folder, `d2t` holds how far each of the target's ids is above the drafter's."""
    offsets = weights.take("d2t", (drafted,))

    def read() -> "Tensor":
        values = offsets.values().long()
        return values + values.new_tensor(range(drafted))

    weights.stored["d2t"] = replace(offsets, read=read)


def head_in(weights: Weights, width: int, **stated: Any) -> Markov | Domino | None:
    """The head whose tensors are there, with the sizes that they have."""
    markov, domino = (
        any(name.startswith(prefixes) for name in weights.stored)
        for prefixes in (("markov_head.", "confidence_head."), "domino.")
    )
    if markov and domino:
        raise PacelineError(f"{weights.source} has both a Markov and a Domino head. Keep one")
    if markov:
        sizes = {
            "markov_rank": weights.size(MARKOV_IN, -1),
            "enable_confidence_head": f"{CONFIDENCE}.weight" in weights,
            "confidence_head_with_markov": weights.size(f"{CONFIDENCE}.weight", -1) != width,
        }
        return parse(Markov, sizes | stated, weights.source)
    if domino:
        sizes = {
            "gru_hidden_dim": weights.size("domino.recurrent.weight", -1),
            "emb_dim": weights.size("domino.hidden.weight", 0),
            "learned_start": DOMINO_START in weights,
        }
        return parse(Domino, sizes | stated, weights.source)
    return None

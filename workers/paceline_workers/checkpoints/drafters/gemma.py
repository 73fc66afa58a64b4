"""The layers of DeepSpec's drafters for Gemma 4, which are the target's own of full attention."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from paceline_workers.checkpoints.description import Description, parse
from paceline_workers.checkpoints.overrides import Overrides
from paceline_workers.checkpoints.stack import Stack
from paceline_workers.checkpoints.targets.families.gemma import Gemma4

MODEL_TYPES = "gemma4_text", "gemma4_unified_text"
KEYS = "hidden_activation", "use_bidirectional_attention"
"""Those that the family checks, and that would otherwise be taken for a variant's."""


class _Required(Description):
    layer_types: tuple[Literal["full_attention"], ...]
    hidden_size_per_layer_input: Literal[0]
    enable_moe_block: Literal[False] = False
    num_kv_shared_layers: Literal[0] = 0


def gemma_stack(source: Path, config: Mapping[str, Any], overrides: Overrides) -> Stack:
    parse(_Required, config, source)
    stack, layers = Gemma4(config, source).stack, []
    base = {"rope_theta": overrides.rope_theta} if overrides.rope_theta else {}
    mask = {"causal": False, "sliding_window": overrides.window, "window_rule": "around"}
    for layer, mixer in zip(stack.layers, stack.attentions, strict=True):
        two_way = mixer.model_copy(update=mask | {"rope": mixer.rope.model_copy(update=base)})
        layers.append(layer.model_copy(update={"mixer": two_way}))
    return stack.model_copy(update={"layers": tuple(layers)})

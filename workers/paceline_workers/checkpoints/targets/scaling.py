"""A rotary scaling that the user gives in place of the checkpoint's own."""

import json
from dataclasses import replace
from pathlib import Path

from paceline_workers.checkpoints.rope import Rope, read_rope
from paceline_workers.checkpoints.stack import Attention, Layer
from paceline_workers.checkpoints.targets.config import TargetCheckpoint
from paceline_workers.checkpoints.targets.families import FAMILIES
from paceline_workers.errors import PacelineError

# Qwen3.5's recipe repeats those for images, which change nothing for text.
_KEYS = {*Rope.model_fields, "type", "mrope_interleaved", "mrope_section"} - {
    "divisors",
    "short_factor",
    "long_factor",
}


def with_rope_scaling(checkpoint: TargetCheckpoint, text: str | None) -> TargetCheckpoint:
    """`text` is JSON, and acts as `rope_scaling` would in the model's config.json."""
    if text is None:
        return checkpoint
    scaling, stack = json.loads(text), checkpoint.config.stack
    if (which := FAMILIES[kind := checkpoint.config.architecture].scaled_layers) == "none":
        raise PacelineError(f"rope_scaling does not apply to {kind} models")
    if unknown := scaling.keys() - _KEYS:
        raise PacelineError(f"rope_scaling has the unknown key {min(unknown)!r}")
    if not scaling.keys() & {"rope_type", "type"}:
        raise PacelineError("rope_scaling lacks its rope_type, such as yarn")
    if "longrope" in scaling.values():
        raise PacelineError(
            "rope_scaling cannot be longrope, whose factors are learned with a model"
        )
    stretched = (each.rope for each in stack.attentions if each.rope.stretched_positions)
    trained = min(
        (rope.original_max_position_embeddings for rope in stretched),
        default=stack.max_position_embeddings,
    )

    def scaled(layer: Layer) -> Layer:
        if not isinstance(layer.mixer, Attention) or (
            which == "full" and layer.mixer.sliding_window
        ):
            return layer
        config = layer.mixer.rope.model_dump(include={"rope_theta", "partial_rotary_factor"})
        config |= {"max_position_embeddings": trained, "rope_scaling": scaling}
        rope = read_rope(config, "", Path("rope_scaling"))
        return layer.model_copy(update={"mixer": layer.mixer.model_copy(update={"rope": rope})})

    stack = stack.model_copy(update={"layers": tuple(map(scaled, stack.layers))})
    longest = max([trained, *(each.rope.stretched_positions for each in stack.attentions)])
    stack = stack.model_copy(update={"max_position_embeddings": longest})
    return replace(checkpoint, config=replace(checkpoint.config, stack=stack))

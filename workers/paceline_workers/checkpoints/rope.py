"""The description of a layer's rotary positions."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from paceline_workers.checkpoints.description import Description, parse
from paceline_workers.errors import PacelineError

ROPE_KEYS = ("rope_theta", "rope_parameters", "rope_scaling", "partial_rotary_factor")
"""Those of a config.json that `read_rope` reads."""


class Rope(Description):
    rope_theta: float = Field(gt=1)
    rope_type: Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"] = (
        "default"
    )
    partial_rotary_factor: float = Field(1.0, gt=0, le=1)
    """The leading part of a head. For `proportional`, the fastest of a whole head's frequencies."""
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: PositiveInt
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    """The whole of YaRN's or LongRoPE's magnitude, where config.json states it."""
    attn_factor: PositiveFloat = 1.0
    """What GGUF multiplies the default magnitude by."""
    divisors: tuple[PositiveFloat, ...] = ()
    """One for each frequency: how GGUF says what `llama3` says."""
    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()
    """LongRoPE's divisors, for a context within the original one and for a longer one."""
    mscale: None = None
    long_mscale: None = None

    @model_validator(mode="after")
    def _check_factor(self) -> Self:
        if (
            self.rope_type not in ("default", "proportional")
            and "factor" not in self.model_fields_set
        ):
            raise ValueError(f"{self.rope_type} scaling lacks its factor")
        return self

    @property
    def default_magnitude(self) -> float:
        stretch = math.log(max(self.factor, 1))
        if self.rope_type == "longrope":
            return math.sqrt(1 + stretch / math.log(max(self.original_max_position_embeddings, 2)))
        return 1 + 0.1 * stretch if self.rope_type == "yarn" else 1.0

    @property
    def magnitude(self) -> float:
        """What cosines and sines are multiplied by."""
        stated = self.attention_factor if self.rope_type in ("yarn", "longrope") else None
        return stated or self.default_magnitude * self.attn_factor

    @property
    def stretched_positions(self) -> int:
        """What YaRN reaches, or 0. Its usual recipe leaves `max_position_embeddings` as it was."""
        reach = self.factor * self.original_max_position_embeddings
        return int(min(reach, 2**30 - 1)) if self.rope_type == "yarn" else 0

    def rotated(self, head_dim: int) -> int:
        share = 1 if self.rope_type == "proportional" else self.partial_rotary_factor
        return int(head_dim * share + 1e-6) // 2 * 2


def read_rope(config: Mapping[str, Any], layer_type: str, source: Path) -> Rope:
    """From a config.json as transformers 4 or 5 writes it, with one table or one a layer type."""
    table, added = config.get("rope_parameters") or {}, config.get("rope_scaling") or {}
    if not (isinstance(table, dict) and isinstance(added, dict)):
        raise PacelineError(f"{source}: rope_parameters and rope_scaling must be objects")
    if by_type := {key: value for key, value in table.items() if isinstance(value, dict)}:
        if layer_type not in by_type and len(by_type) > 1:
            raise PacelineError(f"{source}: rope_parameters has no entry for {layer_type}")
        table = by_type.get(layer_type, next(iter(by_type.values())))
    # People add `rope_scaling` by hand for a longer context, so it wins.
    kind = (
        added.get("rope_type") or added.get("type") or table.get("rope_type") or table.get("type")
    )
    defaults = {
        "rope_theta": config.get("rope_theta"),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "original_max_position_embeddings": config.get("max_position_embeddings"),
    }
    return parse(Rope, defaults | table | added | {"rope_type": kind}, source)

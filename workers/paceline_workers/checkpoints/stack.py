"""The description of a stack of decoder layers, which targets and drafters share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from paceline_workers.checkpoints.weights import Shapes
from paceline_workers.errors import PacelineError, describe


class Description(BaseModel):
    """Fields are named as in a Hugging Face config.json, so that an error names the user's key."""

    model_config = ConfigDict(frozen=True)


D = TypeVar("D", bound=Description)


def parse(kind: type[D], values: Mapping[str, Any], source: Path) -> D:
    """Null values count as absent, as they do for transformers."""
    try:
        return kind.model_validate(
            {key: value for key, value in values.items() if value is not None}
        )
    except ValidationError as error:
        first = error.errors()[0]
        found = (
            f" (found {first['input']!r})" if first["loc"] and first["type"] != "missing" else ""
        )
        raise PacelineError(f"{source}: {describe(error)}{found}") from None


class Rope(Description):
    rope_theta: PositiveFloat
    rope_type: Literal["default", "llama3", "yarn"] = "default"
    partial_rotary_factor: Literal[1] = 1
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: PositiveInt
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    attention_factor: float | None = None

    @model_validator(mode="after")
    def _check_factor(self) -> Self:
        if self.rope_type != "default" and "factor" not in self.model_fields_set:
            raise ValueError(f"{self.rope_type} scaling lacks its factor")
        return self


class Stack(Description):
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    max_position_embeddings: PositiveInt
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: Literal["silu"] = "silu"
    attention_bias: bool = False
    qk_norm: bool
    rope: Rope

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads is not a multiple of num_key_value_heads")
        return self

    @property
    def cached_values_per_token(self) -> int:
        return 2 * self.num_hidden_layers * self.num_key_value_heads * self.head_dim

    def shapes(self, prefix: str = "") -> Shapes:
        """The tensors of the layers and of the final norm."""
        width, inner = self.hidden_size, self.intermediate_size
        queries = self.num_attention_heads * self.head_dim
        keys = self.num_key_value_heads * self.head_dim
        layer: Shapes = {
            "input_layernorm.weight": (width,),
            "post_attention_layernorm.weight": (width,),
            "mlp.gate_proj.weight": (inner, width),
            "mlp.up_proj.weight": (inner, width),
            "mlp.down_proj.weight": (width, inner),
        }
        projections = {
            "q": (queries, width),
            "k": (keys, width),
            "v": (keys, width),
            "o": (width, queries),
        }
        for name, shape in projections.items():
            layer[f"self_attn.{name}_proj.weight"] = shape
            if self.attention_bias:
                layer[f"self_attn.{name}_proj.bias"] = shape[:1]
        if self.qk_norm:
            layer |= {f"self_attn.{name}_norm.weight": (self.head_dim,) for name in "qk"}
        return {
            f"{prefix}layers.{index}.{name}": shape
            for index in range(self.num_hidden_layers)
            for name, shape in layer.items()
        } | {f"{prefix}norm.weight": (width,)}


def read_stack(config: Mapping[str, Any], source: Path, qk_norm: bool) -> Stack:
    """From a config.json as transformers 4 or 5 writes it."""
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if not isinstance(rope, dict):
        raise PacelineError(f"{source}: the RoPE parameters are not an object (found {rope!r})")
    rope = rope.get("sliding_attention", rope)
    defaults = {
        "rope_theta": config.get("rope_theta", 10_000.0),
        "rope_type": rope.get("type"),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "original_max_position_embeddings": config.get("max_position_embeddings"),
    }
    width, heads = config.get("hidden_size"), config.get("num_attention_heads")
    divided = (
        width // heads if isinstance(width, int) and isinstance(heads, int) and heads else None
    )
    derived = {
        "num_key_value_heads": config.get("num_key_value_heads") or heads,
        "head_dim": config.get("head_dim") or divided,
        "qk_norm": qk_norm,
        "rope": {key: value for key, value in (defaults | rope).items() if value is not None},
    }
    return parse(Stack, {**config, **derived}, source)

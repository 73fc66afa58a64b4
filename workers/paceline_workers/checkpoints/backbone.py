"""The config.json keys that every architecture has."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import Field, PositiveFloat, PositiveInt

from paceline_workers.checkpoints.description import Description, parse
from paceline_workers.checkpoints.stack import Attention, Layer, Stack
from paceline_workers.errors import PacelineError

T = TypeVar("T")
MAX_LAYERS = 1024


class Backbone(Description):
    hidden_size: PositiveInt
    num_hidden_layers: int = Field(ge=1, le=MAX_LAYERS)
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    max_position_embeddings: int = Field(ge=1, lt=2**30)
    rms_norm_eps: PositiveFloat = 1e-6
    hidden_act: Literal["silu"] = "silu"
    attention_bias: bool = False
    sliding_window: int | None = Field(None, ge=1, lt=2**30)

    def attention(self, source: Path, **particular: Any) -> Attention:
        common = {
            "num_attention_heads": self.num_attention_heads,
            "num_key_value_heads": self.num_key_value_heads or self.num_attention_heads,
            "head_dim": self.head_dim or self.hidden_size // self.num_attention_heads,
            "biased": "qkvo" if self.attention_bias else "",
        }
        return parse(Attention, common | particular, source)

    def stack(self, layers: Sequence[Layer], **particular: Any) -> Stack:
        sizes: dict[str, Any] = self.model_dump(include=set(Stack.model_fields))
        ropes = (each.mixer.rope for each in layers if isinstance(each.mixer, Attention))
        longest = max([self.max_position_embeddings, *(rope.stretched_positions for rope in ropes)])
        return Stack(
            **sizes | {"max_position_embeddings": longest}, layers=tuple(layers), **particular
        )

    def per_layer(self, key: str, values: Sequence[T], source: Path) -> Sequence[T]:
        if len(values) != self.num_hidden_layers:
            raise PacelineError(
                f"{source}: {key} has {len(values)} entries, but there are "
                f"{self.num_hidden_layers} layers. Give it one for each"
            )
        return values

"""Each architecture's layers, from its config.json. GGUF's keys are translated into these."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import NonNegativeInt, PositiveInt

from paceline_workers.checkpoints.backbone import Backbone
from paceline_workers.checkpoints.description import parse
from paceline_workers.checkpoints.rope import read_rope
from paceline_workers.checkpoints.stack import Attention, DeltaNet, Experts, Layer, Mlp, Stack
from paceline_workers.errors import PacelineError

_LayerType = Literal["full_attention", "sliding_attention", "linear_attention"]


@dataclass(frozen=True)
class Family:
    attention: Mapping[str, Any]
    experts: Mapping[str, Any] | None = None
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What transformers assumes for a key that config.json leaves out."""
    end_tokens: tuple[str, ...] = ("<|im_end|>", "<|endoftext|>")
    """These end a turn, whether or not the checkpoint lists them."""


_NEVER_SLIDES = {"use_sliding_window": False}
_QWEN3_5 = {"qk_norm": True, "gate": "sigmoid"}
_QWEN3_5_DEFAULTS = {"partial_rotary_factor": 0.25, "full_attention_interval": 4}

FAMILIES = {
    "llama": Family(
        {"qk_norm": False},
        defaults=_NEVER_SLIDES,
        end_tokens=("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    ),
    "mistral": Family({"qk_norm": False}, defaults={"sliding_window": 4096}, end_tokens=()),
    "qwen2": Family(
        {"qk_norm": False, "biased": "qkv"}, defaults=_NEVER_SLIDES | {"max_window_layers": 28}
    ),
    "qwen3": Family({"qk_norm": True}, defaults=_NEVER_SLIDES | {"max_window_layers": 28}),
    "qwen3_moe": Family({"qk_norm": True}, experts={}, defaults=_NEVER_SLIDES),
    "qwen3_5": Family(_QWEN3_5, defaults=_QWEN3_5_DEFAULTS),
    "qwen3_5_moe": Family(
        _QWEN3_5,
        experts={"norm_topk_prob": True, "shared_expert_gate": True},
        defaults=_QWEN3_5_DEFAULTS,
    ),
    "laguna": Family(
        {"qk_norm": True, "gate": "softplus"},
        experts={"sigmoid_scores": True},
        defaults=_NEVER_SLIDES | {"gating": True, "norm_topk_prob": True, "mlp_only_layers": [0]},
        end_tokens=("\u3008|EOS|\u3009", "</assistant>"),
    ),
}


class _Keys(Backbone):
    """The keys that say which layer is of which kind."""

    layer_types: tuple[_LayerType, ...] | None = None
    full_attention_interval: PositiveInt = 1
    use_sliding_window: bool = True
    max_window_layers: NonNegativeInt = 0
    num_attention_heads_per_layer: tuple[PositiveInt, ...] | None = None
    gating: Literal[True, "per-head", False, "per-element"] = False
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] | None = None
    mlp_only_layers: tuple[int, ...] = ()
    decoder_sparse_step: PositiveInt = 1
    output_gate_type: Literal["swish", "silu"] = "silu"

    def layer_type(self, index: int) -> _LayerType:
        if self.layer_types:
            return self.layer_types[index]
        if (index + 1) % self.full_attention_interval:
            return "linear_attention"
        slides = self.use_sliding_window and self.sliding_window and index >= self.max_window_layers
        return "sliding_attention" if slides else "full_attention"

    def is_sparse(self, index: int) -> bool:
        if self.mlp_layer_types:
            return self.mlp_layer_types[index] == "sparse"
        return index not in self.mlp_only_layers and (index + 1) % self.decoder_sparse_step == 0


def read_stack(architecture: str, config: Mapping[str, Any], source: Path) -> Stack:
    family = FAMILIES[architecture]
    config = {"rope_theta": 10_000.0, **family.defaults, **config}
    if architecture == "qwen3_moe":  # Its configs carry this key, and its model never reads it.
        config["max_window_layers"] = 0
    keys = parse(_Keys, config, source)
    for key in ("layer_types", "num_attention_heads_per_layer", "mlp_layer_types"):
        if (values := getattr(keys, key)) is not None:
            keys.per_layer(key, values, source)

    def mixer(index: int) -> Attention | DeltaNet:
        kind = keys.layer_type(index)
        if kind == "linear_attention":
            return parse(DeltaNet, config, source)
        if kind == "sliding_attention" and not keys.sliding_window:
            raise PacelineError(f"{source} has sliding layers but lacks sliding_window")
        heads = keys.num_attention_heads_per_layer
        return keys.attention(
            source,
            num_attention_heads=heads[index] if heads else keys.num_attention_heads,
            rope=read_rope(config, kind, source),
            sliding_window=keys.sliding_window if kind == "sliding_attention" else None,
            gate_per_head=keys.gating in (True, "per-head"),
            **family.attention,
        )

    def mlp(index: int) -> Mlp | Experts:
        if family.experts is None or not keys.is_sparse(index):
            return parse(Mlp, config, source)
        # Transformers 5 saves the number of experts under this other name.
        counted = {"num_experts": config.get("num_local_experts"), **config, **family.experts}
        return parse(Experts, counted, source)

    return keys.stack([Layer(mixer=mixer(i), mlp=mlp(i)) for i in range(keys.num_hidden_layers)])

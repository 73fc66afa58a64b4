"""What most families have in common. A family overrides only where it differs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import NonNegativeInt, PositiveInt

from paceline_workers.checkpoints.backbone import Backbone
from paceline_workers.checkpoints.description import parse
from paceline_workers.checkpoints.gguf_file import GgufFile
from paceline_workers.checkpoints.rope import Rope, read_rope
from paceline_workers.checkpoints.stack import MLP_PARTS, Attention, DeltaNet, Experts, Layer, Mlp
from paceline_workers.checkpoints.targets.merged import MERGES, Merges, split_merged
from paceline_workers.checkpoints.weights import Weights
from paceline_workers.errors import PacelineError

Keys = Mapping[str, Any]
LayerType = Literal["full_attention", "sliding_attention", "linear_attention"]


class _LayerKeys(Backbone):
    """The keys that say which layer is of which kind."""

    layer_types: tuple[LayerType, ...] | None = None
    full_attention_interval: PositiveInt = 1
    use_sliding_window: bool = True
    max_window_layers: NonNegativeInt = 0
    num_attention_heads_per_layer: tuple[PositiveInt, ...] | None = None
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] | None = None
    mlp_only_layers: tuple[int, ...] = ()
    decoder_sparse_step: PositiveInt = 1

    def layer_type(self, index: int) -> LayerType:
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


class Family:
    """Turns one checkpoint's config.json into a `Stack`, and its tensors into those it lists.

    A GGUF file's keys are first translated into the config.json that it was converted from.
    """

    defaults: ClassVar[Keys] = {}
    """What transformers assumes for a key that config.json leaves out."""
    attention: ClassVar[Keys] = {"qk_norm": False}
    """The fields of `Attention` that no key gives."""
    experts: ClassVar[Keys | None] = None
    """Likewise for `Experts`. None in a dense family."""
    aliases: ClassVar[Mapping[str, str]] = {"num_experts": "num_local_experts"}
    """For a field of `Experts` that config.json lacks, the key that gives it."""
    sliding_period: int | None = None
    """Where no key lists the layers' types, all slide but the last of every so many."""
    scaled_layers: ClassVar[Literal["all", "full", "none"]] = "all"
    """Which layers `rope_scaling` applies to."""
    overflows_float16: ClassVar[bool] = False
    """Whether its residual stream grows past 65,504."""
    end_tokens: ClassVar[tuple[str, ...]] = ()
    """These end a turn, whether or not the checkpoint lists them."""
    mtp: ClassVar[bool] = False
    """Whether its checkpoints may hold an MTP head of the kind that `drafters/mtp.py` reads."""
    merges: ClassVar[Merges] = MERGES
    folder_names: ClassVar[Mapping[str, str | None]] = {}
    """Patterns in a folder's tensor names, and what replaces them. None drops the tensor."""
    gguf_architecture: ClassVar[str | None] = None
    gguf_names: ClassVar[Mapping[str, str]] = {}
    """Further rows for `gguf_names.TENSORS`."""

    def __init__(self, config: Keys, source: Path) -> None:
        self.config, self.source = {"rope_theta": 10_000.0, **self.defaults, **config}, source
        self.keys = keys = parse(_LayerKeys, self.config, source)
        for key in ("layer_types", "num_attention_heads_per_layer", "mlp_layer_types"):
            if (values := getattr(keys, key)) is not None:
                keys.per_layer(key, values, source)
        layers = range(keys.num_hidden_layers)
        self.stack = keys.stack([self.layer(index) for index in layers], **self.stack_fields())

    def stack_fields(self) -> Keys:
        """Those of `Stack` that set the family apart."""
        return {}

    def layer_type(self, index: int) -> LayerType:
        if self.sliding_period and not self.keys.layer_types:
            return "sliding_attention" if (index + 1) % self.sliding_period else "full_attention"
        return self.keys.layer_type(index)

    def layer(self, index: int) -> Layer:
        return Layer(mixer=self.mixer(index), mlp=self.mlp(index))

    def rope(self, layer_type: str) -> Rope:
        return read_rope(self.config, layer_type, self.source)

    def mixer(self, index: int, **particular: Any) -> Attention | DeltaNet:
        keys, kind = self.keys, self.layer_type(index)
        if kind == "linear_attention":
            return parse(DeltaNet, self.config, self.source)
        if kind == "sliding_attention" and not keys.sliding_window:
            raise PacelineError(f"{self.source} has sliding layers but lacks sliding_window")
        heads = keys.num_attention_heads_per_layer
        return keys.attention(
            self.source,
            num_attention_heads=heads[index] if heads else keys.num_attention_heads,
            rope=self.rope(kind),
            sliding_window=keys.sliding_window if kind == "sliding_attention" else None,
            **{**self.attention, **particular},
        )

    def mlp(self, index: int) -> Mlp | Experts:
        if self.experts is None or not self.keys.is_sparse(index):
            return parse(Mlp, self.config, self.source)
        return self.mixture(**self.experts)

    def mixture(self, **particular: Any) -> Experts:
        aliased = {ours: self.config.get(theirs) for ours, theirs in self.aliases.items()}
        stated = {key: value for key, value in self.config.items() if value is not None}
        return parse(Experts, aliased | stated | particular, self.source)

    @classmethod
    def reads(cls, file: GgufFile) -> bool:
        return file.architecture == cls.gguf_architecture

    @classmethod
    def gguf_keys(cls, file: GgufFile, common: Keys, layers: range) -> Keys:
        """Its own config.json keys, to go over those read from every GGUF file."""
        return {}

    def convert_gguf(self, weights: Weights) -> None:
        """Once renamed, make a GGUF file's tensors those that the stack lists."""
        split_merged(weights, self.stack, self.merges)

    def convert_folder(self, weights: Weights) -> None:
        """Likewise for a folder, which may also store each expert apart."""
        split_merged(weights, self.stack, self.merges)
        shapes = self.stack.shapes()
        for index, layer in enumerate(self.stack.layers):
            if isinstance(layer.mlp, Experts):
                at, experts = f"layers.{index}.mlp.experts", range(layer.mlp.num_experts)
                for part in MLP_PARTS:
                    stacked = f"{at}.{part}_proj.weight"
                    each = [f"{at}.{expert}.{part}_proj.weight" for expert in experts]
                    weights.stack(each, stacked, shapes[stacked])


def add_one_to_norms(weights: Weights) -> None:
    """Some families store their norms centred on zero, but for those inside a recurrent layer."""
    for name, stored in weights.stored.items():
        if name.endswith("norm.weight") and ".linear_attn." not in name:
            weights.stored[name] = stored.convert(lambda weight: weight + 1)

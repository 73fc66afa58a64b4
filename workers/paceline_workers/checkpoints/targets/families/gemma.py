"""Gemma 3 and 4, text only: sandwich norms, GELU, and mostly sliding layers."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar, Final, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from paceline_workers.checkpoints.description import Description, parse
from paceline_workers.checkpoints.gguf_file import GgufFile
from paceline_workers.checkpoints.rope import Rope, read_rope
from paceline_workers.checkpoints.stack import Layer, Mlp, Stack
from paceline_workers.checkpoints.targets.families.base import (
    Family,
    Keys,
    LayerType,
    add_one_to_norms,
)
from paceline_workers.checkpoints.weights import Weights
from paceline_workers.errors import PacelineError

_FULL: Final = "full_attention"
_SLIDING: Final = "sliding_attention"
_DEPTH_OF_27B = 62


class _Keys(Description):
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    use_bidirectional_attention: Literal[False, "vision"] = False
    attn_logit_softcapping: None = None
    final_logit_softcapping: NonNegativeFloat = 0.0
    sliding_window_pattern: PositiveInt = 6
    query_pre_attn_scalar: PositiveFloat = 256
    hidden_size_per_layer_input: NonNegativeInt = 0


class _Gemma(Family):
    # transformers' own, which the configs of the multimodal checkpoints rely on.
    defaults: ClassVar[Keys] = {
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "tie_word_embeddings": True,
    }
    attention = {"qk_norm": True}
    folder_names: ClassVar[Mapping[str, str | None]] = {
        r"^(model\.)?(vision_|audio_|embed_vision|embed_audio|multi_modal_)": None,
        r"^language_model\.": "",
    }
    gguf_names: ClassVar[Mapping[str, str]] = {
        "blk.#.ffn_norm": "layers.#.pre_feedforward_layernorm",
        "blk.#.post_ffw_norm": "layers.#.post_feedforward_layernorm",
    }

    def __init__(self, config: Keys, source: Path) -> None:
        """Its model reads `hidden_activation`, whatever `hidden_act` says."""
        self.own = parse(_Keys, {**self.defaults, **config}, source)
        self.sliding_period = self.own.sliding_window_pattern
        super().__init__({**config, "hidden_act": None}, source)

    def stack_fields(self) -> Keys:
        fields = self.own.model_dump(include=set(Stack.model_fields))
        return fields | {"activation": "gelu", "embedding_scale": self.keys.hidden_size**0.5}

    @classmethod
    def gguf_keys(cls, file: GgufFile, common: Keys, layers: range) -> Keys:
        sliding = {"rope_theta": file.get("rope.freq_base_swa", float, 10_000.0)}
        return {
            "use_bidirectional_attention": not file.get("attention.causal", bool, True),
            "final_logit_softcapping": file.get("final_logit_softcapping", float, 0.0),
            "rope_parameters": {_FULL: common["rope_parameters"], _SLIDING: sliding},
        }


class Gemma3(_Gemma):
    defaults = {
        **_Gemma.defaults,
        "vocab_size": 262_208,
        "num_hidden_layers": 26,
        "sliding_window": 4096,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
    }
    scaled_layers = "full"
    overflows_float16 = True
    end_tokens = ("<end_of_turn>", "<eos>")
    gguf_architecture = "gemma3"

    def layer(self, index: int) -> Layer:
        mixer = self.mixer(index, scale=self.own.query_pre_attn_scalar**-0.5)
        return Layer(mixer=mixer, mlp=self.mlp(index), sandwich=True)

    def rope(self, layer_type: str) -> Rope:
        local = {"rope_theta": self.config["rope_local_base_freq"], "rope_scaling": None}
        config = self.config | local if layer_type == _SLIDING else self.config
        return read_rope(config, layer_type, self.source)

    @classmethod
    def gguf_keys(cls, file: GgufFile, common: Keys, layers: range) -> Keys:
        """The file lacks the scale of attention, so llama.cpp goes by the model's depth."""
        share = common["hidden_size"] // max(common["num_attention_heads"], 1)
        return {
            **super().gguf_keys(file, common, layers),
            "query_pre_attn_scalar": share if len(layers) == _DEPTH_OF_27B else common["head_dim"],
            "sliding_window_pattern": 6 if common["sliding_window"] else 1,
        }

    def convert_folder(self, weights: Weights) -> None:
        super().convert_folder(weights)
        add_one_to_norms(weights)


class _Heads(Description, extra="forbid"):
    head_dim: PositiveInt | None = None
    num_key_value_heads: PositiveInt | None = None


class _Keys4(Description):
    global_head_dim: PositiveInt = 512
    num_global_key_value_heads: PositiveInt | None = None
    per_layer_config: dict[NonNegativeInt, _Heads] | None = None
    """Where transformers has saved it, this replaces the two above."""
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    enable_moe_block: bool = False
    rope_scaling: None = None


class Gemma4(_Gemma):
    defaults = {
        **_Gemma.defaults,
        "vocab_size": 262_144,
        "num_hidden_layers": 30,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            _SLIDING: {"rope_theta": 1e4},
            _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        },
    }
    attention = {"qk_norm": True, "v_norm": True, "scale": 1.0}
    aliases = {"num_experts_per_tok": "top_k_experts"}
    scaled_layers = "none"
    end_tokens = ("<turn|>", "<|tool_response>", "<eos>")
    folder_names = {
        **_Gemma.folder_names,
        r"(?<=\d)\.experts\.": ".mlp.experts.",
        r"\.router\.(proj\.)?": ".mlp.gate.",
    }
    gguf_architecture = "gemma4"
    gguf_names = {
        **_Gemma.gguf_names,
        "per_layer_token_embd": "embed_tokens_per_layer",
        "per_layer_model_proj": "per_layer_model_projection",
        "per_layer_proj_norm": "per_layer_projection_norm",
        "blk.#.inp_gate": "layers.#.per_layer_input_gate",
        "blk.#.proj": "layers.#.per_layer_projection",
        "blk.#.post_norm": "layers.#.post_per_layer_input_norm",
        "blk.#.layer_output_scale.weight": "layers.#.layer_scalar",
        "blk.#.ffn_down_exps.scale": "layers.#.mlp.gate.per_expert_scale",
        "blk.#.pre_ffw_norm_2": "layers.#.pre_feedforward_layernorm_2",
        **{f"blk.#.post_ffw_norm_{n}": f"layers.#.post_feedforward_layernorm_{n}" for n in "12"},
    }

    def __init__(self, config: Keys, source: Path) -> None:
        self.variant = parse(_Keys4, config, source)
        super().__init__(config, source)

    def layer_type(self, index: int) -> LayerType:
        return _FULL if index == self.keys.num_hidden_layers - 1 else super().layer_type(index)

    def layer(self, index: int) -> Layer:
        variant, owner = self.variant, self._owner(index)
        k_eq_v = variant.attention_k_eq_v and self.layer_type(index) == _FULL
        mixer = self.mixer(index, k_eq_v=k_eq_v, kv_from=owner, **self._heads(index))
        dense = parse(Mlp, self.config, self.source)
        if variant.use_double_wide_mlp and owner is not None:
            dense = Mlp(intermediate_size=2 * dense.intermediate_size)
        if not variant.enable_moe_block:
            return Layer(mixer=mixer, mlp=dense, sandwich=True, scaled=True)
        experts = self.mixture(norm_topk_prob=True, scaled_router=True)
        return Layer(mixer=mixer, mlp=experts, dense=dense, sandwich=True, scaled=True)

    def _heads(self, index: int) -> Keys:
        variant = self.variant
        if variant.per_layer_config is not None:
            return variant.per_layer_config.get(index, _Heads()).model_dump(exclude_none=True)
        if self.layer_type(index) != _FULL:
            return {}
        count = variant.num_global_key_value_heads if variant.attention_k_eq_v else None
        return {"head_dim": variant.global_head_dim} | (
            {"num_key_value_heads": count} if count else {}
        )

    def _owner(self, index: int) -> int | None:
        """The last layers read the keys and values of the last one of their type that has any."""
        owners = range(self.keys.num_hidden_layers - self.variant.num_kv_shared_layers)
        if index in owners:
            return None
        alike = [each for each in owners if self.layer_type(each) == self.layer_type(index)]
        if not alike or self._heads(alike[-1]) != self._heads(index):
            raise PacelineError(
                f"{self.source}: num_kv_shared_layers leaves layer {index} with no earlier one of "
                "its kind to read keys and values from"
            )
        return alike[-1]

    @classmethod
    def gguf_keys(cls, file: GgufFile, common: Keys, layers: range) -> Keys:
        slides = file.require("attention.sliding_window_pattern", list[bool])
        dims = common["head_dim"], file.require("attention.key_length_swa", int)
        counts, widths = (
            value if isinstance(value, list) else [value] * len(slides)
            for value in (common["num_key_value_heads"], common["intermediate_size"])
        )
        full = slides.index(False) if False in slides else 0
        return {
            **super().gguf_keys(file, common, layers),
            "layer_types": [_SLIDING if each else _FULL for each in slides],
            "num_key_value_heads": None,
            "per_layer_config": {
                index: {"head_dim": dims[each], "num_key_value_heads": count}
                for index, (each, count) in enumerate(zip(slides, counts, strict=False))
            },
            "attention_k_eq_v": not {f"blk.{full}.attn_{name}.weight" for name in ("v", "qkv")}
            & file.tensors().keys(),
            "num_kv_shared_layers": file.get("attention.shared_kv_layers", int, 0),
            "intermediate_size": next(iter(widths), None),
            "use_double_wide_mlp": len(set(widths)) > 1,
            "hidden_size_per_layer_input": file.get("embedding_length_per_layer_input", int, 0),
            "enable_moe_block": file.get("expert_count", int, 0) > 0,
            "num_experts": file.get("expert_count", int, None),
            "top_k_experts": file.get("expert_used_count", int, None),
            "moe_intermediate_size": file.get("expert_feed_forward_length", int, None),
        }

    def convert_gguf(self, weights: Weights) -> None:
        self._drop_unread(weights)
        super().convert_gguf(weights)

    def convert_folder(self, weights: Weights) -> None:
        self._drop_unread(weights)
        super().convert_folder(weights)

    def _drop_unread(self, weights: Weights) -> None:
        """Some files give keys and values to the layers that read another's."""
        readers = (
            str(i) for i, each in enumerate(self.stack.attentions) if each.kv_from is not None
        )
        unread = re.compile(rf"layers\.({'|'.join(readers)})\.self_attn\.[kv]_")
        weights.rename(lambda name: None if unread.match(name) else name)


class Gemma4Unified(Gemma4):
    """The same text model, beside other vision and audio."""

    defaults = {
        **Gemma4.defaults,
        "max_position_embeddings": 262_144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }

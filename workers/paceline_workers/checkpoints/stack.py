"""The description of a stack of decoder layers, which all targets and drafters share.

A layer is a mixer, which looks at other positions, and then an MLP. Each part lists its tensors,
under Hugging Face's names wherever those say the same.
"""

import re
from typing import Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from paceline_workers.checkpoints.description import Description
from paceline_workers.checkpoints.rope import Rope
from paceline_workers.checkpoints.weights import Shapes

EMBEDDING, HEAD, FINAL_NORM = "embed_tokens.weight", "lm_head.weight", "norm.weight"
MLP_PARTS = ("gate", "up", "down")
IN_FLOAT32 = re.compile(r"\.(mlp\.gate|shared_expert_gate|conv1d|base_kernel)\b|aux_hidden_norms")
"""The tensors of several dimensions that are never rounded."""

WindowRule = Literal["around", "behind", "anchor"]
"""A row at P sees p if |P - p| < W; if P - p < W; or if p is at most W before its block."""


def prefixed(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


class Attention(Description):
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: PositiveInt
    rope: Rope
    qk_norm: bool
    biased: str = ""
    """Which of the q, k, v and o projections have a bias."""
    causal: bool = True
    sliding_window: PositiveInt | None = None
    window_rule: WindowRule = "behind"
    gate: Literal["sigmoid", "softplus"] | None = None
    gate_per_head: bool = False

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError(
                f"{self.num_attention_heads} attention heads are not a multiple of "
                f"{self.num_key_value_heads} key-value heads"
            )
        return self

    def shapes(self, width: int) -> Shapes:
        heads, dim = self.num_attention_heads, self.head_dim
        keys = (self.num_key_value_heads * dim, width)
        matrices = {"q": (heads * dim, width), "k": keys, "v": keys, "o": (width, heads * dim)}
        if self.gate:
            matrices["g"] = (heads if self.gate_per_head else heads * dim, width)
        shapes: Shapes = {f"{name}_proj.weight": shape for name, shape in matrices.items()}
        shapes |= {f"{name}_proj.bias": matrices[name][:1] for name in self.biased}
        shapes |= {f"{name}_norm.weight": (dim,) for name in "qk" if self.qk_norm}
        return prefixed("self_attn", shapes)


class DeltaNet(Description):
    linear_num_key_heads: PositiveInt
    linear_num_value_heads: PositiveInt
    linear_key_head_dim: PositiveInt
    linear_value_head_dim: PositiveInt
    linear_conv_kernel_dim: PositiveInt
    tiled_value_heads: bool = False
    """GGUF's order, which stays because the columns of a quantised matrix cannot be moved."""

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads is not a multiple of linear_num_key_heads")
        return self

    @property
    def value_width(self) -> int:
        return self.linear_num_value_heads * self.linear_value_head_dim

    @property
    def channels(self) -> int:
        return 2 * self.linear_num_key_heads * self.linear_key_head_dim + self.value_width

    def shapes(self, width: int) -> Shapes:
        heads = self.linear_num_value_heads
        shapes: Shapes = {
            "in_proj_qkv.weight": (self.channels, width),
            "in_proj_z.weight": (self.value_width, width),
            "in_proj_b.weight": (heads, width),
            "in_proj_a.weight": (heads, width),
            "conv1d.weight": (self.channels, self.linear_conv_kernel_dim),
            "decay": (heads,),
            "dt_bias": (heads,),
            "norm.weight": (self.linear_value_head_dim,),
            "out_proj.weight": (width, self.value_width),
        }
        return prefixed("linear_attn", shapes)


def _mlp_shapes(inner: int, width: int, *stack: int) -> Shapes:
    sizes = (inner, width), (inner, width), (width, inner)
    return {
        f"{part}_proj.weight": (*stack, *size) for part, size in zip(MLP_PARTS, sizes, strict=True)
    }


class Mlp(Description):
    intermediate_size: PositiveInt

    def shapes(self, width: int) -> Shapes:
        return prefixed("mlp", _mlp_shapes(self.intermediate_size, width))


class Experts(Description):
    num_experts: PositiveInt
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt
    shared_expert_intermediate_size: NonNegativeInt = 0
    shared_expert_gate: bool = False
    sigmoid_scores: bool = False
    """Such a router also has a bias for choosing."""
    norm_topk_prob: bool = False
    moe_routed_scaling_factor: float = 1.0
    moe_router_logit_softcapping: NonNegativeFloat = 0.0
    moe_apply_router_weight_on_input: Literal[False] = False

    @model_validator(mode="after")
    def _check_choice(self) -> Self:
        if self.num_experts_per_tok > self.num_experts:
            raise ValueError("num_experts_per_tok is more than num_experts")
        return self

    def shapes(self, width: int) -> Shapes:
        shapes = prefixed(
            "experts", _mlp_shapes(self.moe_intermediate_size, width, self.num_experts)
        )
        shapes["gate.weight"] = (self.num_experts, width)
        if self.sigmoid_scores:
            shapes["gate.e_score_correction_bias"] = (self.num_experts,)
        if inner := self.shared_expert_intermediate_size:
            shapes |= prefixed("shared_expert", _mlp_shapes(inner, width))
        if self.shared_expert_gate:
            shapes["shared_expert_gate.weight"] = (1, width)
        return prefixed("mlp", shapes)


class Layer(Description):
    mixer: Attention | DeltaNet
    mlp: Mlp | Experts

    def shapes(self, width: int) -> Shapes:
        norms = {f"{name}_layernorm.weight": (width,) for name in ("input", "post_attention")}
        return self.mixer.shapes(width) | self.mlp.shapes(width) | norms


class Stack(Description):
    hidden_size: PositiveInt
    max_position_embeddings: PositiveInt
    rms_norm_eps: float
    layers: tuple[Layer, ...]

    @property
    def attentions(self) -> list[Attention]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    def shapes(self) -> Shapes:
        """The tensors of the layers and of the final norm."""
        shapes: Shapes = {FINAL_NORM: (self.hidden_size,)}
        for index, layer in enumerate(self.layers):
            shapes |= prefixed(f"layers.{index}", layer.shapes(self.hidden_size))
        return shapes

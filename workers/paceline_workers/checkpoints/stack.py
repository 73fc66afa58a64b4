"""The description of a stack of decoder layers, which all targets and drafters share.

A layer is a mixer, which looks at other positions, and then an MLP. Each part lists its tensors,
under Hugging Face's names wherever those say the same.
"""

import re
from typing import Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from paceline_workers.checkpoints.description import Description
from paceline_workers.checkpoints.rope import Rope
from paceline_workers.checkpoints.weights import Shapes

EMBEDDING, HEAD, FINAL_NORM = "embed_tokens.weight", "lm_head.weight", "norm.weight"
PER_LAYER_EMBEDDING = "embed_tokens_per_layer.weight"
TABLES = EMBEDDING, HEAD, PER_LAYER_EMBEDDING
"""The matrices that have a row for each token."""
MLP_PARTS = ("gate", "up", "down")
IN_FLOAT32 = re.compile(
    r"\.(mlp\.gate|shared_expert_gate|conv1d|base_kernel|bias)\b|aux_hidden_norms"
)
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
    scale: PositiveFloat | None = None
    """Of the scores, if not 1 / sqrt(head_dim). It goes into the weight of the queries' norm."""
    sinks: bool = False
    v_norm: bool = False
    """This one has no weight."""
    k_eq_v: bool = False
    """Whether the keys' projection gives the values too."""
    kv_from: NonNegativeInt | None = None
    """The earlier layer whose keys and values it reads, if it has none of its own."""

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError(
                f"{self.num_attention_heads} attention heads are not a multiple of "
                f"{self.num_key_value_heads} key-value heads"
            )
        pairs, rope = self.rope.rotated(self.head_dim) // 2, self.rope
        if rope.rope_type == "longrope" and {len(rope.short_factor), len(rope.long_factor)} != {
            pairs
        }:
            raise ValueError(f"short_factor and long_factor must each have {pairs} entries")
        return self

    @property
    def projections(self) -> str:
        """Those that give its queries, keys, values and gates, in that order."""
        kv = "" if self.kv_from is not None else "kk" if self.k_eq_v else "kv"
        return f"q{kv}{'g' if self.gate else ''}"

    def shapes(self, width: int) -> Shapes:
        heads, dim = self.num_attention_heads, self.head_dim
        keys = (self.num_key_value_heads * dim, width)
        matrices = {"q": (heads * dim, width), "k": keys, "v": keys, "o": (width, heads * dim)}
        matrices["g"] = (heads if self.gate_per_head else heads * dim, width)
        held = [name for name in matrices if name in f"{self.projections}o"]
        shapes: Shapes = {f"{name}_proj.weight": matrices[name] for name in held}
        shapes |= {f"{name}_proj.bias": matrices[name][:1] for name in held if name in self.biased}
        shapes |= {f"{name}_norm.weight": (dim,) for name in held if name in "qk" and self.qk_norm}
        if self.sinks:
            shapes["sinks"] = (heads,)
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
    biased: bool = False
    """Whether the router and each expert's matrices have biases."""
    scaled_router: bool = False
    """Such a router has a norm of its own, and a factor for each expert's weight."""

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
        if self.biased:
            shapes |= {name.replace(".weight", ".bias"): size[:-1] for name, size in shapes.items()}
        if self.scaled_router:
            shapes |= {"gate.scale": (width,), "gate.per_expert_scale": (self.num_experts,)}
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
    sandwich: bool = False
    """Whether each sublayer has a norm after it too. `post_attention_layernorm` is then one."""
    dense: Mlp | None = None
    """In a sandwich, an MLP beside the experts. Each of the two has its own pair of norms."""
    scaled: bool = False
    """Whether a learned number multiplies the residual as it leaves."""

    def shapes(self, width: int) -> Shapes:
        shapes = self.mixer.shapes(width) | self.mlp.shapes(width)
        norms = ["input_layernorm", "post_attention_layernorm"]
        if self.sandwich:
            norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
        if self.dense:
            shapes |= self.dense.shapes(width)
            norms += [f"{norms[2]}_2", f"{norms[3]}_1", f"{norms[3]}_2"]
        if self.scaled:
            shapes["layer_scalar"] = (1,)
        return shapes | {f"{norm}.weight": (width,) for norm in norms}


class Stack(Description):
    hidden_size: PositiveInt
    max_position_embeddings: PositiveInt
    rms_norm_eps: float
    layers: tuple[Layer, ...]
    activation: Literal["silu", "gelu", "clamped"] = "silu"
    embedding_scale: float = 1.0
    final_logit_softcapping: float = 0.0
    hidden_size_per_layer_input: int = 0
    """If not 0, each layer ends by reading an embedding of its own, of this width."""

    @property
    def attentions(self) -> list[Attention]:
        return [layer.mixer for layer in self.layers if isinstance(layer.mixer, Attention)]

    def with_plain_layers(self, layers: tuple[Layer, ...]) -> "Stack":
        """For a drafter: the same sizes, and none of the arithmetic that sets a family apart."""
        sizes = self.model_dump(include={"hidden_size", "max_position_embeddings", "rms_norm_eps"})
        return Stack(**sizes, layers=layers)

    def shapes(self) -> Shapes:
        """The tensors of the layers and of the final norm."""
        shapes: Shapes = {FINAL_NORM: (self.hidden_size,)}
        for index, layer in enumerate(self.layers):
            shapes |= prefixed(f"layers.{index}", layer.shapes(self.hidden_size))
        return shapes | (self._per_layer_input_shapes() if self.hidden_size_per_layer_input else {})

    def _per_layer_input_shapes(self) -> Shapes:
        width, own = self.hidden_size, self.hidden_size_per_layer_input
        shapes: Shapes = {
            "per_layer_model_projection.weight": (len(self.layers) * own, width),
            "per_layer_projection_norm.weight": (own,),
        }
        each: Shapes = {
            "per_layer_input_gate.weight": (own, width),
            "per_layer_projection.weight": (width, own),
            "post_per_layer_input_norm.weight": (width,),
        }
        for index in range(len(self.layers)):
            shapes |= prefixed(f"layers.{index}", each)
        return shapes

"""The decoder layer that targets and drafters are both made of."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paceline_kernels.cache import KVCache
from paceline_kernels.layout import Layout
from paceline_kernels.reference import NO_WINDOW, AttentionSpec, Backend, Linear, Norm
from paceline_workers.checkpoints.stack import Stack
from paceline_workers.checkpoints.weights import Weights
from paceline_workers.models.rope import rope_angles


class Builder:
    """Turns a checkpoint's tensors into one back end's operators, around one cache."""

    def __init__(
        self, backend: Backend, weights: Weights, stack: Stack, positions: int, pages: int
    ) -> None:
        self.backend, self.weights, self.stack = backend, weights, stack
        self.angles = rope_angles(stack.rope, stack.head_dim, positions).to(backend.device)
        self.cache: KVCache = backend.cache(
            stack.num_hidden_layers, pages, stack.num_key_value_heads, stack.head_dim
        )

    def norm(self, name: str) -> Norm:
        return self.backend.norm(self.weights[f"{name}.weight"], self.stack.rms_norm_eps)

    def linear(self, names: Sequence[str], norm: Norm | None = None, gated: bool = False) -> Linear:
        """One matmul for the named matrices together, their outputs side by side."""
        weight = torch.cat([self.weights[f"{name}.weight"] for name in names])
        biases = [self.weights[f"{name}.bias"] for name in names if f"{name}.bias" in self.weights]
        return self.backend.linear(weight, norm, torch.cat(biases) if biases else None, gated)


class DecoderLayer:
    """Attention and a gated MLP in five fused calls."""

    def __init__(
        self,
        build: Builder,
        prefix: str,
        index: int,
        causal: bool = True,
        window: int | None = None,
    ) -> None:
        layer = f"{prefix}layers.{index}"
        q_norm, k_norm = (
            build.norm(f"{layer}.self_attn.{name}_norm") if build.stack.qk_norm else None
            for name in "qk"
        )
        heads = build.stack.num_attention_heads
        spec = AttentionSpec(heads, build.angles, q_norm, k_norm, causal, window or NO_WINDOW)
        self.qkv = build.linear(
            [f"{layer}.self_attn.{name}_proj" for name in "qkv"],
            build.norm(f"{layer}.input_layernorm"),
        )
        self.attention = build.backend.attention(spec, build.cache, index)
        self.out = build.linear([f"{layer}.self_attn.o_proj"])
        self.gate_up = build.linear(
            [f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"],
            build.norm(f"{layer}.post_attention_layernorm"),
            gated=True,
        )
        self.down = build.linear([f"{layer}.mlp.down_proj"])

    def __call__(self, residual: Tensor, layout: Layout) -> None:
        """Update the residual stream [rows, hidden] in place."""
        self.out(self.attention(self.qkv(residual), layout), residual)
        self.down(self.gate_up(residual), residual)


class Embedding:
    """Rows stay as stored, and are converted when looked up."""

    def __init__(self, backend: Backend, table: Tensor) -> None:
        self._table = table.to(backend.device)
        self._dtype = backend.activation_dtype

    def __call__(self, tokens: Sequence[int]) -> Tensor:
        ids = torch.tensor(tokens, device=self._table.device)
        return self._table.index_select(0, ids).to(self._dtype)

"""Every operator in plain torch. Faster back ends subclass these, and are tested against them."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

from paceline_kernels import q8
from paceline_kernels.cache import KVCache
from paceline_kernels.layout import PAGE_SIZE, Layout
from paceline_kernels.noise import gumbel

NO_WINDOW = 2**30


@dataclass(frozen=True)
class Norm:
    """An RMS norm, with its weight in float32."""

    weight: Tensor
    eps: float


def rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return functional.rms_norm(x.float(), x.shape[-1:], norm.weight, norm.eps).to(x.dtype)


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """RoPE on [rows, heads, head_dim]; `angles` is [rows, 2, head_dim / 2], cosines then sines."""
    cos, sin = angles[:, None].unbind(2)
    a, b = x.chunk(2, dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)


class Linear(Protocol):
    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        """[rows, inputs] to [rows, outputs]. Given `add_to`, adds to it in place and returns it."""


@dataclass(frozen=True)
class _TorchLinear:
    weight: Tensor
    norm: Norm | None
    bias: Tensor | None
    gated: bool

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        out = functional.linear(rms_norm(x, self.norm), self.weight, self.bias)
        if self.gated:
            gate, up = out.chunk(2, dim=-1)
            out = functional.silu(gate) * up
        return out if add_to is None else add_to.add_(out)


@dataclass(frozen=True)
class AttentionSpec:
    """One layer's attention, from its projected rows to the input of its output projection.

    A row sees the cached positions and, if `causal`, itself and its ancestors, otherwise its whole
    segment. Of those it keeps the ones fewer than `window` positions away.
    """

    heads: int
    angles: Tensor
    """[positions, 2, head_dim / 2] in float32: RoPE's cosines and sines."""
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    causal: bool = True
    window: int = NO_WINDOW


class Attention:
    """Attention bound to one layer of a cache."""

    def __init__(self, spec: AttentionSpec, cache: KVCache, layer: int) -> None:
        self.spec = spec
        self.keys, self.values = cache.keys[layer], cache.values[layer]
        self.pages, self.kv_heads, _, self.head_dim = self.keys.shape

    def __call__(self, qkv: Tensor, layout: Layout) -> Tensor:
        """Cache the rows and attend. Overwrites `qkv`, [rows, (heads + 2 kv_heads) head_dim]."""
        width = self.spec.heads * self.head_dim
        self.store(qkv[:, width:], layout)
        queries = rms_norm(qkv[:, :width].unflatten(1, (-1, self.head_dim)), self.spec.q_norm)
        positions = layout.by_row()[0]
        return self.attend(rotate(queries, self.spec.angles[positions]), layout).flatten(1)

    def store(self, kv: Tensor, layout: Layout) -> None:
        """Cache rows that have no queries. Overwrites `kv`, [rows, 2 kv_heads head_dim]."""
        positions, slots, _, _ = layout.by_row()
        keys, values = kv.unflatten(1, (2, self.kv_heads, self.head_dim)).unbind(1)
        keys = rotate(rms_norm(keys, self.spec.k_norm), self.spec.angles[positions])
        page, row = slots // PAGE_SIZE, slots % PAGE_SIZE
        self.keys[page, :, row] = keys.to(self.keys.dtype)
        self.values[page, :, row] = values.to(self.values.dtype)

    def attend(self, queries: Tensor, layout: Layout) -> Tensor:
        """Rotated queries [rows, heads, head_dim], whose keys are cached, to the same shape."""
        positions, _, enters, exits = layout.by_row()
        tables = layout.by_segment()[2]
        out = torch.empty_like(queries)
        for index, segment in enumerate(layout.segments):
            rows = slice(*layout.row_starts[index : index + 2])
            earlier = torch.arange(segment.cached, device=queries.device)
            distances = positions[rows, None] - torch.cat([earlier, positions[rows]])
            visible = distances.abs() < self.spec.window
            if self.spec.causal:
                enter = enters[rows, None]
                visible[:, segment.cached :] &= (enters[rows] <= enter) & (enter < exits[rows])
            keys, values = (
                side[tables[index]]
                .transpose(0, 1)
                .flatten(1, 2)[:, : visible.shape[1]]
                .to(out.dtype)
                for side in (self.keys, self.values)
            )
            out[rows] = functional.scaled_dot_product_attention(
                queries[rows].transpose(0, 1), keys, values, visible, enable_gqa=True
            ).transpose(0, 1)
        return out


class Backend:
    """Makes the operators that models are built from, for one device and precision.

    `dtype` is what the cache and unquantised weights are rounded to. A GPU also computes in it;
    a CPU always computes in float32, since most lack 16-bit arithmetic.
    """

    name = "the torch reference"

    def __init__(self, device: torch.device, dtype: torch.dtype, quantized: bool = False) -> None:
        self.device = device
        self.dtype = dtype
        self.quantized = quantized
        self.activation_dtype = torch.float32 if device.type == "cpu" else dtype

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        precision = f"Q8_0 weights and a {dtype} cache" if self.quantized else dtype
        return f"{precision} on {self.device.type} with {self.name}"

    def activations(self, x: Tensor) -> Tensor:
        """A tensor as operators take it."""
        return x.to(self.device, self.activation_dtype).contiguous()

    def norm(self, weight: Tensor, eps: float) -> Norm:
        return Norm(weight.to(self.device, torch.float32).contiguous(), eps)

    def linear(
        self,
        weight: Tensor,
        norm: Norm | None = None,
        bias: Tensor | None = None,
        gated: bool = False,
    ) -> Linear:
        """`weight @ norm(x) + bias`. If `gated`: SiLU of its first half, times its second."""
        if self.quantized and q8.fits(weight):
            weight = q8.dequantize(*q8.quantize(weight))
        else:
            weight = weight.to(self.dtype)
        bias = None if bias is None else self.activations(bias)
        return _TorchLinear(self.activations(weight), norm, bias, gated)

    def cache(self, layers: int, pages: int, kv_heads: int, head_dim: int) -> KVCache:
        shape = (2, layers, pages, kv_heads, PAGE_SIZE, head_dim)
        return KVCache(*torch.empty(shape, dtype=self.dtype, device=self.device))

    def attention(self, spec: AttentionSpec, cache: KVCache, layer: int) -> Attention:
        return Attention(spec, cache, layer)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rms_norm(x, norm)

    def add_noise(
        self, logits: Tensor, key: int, scale: float, ids: Tensor | None = None
    ) -> Tensor:
        """One row of logits plus scaled Gumbel noise. Int32 `ids` name a reduced vocabulary."""
        ids = torch.arange(len(logits), device=logits.device) if ids is None else ids
        return logits.float() + scale * gumbel(key, ids)

    def argmax(self, logits: Tensor) -> int:
        """The first largest entry of one row."""
        return int(logits.argmax())

    def top_log_probs(self, logits: Tensor, k: int) -> tuple[list[int], list[float]]:
        """The `k` best entries of one row's log-softmax, best first."""
        best = logits.float().log_softmax(-1).topk(min(k, len(logits)))
        return best.indices.tolist(), best.values.tolist()

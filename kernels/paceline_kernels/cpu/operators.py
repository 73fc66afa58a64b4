"""Wrappers that check tensors and hand their addresses to the core."""

from array import array

import torch
from torch import Tensor

from paceline_kernels.cache import FP8, INT8, KVCache
from paceline_kernels.cpu import _core
from paceline_kernels.cpu.packing import FLOAT_FORMATS, Packed
from paceline_kernels.layout import PAGE_SIZE, Layout
from paceline_kernels.reference import (
    Activation,
    Attention,
    AttentionSpec,
    DeltaNet,
    DeltaSpec,
    ExpertBiases,
    Norm,
    Routing,
)

_GATES = {None: 0, "sigmoid": 1, "softplus": 2}
_ACTIVATIONS = {None: 0, "silu": 1, "gelu": 2, "clamped": 3}
_CACHE_FORMATS = {**FLOAT_FORMATS, INT8: -2, FP8: -3}


def address(x: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> int:
    if x.shape != shape or x.dtype is not dtype or not x.is_contiguous():
        raise ValueError(f"expected a contiguous {dtype} {shape}, got {x.dtype} {tuple(x.shape)}")
    return x.data_ptr()


def _optional(x: Tensor | None, *shape: int) -> int:
    return 0 if x is None else address(x, *shape)


def norm_arguments(norm: Norm | None, width: int) -> tuple[int, float]:
    return (0, 0.0) if norm is None else (address(norm.weight, width), norm.eps)


def _layout_arguments(layout: Layout) -> tuple[int, ...]:
    return layout.rows, layout.count, layout.packed.data_ptr()


def take_rows(isa: int, table: Packed, tokens: Tensor) -> Tensor:
    ((height, width),), rows = table.shapes, array("q", tokens.tolist())
    if rows and not 0 <= min(rows) <= max(rows) < height:
        raise IndexError("a token lies outside the embedding")
    out = torch.empty(len(rows), width, dtype=torch.float32)
    _core.take_rows(isa, table.address, width, len(rows), rows.buffer_info()[0], out.data_ptr())
    return out


class NativeLinear:
    def __init__(
        self,
        isa: int,
        weights: Packed,
        norm: Norm | None,
        bias: Tensor | None,
        gated: Activation | None,
        bits: int,
    ) -> None:
        (self._inputs,) = {inputs for _, inputs in weights.shapes}
        heights = [outputs for outputs, _ in weights.shapes]
        if gated and heights != heights[:1] * 2:
            raise ValueError("a gated matmul takes two matrices of one shape")
        self._isa, self._weights, self._norm, self._bias = isa, weights, norm, bias
        self._outputs, self._columns = heights[0] if gated else sum(heights), sum(heights)
        self._arguments = (
            *(weights.address, len(heights), self._inputs, _ACTIVATIONS[gated], bits),
            *(*norm_arguments(norm, self._inputs), _optional(bias, self._columns)),
        )

    def __call__(
        self, x: Tensor, add_to: Tensor | None = None, shifts: Tensor | None = None
    ) -> Tensor:
        rows = x.shape[0]
        if add_to is None:
            out = x.new_empty(rows, self._outputs)
            destination = out.data_ptr()
        else:
            out, destination = add_to, address(add_to, rows, self._outputs)
        source = address(x, rows, self._inputs)
        added = () if shifts is None else (address(shifts, rows, self._columns),)
        _core.linear(
            self._isa, source, destination, rows, add_to is not None, *self._arguments, *added
        )
        return out


class NativeExperts:
    def __init__(
        self,
        isa: int,
        routing: Routing,
        mlps: Packed,
        bits: int,
        activation: Activation,
        biases: ExpertBiases | None,
    ) -> None:
        self._isa, self._routing, self._mlps, self._biases = isa, routing, mlps, biases
        inner, self._width = mlps.shapes[0]
        gate_up_bias, down_bias = biases or (None, None)
        shared = len(mlps.shapes) > 3 * routing.experts
        self._arguments = (
            *(self._width, mlps.address, shared, bits, routing.experts, routing.chosen),
            *(routing.sigmoid, routing.normalize, routing.scale, routing.softcap),
            *(_optional(each, routing.experts) for each in (routing.bias, routing.expert_scales)),
            _ACTIVATIONS[activation],
            _optional(gate_up_bias, routing.experts, 2 * inner),
            _optional(down_bias, routing.experts, self._width),
        )

    def __call__(self, x: Tensor, logits: Tensor, add_to: Tensor) -> Tensor:
        rows, scores = x.shape[0], max(logits.shape[1], self._routing.experts)
        source, out = address(x, rows, self._width), address(add_to, rows, self._width)
        scored = address(logits, rows, scores)
        _core.experts(self._isa, source, scored, out, rows, scores, *self._arguments)
        return add_to


class NativeAttention(Attention):
    def __init__(self, isa: int, spec: AttentionSpec, cache: KVCache, layer: int) -> None:
        super().__init__(spec, cache, layer)
        dim, dtype = self.head_dim, self.keys.dtype
        scales = () if self.scales is None else (self.scales.mT,)
        self._isa = isa
        self._positions, half = len(spec.angles), min(spec.angles.shape[2], dim // 2)
        self._kv_width = 2 * self.stored_heads * dim
        qkv = spec.heads * dim + self._kv_width
        self._widths = (qkv + spec.heads, qkv + spec.heads * dim) if spec.gate else (qkv,)
        self._arguments = (
            *(address(spec.angles, self._positions, 2, half), 2 * half),
            *norm_arguments(spec.q_norm, dim),
            *norm_arguments(spec.k_norm, dim),
            address(self.keys.mT, self.pages, self.kv_heads, dim, PAGE_SIZE, dtype=dtype),
            address(self.values, self.pages, self.kv_heads, PAGE_SIZE, dim, dtype=dtype),
            *(_CACHE_FORMATS[dtype], self.kv_heads, dim),
            *(spec.causal, spec.anchored, spec.window, spec.ahead, _GATES[spec.gate]),
            *(*norm_arguments(spec.v_norm, dim), _optional(spec.sinks, spec.heads)),
            self.stored_heads,
            *(address(each, self.pages, self.kv_heads, 2, PAGE_SIZE) for each in scales),
        )

    def __call__(self, projected: Tensor, layout: Layout) -> Tensor:
        out = projected.new_empty(layout.rows, self.spec.heads * self.head_dim)
        width = self._widths[0 if projected.shape[1] == self._widths[0] else -1]
        self._run(projected, out.data_ptr(), width, self.spec.heads, layout)
        return out

    def store(self, kv: Tensor, layout: Layout) -> None:
        self._run(kv, 0, self._kv_width, 0, layout)

    def _run(self, projected: Tensor, out: int, width: int, heads: int, layout: Layout) -> None:
        if layout.last_position >= self._positions or layout.last_page >= self.pages:
            raise IndexError("a row lies outside the RoPE table or the cache")
        source, shape = address(projected, layout.rows, width), _layout_arguments(layout)
        _core.attention(self._isa, source, out, width, heads, *shape, *self._arguments)


class NativeDeltaNet(DeltaNet):
    def __init__(self, isa: int, spec: DeltaSpec, state_slots: int) -> None:
        super().__init__(spec, state_slots)
        heads, taps = spec.value_heads, len(spec.convolution)
        channels = 2 * spec.key_heads * spec.key_dim + heads * spec.value_dim
        self._isa, self._state_slots = isa, state_slots
        self._width = channels + heads * (spec.value_dim + 2)
        self._arguments = (
            *(self.states.data_ptr(), self.tails.data_ptr()),
            *(spec.key_heads, heads, spec.key_dim, spec.value_dim, taps, spec.tiled),
            address(spec.convolution, taps, channels),
            *(address(spec.decay, heads), address(spec.step_bias, heads)),
            *norm_arguments(spec.norm, spec.value_dim),
        )

    def __call__(self, projected: Tensor, layout: Layout) -> Tensor:
        if any(segment.state_slot >= self._state_slots for segment in layout.segments):
            raise IndexError("a segment has a state slot that does not exist")
        self.hold(layout, projected)
        out = projected.new_empty(layout.rows, self.spec.value_heads * self.spec.value_dim)
        source, shape = address(projected, layout.rows, self._width), _layout_arguments(layout)
        _core.delta_net(self._isa, source, out.data_ptr(), *shape, *self._arguments)
        return out

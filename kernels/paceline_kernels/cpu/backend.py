"""Wrappers that check tensors and hand their addresses to the core."""

from array import array

import torch
from torch import Tensor

from paceline_kernels import q8
from paceline_kernels.cache import KVCache
from paceline_kernels.cpu import _core
from paceline_kernels.cpu.packing import PANEL, Arena, pack
from paceline_kernels.layout import PAGE_SIZE, Layout
from paceline_kernels.reference import Attention, AttentionSpec, Backend, Linear, Norm

_FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, None: 3}


def _address(x: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> int:
    if x.shape != shape or x.dtype is not dtype or not x.is_contiguous():
        raise ValueError(f"expected a contiguous {dtype} {shape}, got {x.dtype} {tuple(x.shape)}")
    return x.data_ptr()


def _norm_arguments(norm: Norm | None, width: int) -> tuple[int, float]:
    return (0, 0.0) if norm is None else (_address(norm.weight, width), norm.eps)


class _NativeLinear:
    def __init__(
        self,
        backend: "NativeBackend",
        weight: Tensor,
        norm: Norm | None,
        bias: Tensor | None,
        gated: bool,
    ) -> None:
        if gated and bias is not None:
            raise ValueError("the core has no gated matmul with a bias")
        dtype = None if backend.quantized and q8.fits(weight) else backend.dtype
        self._isa = backend.isa
        self._outputs, self._inputs = len(weight) // (2 if gated else 1), weight.shape[1]
        self._weights = backend.arena.hold(pack(weight, dtype, gated))
        self._norm = norm
        self._bias = None if bias is None else backend.activations(bias)
        self._arguments = (
            *(self._weights.data_ptr(), _FORMATS[dtype], self._inputs, self._outputs, gated),
            *_norm_arguments(norm, self._inputs),
        )

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        rows = x.shape[0]
        if add_to is None:
            out = x.new_empty(rows, self._outputs)
            address = out.data_ptr()
        else:
            out, address = add_to, _address(add_to, rows, self._outputs)
        source = _address(x, rows, self._inputs)
        _core.linear(self._isa, source, address, rows, add_to is not None, *self._arguments)
        return out if self._bias is None else out.add_(self._bias)


class _NativeAttention(Attention):
    def __init__(self, isa: int, spec: AttentionSpec, cache: KVCache, layer: int) -> None:
        super().__init__(spec, cache, layer)
        dim, dtype = self.head_dim, self.keys.dtype
        self._isa = isa
        self._positions = len(spec.angles)
        self._arguments = (
            _address(spec.angles, self._positions, 2, dim // 2),
            *_norm_arguments(spec.q_norm, dim),
            *_norm_arguments(spec.k_norm, dim),
            _address(self.keys.mT, self.pages, self.kv_heads, dim, PAGE_SIZE, dtype=dtype),
            _address(self.values, self.pages, self.kv_heads, PAGE_SIZE, dim, dtype=dtype),
            *(_FORMATS[dtype], self.kv_heads, dim, spec.causal, spec.window),
        )

    def __call__(self, qkv: Tensor, layout: Layout) -> Tensor:
        out = qkv.new_empty(layout.rows, self.spec.heads * self.head_dim)
        self._run(qkv, out.data_ptr(), self.spec.heads, layout)
        return out

    def store(self, kv: Tensor, layout: Layout) -> None:
        self._run(kv, 0, 0, layout)

    def _run(self, qkv: Tensor, out: int, heads: int, layout: Layout) -> None:
        if layout.last_position >= self._positions or layout.last_page >= self.pages:
            raise IndexError("a row lies outside the RoPE table or the cache")
        source = _address(qkv, layout.rows, (heads + 2 * self.kv_heads) * self.head_dim)
        shape = (layout.rows, len(layout.segments), layout.table_width, layout.packed.data_ptr())
        _core.attention(self._isa, source, out, *shape, heads, *self._arguments)


class NativeBackend(Backend):
    """Runs on the fastest instruction set that this processor has, unless one is named."""

    def __init__(
        self, dtype: torch.dtype, quantized: bool, threads: int, instruction_set: str | None = None
    ) -> None:
        super().__init__(torch.device("cpu"), dtype, quantized)
        available = _core.instruction_sets()
        self.isa = available.index(instruction_set) if instruction_set else 0
        self.name = f"the native core ({available[self.isa]}, {threads} threads)"
        self.arena = Arena()
        _core.use_threads(threads)

    def linear(
        self,
        weight: Tensor,
        norm: Norm | None = None,
        bias: Tensor | None = None,
        gated: bool = False,
    ) -> Linear:
        return _NativeLinear(self, weight, norm, bias, gated)

    def cache(self, layers: int, pages: int, kv_heads: int, head_dim: int) -> KVCache:
        cache = super().cache(layers, pages, kv_heads, head_dim)
        return KVCache(cache.keys.view(cache.keys.mT.shape).mT, cache.values)

    def attention(self, spec: AttentionSpec, cache: KVCache, layer: int) -> Attention:
        if cache.keys.shape[-1] % PANEL:
            return super().attention(spec, cache, layer)
        return _NativeAttention(self.isa, spec, cache, layer)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        out, (rows, width) = torch.empty_like(x), x.shape
        source = _address(x, rows, width)
        _core.rms_norm(self.isa, source, out.data_ptr(), rows, width, *_norm_arguments(norm, width))
        return out

    def add_noise(
        self, logits: Tensor, key: int, scale: float, ids: Tensor | None = None
    ) -> Tensor:
        out, count = torch.empty_like(logits), logits.shape[0]
        named = 0 if ids is None else _address(ids, count, dtype=torch.int32)
        _core.add_noise(self.isa, _address(logits, count), out.data_ptr(), count, named, key, scale)
        return out

    def argmax(self, logits: Tensor) -> int:
        return int(logits.numpy().argmax())  # NumPy's is vectorised; torch's is not.

    def top_log_probs(self, logits: Tensor, k: int) -> tuple[list[int], list[float]]:
        count = logits.shape[0]
        k = min(k, count)
        indices, log_probs = array("i", [0]) * k, array("f", [0]) * k
        if k:
            outputs = indices.buffer_info()[0], log_probs.buffer_info()[0]
            _core.top_log_probs(self.isa, _address(logits, count), count, k, *outputs)
        return indices.tolist(), log_probs.tolist()

"""The back end that runs on the native core."""

from array import array
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from paceline_kernels.cache import KVCache
from paceline_kernels.cpu import _core
from paceline_kernels.cpu.operators import (
    NativeAttention,
    NativeDeltaNet,
    NativeExperts,
    NativeLinear,
    address,
    norm_arguments,
    take_rows,
)
from paceline_kernels.cpu.packing import PANEL, Arena, Packed
from paceline_kernels.formats import Matrix
from paceline_kernels.reference import (
    Activation,
    Attention,
    AttentionSpec,
    Backend,
    DeltaNet,
    DeltaSpec,
    Embedding,
    ExpertBiases,
    Experts,
    Linear,
    MlpWeights,
    Norm,
    Routing,
)


class NativeBackend(Backend):
    """Runs on the fastest instruction set that this processor has, unless one is named."""

    kernels = "native"

    def __init__(
        self,
        dtype: torch.dtype,
        quantized: bool,
        threads: int,
        instruction_set: str | None = None,
        kv_cache_dtype: str = "auto",
        activation_bits: int | None = None,
    ) -> None:
        """`activation_bits` are those of what quantised weights are multiplied by."""
        super().__init__(torch.device("cpu"), dtype, quantized, kv_cache_dtype)
        available = _core.instruction_sets()
        self.isa = available.index(instruction_set) if instruction_set else 0
        rounding = f", {activation_bits}-bit activations" if activation_bits else ""
        self.name = f"the native core ({available[self.isa]}, {threads} threads{rounding})"
        self._arena = Arena()
        self._bits = activation_bits or (32 if dtype == torch.float32 and not quantized else 16)
        _core.use_threads(threads)

    def tied(self, table: Matrix) -> tuple[Embedding, Linear]:
        packed = Packed(self._arena, [self.rounded(table)])
        head = NativeLinear(self.isa, packed, None, None, None, self._bits)
        return partial(take_rows, self.isa, packed), head

    def linear(
        self,
        weights: Sequence[Matrix],
        norm: Norm | None = None,
        bias: Tensor | None = None,
        gated: Activation | None = None,
    ) -> Linear:
        packed = Packed(self._arena, map(self.rounded, weights))
        bias = None if bias is None else self.activations(bias)
        return NativeLinear(self.isa, packed, norm, bias, gated, self._bits)

    def router(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        return NativeLinear(self.isa, Packed(self._arena, [weight.float()]), None, bias, None, 32)

    def experts(
        self,
        routing: Routing,
        stacked: MlpWeights,
        shared: MlpWeights | None,
        activation: Activation = "silu",
        biases: ExpertBiases | None = None,
    ) -> Experts:
        matrices = (matrix for mlp in (*stacked.unstack(), shared or ()) for matrix in mlp)
        packed = Packed(self._arena, map(self.rounded, matrices))
        return NativeExperts(self.isa, routing, packed, self._bits, activation, biases)

    def delta_net(self, spec: DeltaSpec, state_slots: int) -> DeltaNet:
        if spec.value_dim % PANEL:
            return super().delta_net(spec, state_slots)
        return NativeDeltaNet(self.isa, spec, state_slots)

    def cache(self, layers: int, pages: int, kv_heads: int, head_dim: int) -> KVCache:
        keys, values, *scales = super().cache(layers, pages, kv_heads, head_dim).tensors
        keys, *scales = (each.view(each.mT.shape).mT for each in (keys, *scales))
        return KVCache(keys, values, *scales)

    def attention(self, spec: AttentionSpec, cache: KVCache, layer: int) -> Attention:
        if cache.keys.shape[-1] % PANEL:
            return super().attention(spec, cache, layer)
        return NativeAttention(self.isa, spec, cache, layer)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        out, (rows, width) = torch.empty_like(x), x.shape
        source = address(x, rows, width)
        _core.rms_norm(self.isa, source, out.data_ptr(), rows, width, *norm_arguments(norm, width))
        return out

    def add_noise(
        self, logits: Tensor, key: int, scale: float, ids: Tensor | None = None
    ) -> Tensor:
        out, count = torch.empty_like(logits), logits.shape[0]
        named = 0 if ids is None else address(ids, count, dtype=torch.int32)
        _core.add_noise(self.isa, address(logits, count), out.data_ptr(), count, named, key, scale)
        return out

    def argmax(self, logits: Tensor) -> int:
        return int(logits.numpy().argmax())  # NumPy's is vectorised; torch's is not.

    def top_log_probs(self, logits: Tensor, k: int) -> tuple[list[int], list[float]]:
        count = logits.shape[0]
        k = min(k, count)
        indices, log_probs = array("i", [0]) * k, array("f", [0]) * k
        if k:
            outputs = indices.buffer_info()[0], log_probs.buffer_info()[0]
            _core.top_log_probs(self.isa, address(logits, count), count, k, *outputs)
        return indices.tolist(), log_probs.tolist()

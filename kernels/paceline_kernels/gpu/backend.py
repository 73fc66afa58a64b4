"""The back end that runs on Triton. None of its operators waits for the device."""

from collections.abc import Mapping, Sequence
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from paceline_kernels.cache import KVCache
from paceline_kernels.formats import FLOATS, Matrix, Planes, dense, format_of
from paceline_kernels.gpu import rows, sampling, verdict
from paceline_kernels.gpu.attention import TritonAttention
from paceline_kernels.gpu.blocks import expand
from paceline_kernels.gpu.delta import TritonDeltaNet
from paceline_kernels.gpu.experts import TritonExperts
from paceline_kernels.gpu.flash import FlashAttention
from paceline_kernels.gpu.matmul import TritonLinear
from paceline_kernels.layout import MAX_TREE_ROWS, PAGE_SIZE, Layout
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
    Factors,
    Linear,
    Lora,
    MlpWeights,
    Norm,
    Routing,
)
from paceline_kernels.reference.lora import StackedLora


class TritonBackend(Backend):
    """With `flash`, that module attends for chains, and with `flash_trees` for trees as well.

    If `deterministic`, a row's sums do not depend on its batch or on its place in a tree.
    """

    kernels = "triton"
    asynchronous = True

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        quantized: bool = False,
        flash: ModuleType | None = None,
        flash_trees: bool = False,
        deterministic: bool = False,
        kv_cache_dtype: str = "auto",
    ) -> None:
        super().__init__(device, dtype, quantized, kv_cache_dtype)
        self.activation_dtype = dtype  # In the interpreter too.
        self._flash, self._flash_trees = flash, flash_trees
        self._deterministic = deterministic
        self.name = "Triton"
        if flash:
            self.name += f", and {flash.__name__} for {'attention' if flash_trees else 'prompts'}"

    def embedding(self, table: Matrix) -> Embedding:
        table = table if self.keeps(format_of(table)) else dense(table)
        return partial(expand, self._planes(table), self.dtype)

    def tied(self, table: Matrix) -> tuple[Embedding, Linear]:
        planes = self._planes(self.rounded(table))
        head = TritonLinear([planes], None, None, None, self._deterministic)
        return partial(expand, planes, self.dtype), head

    def linear(
        self,
        weights: Sequence[Matrix],
        norm: Norm | None = None,
        bias: Tensor | None = None,
        gated: Activation | None = None,
    ) -> Linear:
        bias = None if bias is None else self.activations(bias)
        parts = [self._planes(self.rounded(weight)) for weight in weights]
        return TritonLinear(parts, norm, bias, gated, self._deterministic)

    def router(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        parts = [FLOATS.for_triton(self.floats(weight), self.device, torch.float32)]
        linear = TritonLinear(parts, None, bias, None, self._deterministic)
        return lambda x, add_to=None, shifts=None: linear(x.float(), add_to, shifts)

    def lora(self, factors: Mapping[int, Factors]) -> Lora:
        def linear(weight: Tensor) -> Linear:
            return TritonLinear([self._planes(weight)], None, None, None, self._deterministic)

        return StackedLora(factors, linear, self.device)

    def experts(
        self,
        routing: Routing,
        stacked: MlpWeights,
        shared: MlpWeights | None,
        activation: Activation = "silu",
        biases: ExpertBiases | None = None,
    ) -> Experts:
        mlp = self.mlp(shared, activation) if shared else None
        stacks = [self._planes(self.rounded(stack)) for stack in stacked]
        return TritonExperts(routing, stacks, mlp, self._deterministic, activation, biases)

    def delta_net(self, spec: DeltaSpec, state_slots: int) -> DeltaNet:
        return TritonDeltaNet(spec, state_slots)

    def cache(self, layers: int, pages: int, kv_heads: int, head_dim: int) -> KVCache:
        tensors = super().cache(layers, pages, kv_heads, head_dim).tensors
        by_slot = layers, pages, PAGE_SIZE, kv_heads
        return KVCache(*(x.zero_().view(*by_slot, x.shape[-1]).transpose(2, 3) for x in tensors))

    def attention(self, spec: AttentionSpec, cache: KVCache, layer: int) -> Attention:
        # FlashAttention 2 has neither sinks nor wider heads.
        if self._flash and spec.sinks is None and cache.keys.shape[-1] <= 256:
            return FlashAttention(spec, cache, layer, self._flash, self._flash_trees)
        return TritonAttention(spec, cache, layer, self._deterministic)

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return rows.rms_norm(x, norm)

    def add_noise_to_rows(self, logits: Tensor, noise: Tensor, ids: Tensor | None = None) -> Tensor:
        return sampling.add_noise(logits.contiguous(), noise.contiguous(), ids)

    def choose(
        self, logits: Tensor, rules: Tensor, scored: Tensor, tokens: Tensor, parents: Tensor
    ) -> Tensor:
        return sampling.choose(logits.contiguous(), rules, scored, tokens, parents)

    def walk(self, layout: Layout, tokens: Tensor, chosen: Tensor) -> Tensor:
        return verdict.walk(layout, tokens, chosen, MAX_TREE_ROWS)

    def compact(self, cache: KVCache, layout: Layout, leaves: Tensor) -> None:
        if len(cache.keys):
            verdict.compact(cache, layout, leaves)

    def _planes(self, matrix: Matrix) -> Planes:
        return format_of(matrix).for_triton(matrix, self.device, self.dtype)

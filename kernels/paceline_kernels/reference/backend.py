"""The back end that makes the reference operators."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from paceline_kernels.cache import EIGHT_BITS, KVCache
from paceline_kernels.formats import (
    FLOATS,
    Q8_0,
    Kernels,
    Matrix,
    WeightFormat,
    dense,
    format_of,
    order_of,
    to_q8,
)
from paceline_kernels.layout import PAGE_SIZE, Layout, slots_of
from paceline_kernels.noise import gumbel, unpack_noise
from paceline_kernels.reference.attention import Attention, AttentionSpec
from paceline_kernels.reference.delta import DeltaNet, DeltaSpec
from paceline_kernels.reference.experts import (
    ExpertBiases,
    Experts,
    MlpWeights,
    Routing,
    TorchExperts,
)
from paceline_kernels.reference.linear import (
    Activation,
    Embedding,
    Linear,
    Norm,
    TorchLinear,
    rms_norm,
)
from paceline_kernels.reference.lora import Factors, Lora
from paceline_kernels.reference.sampling import adjust, lowest_kept
from paceline_kernels.rules import read_record


class Backend:
    """Makes the operators that models are built from, for one device and precision.

    `dtype` is what unquantised weights are rounded to, and the cache unless `kv_cache_dtype` names
    one of `EIGHT_BITS`. A GPU also computes in it; a CPU always computes in float32, since most
    lack 16-bit arithmetic.
    """

    name = "the torch reference"
    kernels: Kernels | None = None
    """Which of a weight format's kernels it uses. With none, it holds every matrix dense."""
    asynchronous = False
    """Whether its operators read a layout on the device alone, and never wait for a result."""

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        quantized: bool = False,
        kv_cache_dtype: str = "auto",
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.quantized = quantized
        self.kv_cache_dtype = kv_cache_dtype
        self.cache_dtype = dtype if kv_cache_dtype == "auto" else EIGHT_BITS[kv_cache_dtype]
        self.activation_dtype = torch.float32 if device.type == "cpu" else dtype

    def __str__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        precision = f"Q8_0 weights and a {dtype} cache" if self.quantized else dtype
        if self.kv_cache_dtype != "auto":
            precision = (
                f"{'Q8_0' if self.quantized else dtype} weights and an {self.kv_cache_dtype} cache"
            )
        return f"{precision} on {self.device.type} with {self.name}"

    def activations(self, x: Tensor) -> Tensor:
        """A tensor as operators take it."""
        return x.to(self.device, self.activation_dtype).contiguous()

    def floats(self, x: Tensor) -> Tensor:
        """A small tensor that is never rounded."""
        return x.to(self.device, torch.float32, copy=True).contiguous()  # So no file stays mapped.

    def norm(self, weight: Tensor, eps: float) -> Norm:
        return Norm(self.floats(weight), eps)

    def keeps(self, stored: WeightFormat[Any]) -> bool:
        """Whether matrices of this format stay in it."""
        return self.kernels in stored.kernels

    def held_as(self, stored: WeightFormat[Any], inputs: int, looked_up: bool) -> WeightFormat[Any]:
        """The format that a matrix ends in, once `linear` or else `embedding` has taken it."""
        if self.keeps(stored):
            return stored
        return Q8_0 if self.kernels and not looked_up and self._quantizes(inputs) else FLOATS

    def rounded(self, weight: Matrix) -> Matrix:
        """A matrix at the precision that it runs in. The reference leaves what any kernel would."""
        stored = format_of(weight)
        kept = self.keeps(stored) and order_of(weight) is None  # See `in_stored_order`.
        if kept or (stored.kernels and not self.kernels):
            return weight
        if self._quantizes(weight.shape[-1]):
            return to_q8(dense(weight), self.device)
        return dense(weight).to(self.dtype)

    def _quantizes(self, inputs: int) -> bool:
        return self.quantized and inputs % Q8_0.block == 0

    def embedding(self, table: Matrix) -> Embedding:
        """Rows stay as stored, and are converted when looked up."""
        if not isinstance(table, Tensor):
            return lambda tokens: self.activations(dense(table[tokens.cpu()]))
        rows = table.to(self.device)
        return lambda tokens: rows.index_select(0, tokens).to(self.activation_dtype)

    def ties(self, stored: WeightFormat[Any], inputs: int) -> bool:
        """Whether one copy can be looked up and multiplied: not if only the head is quantised."""
        return self.keeps(stored) or not self._quantizes(inputs)

    def tied(self, table: Matrix) -> tuple[Embedding, Linear]:
        """`embedding` and `linear` of a table that this back end `ties`."""
        held = self.activations(dense(self.rounded(table)))
        return self.embedding(held), TorchLinear(held, None, None, None)

    def linear(
        self,
        weights: Sequence[Matrix],
        norm: Norm | None = None,
        bias: Tensor | None = None,
        gated: Activation | None = None,
    ) -> Linear:
        """`weight @ norm(x) + bias`, the outputs of the weights side by side.

        If `gated` there are two, a gate and the columns that it scales by that activation.
        """
        weight = torch.cat([self.activations(dense(self.rounded(part))) for part in weights])
        return TorchLinear(weight, norm, None if bias is None else self.activations(bias), gated)

    def router(self, weight: Tensor, bias: Tensor | None = None) -> Linear:
        """A matmul in float32 throughout, since rounding would change which experts are chosen."""
        return TorchLinear(self.floats(weight), None, bias, None)

    def lora(self, factors: Mapping[int, Factors]) -> Lora:
        """Adapters are never quantised."""
        return Lora(factors, self.router)

    def experts(
        self,
        routing: Routing,
        stacked: MlpWeights,
        shared: MlpWeights | None,
        activation: Activation = "silu",
        biases: ExpertBiases | None = None,
    ) -> Experts:
        """A shared expert has no biases."""
        mlps = [
            self.mlp(mlp, activation, *(each[index] for each in biases or ()))
            for index, mlp in enumerate(stacked.unstack())
        ]
        return TorchExperts(routing, [*mlps, self.mlp(shared, activation)] if shared else mlps)

    def mlp(
        self,
        weights: MlpWeights,
        activation: Activation,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
    ) -> tuple[Linear, Linear]:
        gate_up = self.linear(weights[:2], None, gate_up_bias, activation)
        return gate_up, self.linear([weights.down], None, down_bias)

    def delta_net(self, spec: DeltaSpec, state_slots: int) -> DeltaNet:
        return DeltaNet(spec, state_slots)

    def cache(self, layers: int, pages: int, kv_heads: int, head_dim: int) -> KVCache:
        heads, dtype = (layers, pages, kv_heads, PAGE_SIZE), self.cache_dtype
        keys, values = torch.empty(2, *heads, head_dim, dtype=dtype, device=self.device)
        scales = torch.empty(*heads, 2, device=self.device) if dtype.itemsize == 1 else None
        return KVCache(keys, values, scales)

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

    def add_noise_to_rows(self, logits: Tensor, noise: Tensor, ids: Tensor | None = None) -> Tensor:
        """`add_noise` for [rows, tokens], with each row's key and scale from `pack_noise`."""
        rows = zip(logits, unpack_noise(noise), strict=True)
        return torch.stack([self.add_noise(row, key, scale, ids) for row, (key, scale) in rows])

    def choose(
        self, logits: Tensor, rules: Tensor, scored: Tensor, tokens: Tensor, parents: Tensor
    ) -> Tensor:
        """The token after each of a batch's `scored` rows, from their logits and packed rules."""
        chosen = []
        for values, row in zip(logits, scored.tolist(), strict=True):
            key, rule, root, entries, mask = read_record(rules, row, len(values))
            path = []
            while rule.penalises and row > root:
                path.append(int(tokens[row]))
                row = root + int(parents[row])
            adjusted = adjust(values, rule, entries, path, mask)
            scores = self.add_noise(adjusted, key, rule.temperature)
            chosen.append(
                scores.where(adjusted >= lowest_kept(adjusted, rule), -torch.inf).argmax()
            )
        return torch.stack(chosen).int()

    def walk(self, layout: Layout, tokens: Tensor, chosen: Tensor) -> Tensor:
        """Each segment's last kept row, if `chosen` is the token that follows every row."""
        leaves = []
        for index, segment in enumerate(layout.segments):
            rows = layout.rows_of(index)
            leaves.append(segment.walk(tokens[rows].tolist(), chosen[rows].tolist().__getitem__))
        return chosen.new_tensor(leaves)

    def compact(self, cache: KVCache, layout: Layout, leaves: Tensor) -> None:
        """Move the keys and values on the path to each segment's leaf into its next slots."""
        sources: list[int] = []
        slots: list[int] = []
        for segment, leaf in zip(layout.segments, leaves.tolist(), strict=True):
            if not segment.settled and len(path := segment.path_to(leaf)) <= leaf:
                sources += slots_of(segment.pages, [segment.cached + node for node in path])
                slots += slots_of(segment.pages, range(segment.cached, segment.cached + len(path)))
        if sources:
            cache.move(sources, slots)

    def argmax(self, logits: Tensor) -> int:
        """The first largest entry of one row."""
        return int(logits.argmax())

    def top_log_probs(self, logits: Tensor, k: int) -> tuple[list[int], list[float]]:
        """The `k` best entries of one row's log-softmax, best first."""
        best = logits.float().log_softmax(-1).topk(min(k, len(logits)))
        return best.indices.tolist(), best.values.tolist()

"""Attention by vLLM's FlashAttention, which takes no tree mask.

Chains are one causal call. A tree is two parts: FlashAttention over the cached keys, which every
node sees whole, and our own kernel over the nodes themselves.
"""

import importlib
import inspect
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional

from paceline_kernels.cache import KVCache
from paceline_kernels.gpu.attention import TritonAttention
from paceline_kernels.gpu.merge import Gate, Parts, merge
from paceline_kernels.layout import PAGE_SIZE, Layout
from paceline_kernels.reference import NO_WINDOW, AttentionSpec

MODULES = ("vllm.vllm_flash_attn", "vllm_flash_attn")


def find_flash() -> ModuleType:
    """Raises ImportError, with each module's reason."""
    reasons = []
    for name in MODULES:
        try:
            return importlib.import_module(name)
        except Exception as error:  # A build for another torch fails in many ways.
            reasons.append(f"{name}: {error}")
    raise ImportError("; ".join(reasons))


class FlashAttention(TritonAttention):
    def __init__(
        self, spec: AttentionSpec, cache: KVCache, layer: int, flash: ModuleType, trees: bool
    ) -> None:
        """Without `trees`, it serves only batches that are known to hold nothing but chains."""
        super().__init__(spec, cache, layer)
        self._flash, self._trees = flash, trees
        self._paged = self.keys.transpose(1, 2), self.values.transpose(1, 2)
        # The stand-alone package takes neither, and gives log-sums only from another function.
        takes = inspect.signature(flash.flash_attn_varlen_func).parameters
        self._takes_lengths = "seqused_k" in takes
        on_hopper = "fa_version" in takes and flash.is_fa_version_supported(3)
        self._version = {"fa_version": 3} if on_hopper else {}

    def finish(self, queries: Tensor, gate: Gate, layout: Layout) -> Tensor:
        spec, windowed = self.spec, self.spec.window != NO_WINDOW
        if layout.chains_only and not (windowed and (spec.anchored or not spec.causal)):
            out = self._whole(queries, layout)
            if not gate.kind:
                return out
            parts = Parts(out[None], out.new_zeros(1, *out.shape[:2], dtype=torch.float32))
        elif (
            windowed or not self._trees
        ):  # Its window counts rows, where a tree's counts positions.
            return super().finish(queries, gate, layout)
        else:
            parts = Parts.empty(2, queries)
            self.launch(queries, gate, layout, 1, parts, out=None)
            parts.outputs[1], parts.log_sums[1] = self._cached_part(queries, layout)
        return merge(parts, gate, layout, torch.empty_like(queries))

    def _whole(self, queries: Tensor, layout: Layout) -> Tensor:
        segments, window = layout.by_segment, self.spec.window
        lengths = segments.cached + segments.starts.diff()
        options: dict[str, object] = {"causal": self.spec.causal}
        if window != NO_WINDOW:
            options["window_size"] = (window - 1, 0)
        if self._takes_lengths:
            options["seqused_k"] = lengths
        else:
            options["cu_seqlens_k"] = functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
        options["out"] = torch.zeros_like(queries)  # It writes nothing for padding rows.
        out: Tensor = self._flash.flash_attn_varlen_func(**self._varlen(queries, layout), **options)
        return out

    def _cached_part(self, queries: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        """A sequence with nothing cached gets the one key that FlashAttention needs, unweighted."""
        starts, cached = layout.by_segment.starts, layout.by_segment.cached
        row = torch.arange(layout.rows, dtype=torch.int32, device=queries.device)
        segment = torch.bucketize(row, starts[1:-1], right=True)
        empty, cached = cached[segment, None] == 0, cached.clamp(min=1)
        if self._takes_lengths:
            out, log_sums = self._flash.flash_attn_varlen_func(
                **self._varlen(queries, layout),
                seqused_k=cached,
                causal=False,
                return_softmax_lse=True,
            )
            return out, log_sums.T.masked_fill(empty, -torch.inf)
        batched = queries[(starts[:-1, None] + row[: layout.longest]).clamp(max=layout.rows - 1)]
        out, log_sums = self._flash.flash_attn_with_kvcache(
            *(batched, *self._paged),
            cache_seqlens=cached,
            block_table=layout.page_table,
            causal=False,
            return_softmax_lse=True,
        )
        offset = (row - starts[segment]).clamp(max=layout.longest - 1)
        return out[segment, offset], log_sums[segment, :, offset].masked_fill(empty, -torch.inf)

    def _varlen(self, queries: Tensor, layout: Layout) -> dict[str, object]:
        """By keyword, since the two modules order them differently."""
        return {
            "q": queries,
            "k": self._paged[0],
            "v": self._paged[1],
            "cu_seqlens_q": layout.by_segment.starts,
            "max_seqlen_q": layout.longest,
            "max_seqlen_k": layout.table_width * PAGE_SIZE,
            "block_table": layout.page_table,
            **self._version,
        }

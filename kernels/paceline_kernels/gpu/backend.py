"""The reference operators, with attention in Triton."""

import torch
from torch import Tensor

from paceline_kernels.cache import KVCache
from paceline_kernels.gpu.attention import tree_attention
from paceline_kernels.layout import Layout, Segment, chain
from paceline_kernels.reference import Attention, AttentionSpec, Backend


class _TritonAttention(Attention):
    def attend(self, queries: Tensor, layout: Layout) -> Tensor:
        spec = self.spec
        return tree_attention(
            queries.contiguous(), self.keys, self.values, layout, spec.causal, spec.window
        )


class TritonBackend(Backend):
    name = "Triton attention"

    def attention(self, spec: AttentionSpec, cache: KVCache, layer: int) -> Attention:
        return _TritonAttention(spec, cache, layer)

    def check(self, group: int, head_dim: int) -> None:
        """Raises unless the kernel matches the reference on a tree, a plain row and a prompt."""
        generator = torch.Generator().manual_seed(0)
        cache = self.cache(layers=1, pages=9, kv_heads=2, head_dim=head_dim)
        for side in (cache.keys, cache.values):
            side.copy_(torch.randn(side.shape, generator=generator))
        segments = [
            Segment([4, 0, 7, 2, 5], 70, [-1, 0, 0, 1, 2, 2, 4]),
            Segment([1], 3, chain(1)),
            Segment([8, 3, 6], 0, chain(37)),
        ]
        layout = Layout(segments, self.device)
        queries = torch.randn(layout.rows, 2 * group, head_dim, generator=generator).to(cache.keys)
        spec = AttentionSpec(2 * group, angles=torch.empty(0))
        torch.testing.assert_close(
            self.attention(spec, cache, 0).attend(queries, layout).float(),
            Attention(spec, cache, 0).attend(queries.float(), layout),
            atol=max(1e-4, 8 * torch.finfo(self.dtype).eps),
            rtol=0,
        )

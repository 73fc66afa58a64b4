"""The reference operators, with attention in Triton."""

import itertools

import torch
from torch import Tensor

from paceline_kernels.cache import KVCache
from paceline_kernels.gpu.attention import tree_attention
from paceline_kernels.layout import Layout, Segment, chain
from paceline_kernels.reference import Attention, AttentionSpec, Backend


class _TritonAttention(Attention):
    def attend(self, queries: Tensor, layout: Layout) -> Tensor:
        return tree_attention(queries.contiguous(), self.keys, self.values, layout, self.spec)


class TritonBackend(Backend):
    name = "Triton attention"

    def attention(self, spec: AttentionSpec, cache: KVCache, layer: int) -> Attention:
        return _TritonAttention(spec, cache, layer)

    def check(self, heads: int, kv_heads: int, head_dim: int) -> None:
        """Raises unless the kernel matches the reference, with both masks and both tile sizes.

        This also compiles every variant that such heads will need, so that no request waits.
        """
        generator = torch.Generator().manual_seed(0)
        cache = self.cache(1, 11, kv_heads, head_dim)
        for side in (cache.keys, cache.values):
            side.copy_(torch.randn(side.shape, generator=generator))
        rounds = [Segment([4, 0, 7, 2, 5], 70, [-1, 0, 0, 1, 2, 2, 4]), Segment([1], 3, chain(1))]
        prompt = Segment([8, 3, 6, 10, 9], 0, chain(67))
        for segments, causal in itertools.product([rounds, [*rounds, prompt]], [True, False]):
            layout = Layout(segments, self.device)
            queries = torch.randn(layout.rows, heads, head_dim, generator=generator).to(cache.keys)
            spec = AttentionSpec(heads, angles=torch.empty(0), causal=causal)
            torch.testing.assert_close(
                self.attention(spec, cache, 0).attend(queries, layout).float(),
                Attention(spec, cache, 0).attend(queries.float(), layout),
                atol=max(1e-4, 8 * torch.finfo(self.dtype).eps),
                rtol=0,
            )

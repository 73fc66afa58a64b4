"""A start-up check of attention, which shows whether Triton compiles and runs on this card."""

import torch

from paceline_kernels.layout import Layout, Segment, chain
from paceline_kernels.reference import AttentionSpec, Backend


def check_attention(backend: Backend, heads: int, kv_heads: int, head_dim: int) -> None:
    """Raises unless a prompt, a tree and a plain row match the reference."""
    generator, device = torch.Generator().manual_seed(0), backend.device
    turns = torch.randn(80, head_dim // 2, generator=generator)
    spec = AttentionSpec(heads, backend.floats(torch.stack([turns.cos(), turns.sin()], dim=1)))
    ours, reference = (
        each.attention(spec, each.cache(1, 5, kv_heads, head_dim), 0)
        for each in (backend, Backend(device, torch.float32, False, backend.kv_cache_dtype))
    )
    # In 8 bits, an element that lies on a rounding boundary may be stored one step apart.
    least = 1e-4 if backend.kv_cache_dtype == "auto" else 0.1
    for cached, parents in ((0, chain(70)), (70, [-1, 0, 0, 1, 2, 2, 4]), (70, [-1])):
        layout = Layout([Segment([4, 0, 3, 1, 2], cached, parents, settled=not cached)], device)
        shape = layout.rows, (heads + 2 * kv_heads) * head_dim
        projected = backend.activations(torch.randn(shape, generator=generator))
        torch.testing.assert_close(
            ours(projected.clone(), layout).float(),
            reference(projected.float(), layout),
            atol=max(least, 8 * torch.finfo(backend.dtype).eps),
            rtol=0,
        )

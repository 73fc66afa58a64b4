"""Attention inputs at awkward sizes, for every back end."""

import torch
from hypothesis import strategies

from paceline_kernels.layout import Layout, Segment, chain
from paceline_kernels.reference import NO_WINDOW, AttentionSpec

PAGES = 24
TREE = [-1, 0, 0, 1, 2, 1, 5, 0, 4]
# heads, kv_heads, head_dim, causal, window
SHAPES = [
    (9, 3, 64, True, NO_WINDOW),
    (4, 4, 16, True, NO_WINDOW),
    (8, 1, 128, False, NO_WINDOW),
    (4, 2, 48, True, 3),
    (4, 2, 32, False, 20),
]

trees = strategies.lists(strategies.floats(0, 1, exclude_max=True), max_size=24).map(
    lambda draws: [-1, *(int(draw * (row + 1)) for row, draw in enumerate(draws))]
)


def ancestors(parents, row):
    return [*ancestors(parents, parents[row]), row] if row >= 0 else []


def attend(backend, heads, kv_heads, head_dim, causal, window):
    """Fill three contexts, then run a tree, a plain row and a prompt chunk in one batch."""
    generator = torch.Generator().manual_seed(1)

    def random(*shape):
        return torch.randn(shape, generator=generator)

    turns = random(256, head_dim // 2)
    angles = torch.stack([turns.cos(), turns.sin()], dim=1).to(backend.device)
    norms = [backend.norm(1 + 0.1 * random(head_dim), 1e-6) for _ in "qk"]
    cache = backend.cache(2, PAGES, kv_heads, head_dim)
    cache.keys.fill_(torch.nan), cache.values.fill_(torch.nan)  # No unwritten slot may be read.
    attention = backend.attention(AttentionSpec(heads, angles, *norms, causal, window), cache, 1)

    pages = torch.randperm(PAGES, generator=generator).view(3, -1).tolist()
    before = [Segment(pages[0], 0, chain(63)), Segment(pages[1], 0, chain(16))]
    context = backend.activations(random(79, 2 * kv_heads * head_dim))
    attention.store(context, Layout(before, backend.device))
    batch = [
        Segment(pages[0], 63, TREE),
        Segment(pages[1], 16, [-1]),
        Segment(pages[2], 0, chain(37)),
    ]
    layout = Layout(batch, backend.device)
    qkv = backend.activations(random(layout.rows, (heads + 2 * kv_heads) * head_dim))
    return attention(qkv, layout).float().cpu()

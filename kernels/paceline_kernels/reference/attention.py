"""Attention over a paged cache, under a tree mask."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from paceline_kernels.cache import KVCache, decode, encode
from paceline_kernels.layout import PAGE_SIZE, Layout
from paceline_kernels.reference.linear import Norm, rms_norm

NO_WINDOW = 2**30


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """RoPE on the leading part of [rows, heads, head_dim] that `angles` [rows, 2, half] covers."""
    cos, sin = angles[:, None].unbind(2)
    half = angles.shape[-1]
    a, b, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(x.dtype)


@dataclass(frozen=True)
class AttentionSpec:
    """One layer's attention, from its projected rows to the input of its output projection.

    A row sees the cached positions and, if `causal`, itself and its ancestors, otherwise its whole
    segment. Of those it keeps the ones fewer than `window` positions behind it and fewer than
    `ahead` in front.
    """

    heads: int
    angles: Tensor
    """[positions, 2, rotated dimensions / 2] in float32: RoPE's cosines, then its sines."""
    q_norm: Norm | None = None
    k_norm: Norm | None = None
    causal: bool = True
    window: int = NO_WINDOW
    ahead: int = NO_WINDOW
    anchored: bool = False
    """Whether the window is instead the last `window` cached positions, for every row alike."""
    gate: Literal["sigmoid", "softplus"] | None = None
    """Multiplies the output by this function of a row's last columns: one a head, or a channel."""
    v_norm: Norm | None = None
    sinks: Tensor | None = None
    """[heads] in float32: the score of one more key, which every row sees and whose value is 0."""
    shares_kv: bool = False
    """Whether its rows have queries alone, since an earlier layer has cached them."""


class Attention:
    """Attention bound to one layer of a cache."""

    def __init__(self, spec: AttentionSpec, cache: KVCache, layer: int) -> None:
        self.spec = spec
        self.keys, self.values = cache.keys[layer], cache.values[layer]
        self.scales = None if cache.scales is None else cache.scales[layer]
        self.pages, self.kv_heads, _, self.head_dim = self.keys.shape
        self.stored_heads = 0 if spec.shares_kv else self.kv_heads

    def __call__(self, projected: Tensor, layout: Layout) -> Tensor:
        """Cache the rows and attend. Overwrites `projected`: queries, keys, values, any gates."""
        spec, dim = self.spec, self.head_dim
        ends = [spec.heads * dim, (spec.heads + 2 * self.stored_heads) * dim]
        queries, kv, gates = projected.tensor_split(ends, dim=1)
        if not spec.shares_kv:
            self.store(kv, layout)
        queries = rms_norm(queries.unflatten(1, (-1, dim)), spec.q_norm)
        out = self.attend(rotate(queries, spec.angles[layout.by_row.positions]), layout)
        if spec.gate:
            gates = gates.float().unflatten(1, (spec.heads, -1))
            out *= gates.sigmoid() if spec.gate == "sigmoid" else functional.softplus(gates)
        return out.flatten(1)

    def store(self, kv: Tensor, layout: Layout) -> None:
        """Cache rows that have no queries. Overwrites `kv`, [rows, 2 kv_heads head_dim]."""
        rows = layout.by_row
        keys, values = kv.unflatten(1, (2, self.kv_heads, self.head_dim)).unbind(1)
        keys = rotate(rms_norm(keys, self.spec.k_norm), self.spec.angles[rows.positions])
        page, row = rows.slots // PAGE_SIZE, rows.slots % PAGE_SIZE
        both = torch.stack([keys, rms_norm(values, self.spec.v_norm)], dim=2)
        if self.scales is not None:
            both, self.scales[page, :, row] = encode(both, self.keys.dtype)
        self.keys[page, :, row], self.values[page, :, row] = both.to(self.keys.dtype).unbind(2)

    def read(self, pages: Tensor) -> list[Tensor]:
        """Their keys and their values, each [kv_heads, slots, head_dim]."""
        sides = [self.keys[pages], self.values[pages]]
        if self.scales is not None:
            sides = list(map(decode, sides, self.scales[pages].unbind(-1)))
        return [side.transpose(0, 1).flatten(1, 2) for side in sides]

    def attend(self, queries: Tensor, layout: Layout) -> Tensor:
        """Rotated queries [rows, heads, head_dim], whose keys are cached, to the same shape."""
        spec, positions, out = self.spec, layout.by_row.positions, torch.empty_like(queries)
        for index, segment in enumerate(layout.segments):
            rows, first = layout.rows_of(index), max(0, segment.cached - spec.window)
            earlier = torch.arange(first, segment.cached, device=queries.device)
            behind = positions[rows, None] - torch.cat([earlier, positions[rows]])
            visible = ((behind < spec.window) | spec.anchored) & (-behind < spec.ahead)
            if spec.causal:
                visible[:, len(earlier) :] &= layout.ancestors(index)
            keys, values = (
                side[:, first : first + visible.shape[1]].to(out.dtype)
                for side in self.read(layout.page_table[index])
            )
            if spec.sinks is not None:
                keys, values = (functional.pad(side, (0, 0, 0, 1)) for side in (keys, values))
                sinks = spec.sinks[:, None, None].expand(-1, len(visible), 1)
                hidden = torch.where(visible, 0.0, -torch.inf).expand(spec.heads, -1, -1)
                visible = torch.cat([hidden, sinks], dim=-1).to(out.dtype)
            out[rows] = functional.scaled_dot_product_attention(
                queries[rows].transpose(0, 1), keys, values, visible, enable_gqa=True
            ).transpose(0, 1)
        return out

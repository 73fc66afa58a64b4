"""Gated DeltaNet over trees.

Each value head has a state S, [key_dim, value_dim]. With unit keys and a log decay g, a row takes
its parent's state to

    S' = exp(g) S      u = beta (v - S'^T k)      S = S' + k u^T      out = S^T q

This file solves for every row's u at once, so it never builds a state for a node.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from paceline_kernels.layout import Layout, chain
from paceline_kernels.reference.linear import Norm, rms_norm

_CHUNK_ROWS = 64  # The solve is quadratic, so a long prompt goes in pieces.


@dataclass(frozen=True)
class DeltaSpec:
    """All tensors are float32."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    tiled: bool
    """Whether value heads cycle through the key heads, as in GGUF, or come grouped by them."""
    convolution: Tensor
    """[taps, channels], over queries, keys and values. The last tap meets the row itself."""
    decay: Tensor
    """[value_heads]: g is `decay * softplus(a + step_bias)`."""
    step_bias: Tensor
    norm: Norm

    @property
    def channels(self) -> int:
        return self.convolution.shape[1]


class DeltaNet:
    """One layer, with a state and a convolution tail for each state slot.

    A settled segment changes them at once, and any other only at `commit`. A segment with nothing
    cached starts from zero, whatever its state slot holds.
    """

    def __init__(self, spec: DeltaSpec, state_slots: int) -> None:
        self.spec, empty = spec, spec.convolution.new_empty
        self.states = empty(state_slots, spec.value_heads, spec.key_dim, spec.value_dim)
        self.tails = empty(state_slots, len(spec.convolution) - 1, spec.channels)
        """The last rows from before the convolution."""
        self._held: list[Tensor] = []

    def __call__(self, projected: Tensor, layout: Layout) -> Tensor:
        """Rows of queries, keys, values, output gates, beta and a, to [rows, heads value_dim]."""
        spec, heads = self.spec, self.spec.value_heads
        widths = [spec.channels, heads * spec.value_dim, heads, heads]
        mixed, gates, beta, a = projected.float().split(widths, dim=1)
        beta, g = beta.sigmoid().T, (spec.decay * functional.softplus(a + spec.step_bias)).T
        self.hold(layout, projected)
        outputs = []
        for index, segment in enumerate(layout.segments):
            rows, state_slot = layout.rows_of(index), segment.state_slot
            state, tail = (
                held[state_slot] if segment.cached else torch.zeros_like(held[state_slot])
                for held in (self.states, self.tails)
            )
            history = torch.cat([tail, mixed[rows]])
            inputs = (
                *self._convolve(history, layout.by_row.parents[rows]),
                beta[:, rows],
                g[:, rows],
            )
            ancestors = layout.ancestors(index)
            size = _CHUNK_ROWS if segment.settled else len(ancestors)
            for first in range(0, len(ancestors), size):
                piece = slice(first, first + size)
                out, state = _solve(state, ancestors[piece, piece], *(x[:, piece] for x in inputs))
                outputs.append(out.transpose(0, 1))
            if segment.settled:
                self.states[state_slot], self.tails[state_slot] = state, history[len(ancestors) :]
        normed = rms_norm(torch.cat(outputs), spec.norm).flatten(1)
        return (normed * functional.silu(gates)).to(projected.dtype)

    def commit(self, layout: Layout, leaves: Tensor) -> None:
        """After a call: move each unsettled segment's state on, along the path to its leaf."""
        rows, chains = [], []
        for segment, first, leaf in zip(
            layout.segments, layout.row_starts, leaves.tolist(), strict=False
        ):
            if not segment.settled:
                path = segment.path_to(leaf)
                rows += [first + node for node in path]
                chains.append(replace(segment, parents=chain(len(path)), settled=True))
        self(self._held[0][rows], Layout(chains, leaves.device))

    @classmethod
    def commit_all(cls, layers: Sequence[Self], layout: Layout, leaves: Tensor) -> None:
        """`commit` in layers of the same sizes, which a back end may take together."""
        for layer in layers:
            layer.commit(layout, leaves)

    def hold(self, layout: Layout, *by_row: Tensor) -> None:
        """Keep what `commit` will need, without the rows of any prompts that follow the trees."""
        rows = layout.unsettled_rows
        self._held = [x if rows == layout.rows else x[:rows].clone() for x in by_row if rows]

    def _convolve(self, history: Tensor, parents: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values [value_heads, rows, dim], each row over its own ancestors."""
        spec, tail = self.spec, len(history) - len(parents)
        indices = torch.arange(len(history), device=history.device)
        above = torch.cat([indices[:tail] - 1, parents + tail])
        total, rows = torch.zeros_like(history[tail:]), indices[tail:]
        for weights in spec.convolution.flip(0):
            total += weights * history[rows]
            rows = above[rows]
        keys_end = 2 * spec.key_heads * spec.key_dim
        qk, values = functional.silu(total).tensor_split([keys_end], dim=1)
        qk = qk.unflatten(1, (2, spec.key_heads, spec.key_dim))
        qk = qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        heads = torch.arange(spec.value_heads, device=history.device)
        paired = heads % spec.key_heads if spec.tiled else heads * spec.key_heads // len(heads)
        queries, keys = qk[:, :, paired].permute(1, 2, 0, 3)
        values = values.unflatten(1, (spec.value_heads, -1)).transpose(0, 1)
        return queries * spec.key_dim**-0.5, keys, values


def _solve(
    state: Tensor, ancestors: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor
) -> tuple[Tensor, Tensor]:
    """Every row's output [heads, rows, value_dim], and the state after the last row."""
    # Differences of these sums are small beside the sums themselves, hence float64.
    total = g.double() @ ancestors.T.double()
    fade = (total[:, :, None] - total[:, None]).where(ancestors, -torch.inf).exp().float()
    from_start, beta = total.exp().float()[..., None], beta[..., None]
    updates = torch.linalg.solve_triangular(
        beta * fade * (k @ k.mT),
        beta * (v - from_start * k @ state),
        upper=False,
        unitriangular=True,
    )
    out = from_start * q @ state + (fade * (q @ k.mT)) @ updates
    return out, from_start[:, -1:] * state + (fade[:, -1, :, None] * k).mT @ updates

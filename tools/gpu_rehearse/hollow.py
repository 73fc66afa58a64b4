"""A back end with no weights, whose steps give plausible tokens and scores at almost no cost.

The text depends on the position alone. So a row needs to carry only its position, and whether it
is a drafter's, for the head to look its logits up.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from paceline_kernels.cache import KVCache
from paceline_kernels.formats import Matrix
from paceline_kernels.layout import Layout
from paceline_kernels.reference import Activation, AttentionSpec, Backend, Embedding, Linear, Norm
from tools.gpu_rehearse.card import LAUNCH_SECONDS, Card

VOCAB_SIZE = 1024
_PERIOD = 256  # Whole numbers up to this are exact in bfloat16.
# Roughly what an H100 sustains. They decide how much of the host's time a kernel hides.
_BYTES_PER_SECOND, _OPERATIONS_PER_SECOND = 2.6e12, 6e14


def _logits() -> Tensor:
    """[whose, position, token]. The drafter's best guess is right about four times in five."""
    generator = torch.Generator().manual_seed(0)
    sharpness = 1.5 + 4 * torch.rand(_PERIOD, 1, generator=generator)
    ranks = torch.rand(_PERIOD, VOCAB_SIZE, generator=generator).argsort(1)
    drafted = -sharpness * ranks.log1p()
    text = drafted.softmax(1).multinomial(1, generator=generator)
    chosen = torch.full_like(drafted, -20).scatter(1, text, 0).roll(-1, 0)
    return torch.stack([chosen, drafted]).bfloat16()


class HollowBackend(Backend):
    asynchronous = True

    def __init__(self, card: Card) -> None:
        super().__init__(card.device, torch.bfloat16)
        self._clock, self._logits = card.clock, _logits().to(card.device)

    def embedding(self, table: Matrix) -> Embedding:
        def look_up(tokens: Tensor) -> Tensor:
            return torch.empty(len(tokens), table.shape[1], dtype=self.dtype, device=self.device)

        return self._kernel(look_up)  # type: ignore[no-any-return]

    def tied(self, table: Matrix) -> tuple[Embedding, Linear]:
        return self.embedding(table), self.linear([table])

    def linear(
        self,
        weights: Sequence[Matrix],
        norm: Norm | None = None,
        bias: Tensor | None = None,
        gated: Activation | None = None,
    ) -> Linear:
        size, is_head = (
            sum(math.prod(part.shape) for part in weights),
            len(weights[0]) == VOCAB_SIZE,
        )
        is_head &= len(weights) == 1

        def multiply(
            x: Tensor, add_to: Tensor | None = None, shifts: Tensor | None = None
        ) -> Tensor:
            with torch._C.DisableTorchFunction():
                rows = len(x)
            self._clock.enqueue(
                2 * size * max(1 / _BYTES_PER_SECOND, rows / _OPERATIONS_PER_SECOND)
            )
            if is_head:
                return self._logits[x[:, 0].long(), x[:, 1].long()]
            if add_to is None or add_to is x:
                return x
            add_to[:, :2] = x[:, :2]
            return add_to

        return self._kernel(multiply)  # type: ignore[no-any-return]

    def cache(self, layers: int, pages: int, kv_heads: int, head_dim: int) -> KVCache:
        return super().cache(layers, pages, 0, 0)

    def attention(self, spec: AttentionSpec, cache: KVCache, layer: int) -> Any:
        def attend(projected: Tensor, layout: Layout) -> Tensor:
            if layer:
                return projected
            places = layout.by_row.positions % _PERIOD
            return torch.stack([torch.full_like(places, not spec.causal), places], dim=1)

        attention = self._kernel(attend)
        attention.store = self._kernel(lambda *_: None)
        return attention

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        return x

    def add_noise_to_rows(self, logits: Tensor, noise: Tensor, ids: Tensor | None = None) -> Tensor:
        return logits.float()

    def choose(self, logits: Tensor, *_: Any) -> Tensor:
        return logits.argmax(1).int()

    def walk(self, layout: Layout, tokens: Tensor, chosen: Tensor) -> Tensor:
        with self._clock.launch(LAUNCH_SECONDS):
            starts, settled = layout.by_segment.starts.tolist(), layout.by_segment.settled.tolist()
            parents, held, wanted = (x.tolist() for x in (layout.by_row.parents, tokens, chosen))
            leaves = []
            for start, end, whole in zip(starts, starts[1:], settled, strict=False):
                leaf = end - start - 1 if whole else 0
                for row in range(start + 1, end):  # Parents come before their children.
                    if parents[row] == leaf and held[row] == wanted[start + leaf]:
                        leaf = row - start
                leaves.append(leaf)
            return torch.tensor(leaves, dtype=torch.int32, device=self.device)

    def compact(self, cache: KVCache, layout: Layout, leaves: Tensor) -> None:
        pass

    def _kernel(self, work: Callable[..., Any]) -> Any:
        def launch(*arguments: Any) -> Any:
            with nullcontext() if self._clock.held else self._clock.launch(LAUNCH_SECONDS):
                return work(*arguments)

        return launch

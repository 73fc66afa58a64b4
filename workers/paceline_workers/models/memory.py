"""What a target remembers of each sequence, and how large that is.

Full attention keeps every position, in pages. All else has a fixed size, and belongs to the
sequence's *state slot*: each recurrent layer's state, and for the sliding layers a ring of pages,
in which new positions overwrite those that have left the window.
"""

from dataclasses import dataclass

from paceline_kernels.cache import head_bytes
from paceline_kernels.layout import PAGE_SIZE, pages_for
from paceline_workers.checkpoints.stack import Attention, DeltaNet, Stack
from paceline_workers.requests import MAX_BUDGET


@dataclass(frozen=True)
class MemoryPlan:
    stack: Stack
    positions: int
    """The most tokens in a sequence."""

    def slides(self, layer: Attention) -> bool:
        """Whether a ring would be shorter than the sequence."""
        return layer.sliding_window is not None and layer.sliding_window < self.positions

    @property
    def max_rows(self) -> int:
        """The most that one sequence may add in a step, since a ring must hold them too."""
        return max(self._window or self.positions, MAX_BUDGET + 1)

    @property
    def max_drafts(self) -> int:
        """In one step. Each needs a vocabulary's logits, and megabytes more in recurrent layers."""
        return 1024 if len(self.stack.attentions) == len(self.stack.layers) else MAX_BUDGET + 1

    @property
    def ring_pages(self) -> int:
        slots = min(self._window + self.max_rows + PAGE_SIZE, self.positions + MAX_BUDGET)
        return pages_for(slots) if self._window else 0

    def layers(self, sliding: bool) -> list[Attention]:
        """Those with keys and values of their own."""
        owners = (layer for layer in self.stack.attentions if layer.kv_from is None)
        return [layer for layer in owners if self.slides(layer) == sliding]

    def page_bytes(self, itemsize: int, sliding: bool = False) -> int:
        """`itemsize` is that of the cache's elements."""
        heads = ((each.num_key_value_heads, each.head_dim) for each in self.layers(sliding))
        return 2 * PAGE_SIZE * sum(count * head_bytes(dim, itemsize) for count, dim in heads)

    def state_slot_bytes(self, itemsize: int) -> int:
        floats = sum(
            mixer.linear_key_head_dim * mixer.value_width
            + (mixer.linear_conv_kernel_dim - 1) * mixer.channels
            for layer in self.stack.layers
            if isinstance(mixer := layer.mixer, DeltaNet)
        )
        return 4 * floats + self.ring_pages * self.page_bytes(itemsize, sliding=True)

    @property
    def _window(self) -> int:
        return max((layer.sliding_window or 0 for layer in self.layers(sliding=True)), default=0)

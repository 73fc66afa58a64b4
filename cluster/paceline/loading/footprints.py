"""What an engine takes besides its cache: its weights, and the intermediates of its steps."""

import math
from collections.abc import Collection

from paceline.config import Settings
from paceline.loading import sizing
from paceline_kernels.formats import Q8_0
from paceline_kernels.layout import pages_for
from paceline_kernels.reference import Backend
from paceline_workers.checkpoints.drafters import BlockConfig, DrafterCheckpoint
from paceline_workers.checkpoints.stack import DeltaNet, Stack
from paceline_workers.checkpoints.targets import TargetCheckpoint
from paceline_workers.models.memory import MemoryPlan

_BUFFER_BYTES = 64 * 2**20  # The inputs and outputs that both engines' graphs share.
_SPLIT_BYTES = 8 * 4  # Deterministic attention has eight parts in float32, even for a prompt.
_MOST_BLOCKS = 256  # No more requests than this draft in one step.


def chunk_rows(settings: Settings, backend: Backend) -> int:
    return settings.max_num_batched_tokens or (2048 if sizing.on_gpu(backend) else 192)


class TargetFootprint:
    def __init__(
        self,
        settings: Settings,
        checkpoint: TargetCheckpoint,
        backend: Backend,
        taps: int,
        projection: DrafterCheckpoint | None,
    ) -> None:
        self.stack, self.itemsize = checkpoint.config.stack, backend.dtype.itemsize
        self.cache_itemsize = backend.cache_dtype.itemsize
        self.weights = sizing.target_bytes(checkpoint, backend)
        self._tap_bytes = self.feature_bytes = taps * self.stack.hidden_size * self.itemsize
        """Of one position, as the host keeps them."""
        self._projection = 0
        if projection:
            self._projection = sizing.own_bytes(projection.weights, backend)
            width, quantized = projection.config.stack.hidden_size, settings.link_features == "q8_0"
            self.feature_bytes = Q8_0.row_bytes(width) if quantized else width * self.itemsize
        self._vocab_size, self._chunk = checkpoint.config.vocab_size, chunk_rows(settings, backend)
        self._graphs = not settings.enforce_eager
        widest = max(each.num_attention_heads * each.head_dim for each in self.stack.attentions)
        self._split_bytes = _SPLIT_BYTES * widest if settings.deterministic else 0
        self._adapters = sizing.adapter_bytes(checkpoint, backend)
        # What they add to the widest matmul, which is a gate and the columns beside it.
        adapted = (b.shape[0] for each in checkpoint.adapters.values() for _, b in each.values())
        self._shift_bytes = 2 * self.itemsize * max(adapted, default=0)

    def needs(self, graph_rows: int, state_slots: int) -> dict[str, int]:
        """Graphs share one pool of memory, apart from that of other steps."""
        result_bytes = self._tap_bytes + self.stack.hidden_size * self.itemsize

        def step(rows: int, held_rows: int) -> int:
            logits = graph_rows * self._vocab_size
            own = _step_bytes(self.stack, self.itemsize, rows, logits, held_rows)
            return own + rows * (2 * result_bytes + self._split_bytes + self._shift_bytes)

        tree_rows = MemoryPlan(self.stack, positions=0).max_drafts + state_slots
        needs = {"weights": self.weights, "a step": step(self._chunk + tree_rows, tree_rows)}
        if self._adapters:
            needs["adapters"] = self._adapters
        if self._projection:
            needs["the drafter's projection"] = self._projection
        if self._graphs:
            needs["graphs"] = step(graph_rows, graph_rows) + _BUFFER_BYTES
        return needs


class DrafterFootprint:
    def __init__(
        self,
        settings: Settings,
        checkpoint: DrafterCheckpoint,
        target: TargetCheckpoint,
        backend: Backend,
        lent: Collection[str] = (),
    ) -> None:
        self._config, weights = checkpoint.config, checkpoint.weights
        self.stack, self._itemsize = self._config.stack, backend.dtype.itemsize
        self.weights = sizing.drafter_bytes(checkpoint, target, backend, lent)
        memory = MemoryPlan(self.stack, positions=0)
        self.page_bytes = memory.page_bytes(backend.cache_dtype.itemsize)
        self._states = self._config.state_slots * memory.state_slot_bytes(self._itemsize)
        if self._config.taps and not isinstance(self._config, BlockConfig):
            # Outside its graphs, it joins and projects the features of a whole chunk of a prompt.
            features = len(self._config.taps) * target.config.stack.hidden_size
            row_bytes = (features + self.stack.hidden_size) * self._itemsize
            self._states += 2 * chunk_rows(settings, backend) * row_bytes
        blocks = min(settings.max_num_seqs, _MOST_BLOCKS)
        self.block_pages = blocks * pages_for(self._config.scratch_rows)
        """For the drafts after each request's context. They count as part of its step."""
        self._drafted = weights.size("d2t", 0) if "d2t" in weights else target.config.vocab_size

    def needs(self, graph_rows: int) -> dict[str, int]:
        config = self._config
        corrects = isinstance(config, BlockConfig) and config.head
        rows, copies = max(graph_rows, config.scratch_rows), 3 if corrects else 2
        step = _step_bytes(self.stack, self._itemsize, rows, rows * self._drafted, copies=copies)
        return {
            "the drafter's weights": self.weights,
            "the drafter's step": step + self._states + self.block_pages * self.page_bytes,
        }


def _step_bytes(
    stack: Stack, itemsize: int, rows: int, logits: int, held_rows: int = 0, copies: int = 2
) -> int:
    """An estimate from above of a step's intermediates.

    It has so many `logits` at once, with `copies` in float32. `held_rows` await a commit.
    """
    shapes = stack.shapes()
    matrices = [shape for name, shape in shapes.items() if "experts" not in name and shape[1:]]
    widest, largest = max(shape[0] for shape in matrices), max(map(math.prod, matrices))
    held = sum(  # A row's projections, and its keys and updates in float32.
        (itemsize + 2) * (mixer.channels + mixer.value_width)
        for layer in stack.layers
        if isinstance(mixer := layer.mixer, DeltaNet)
    )
    layer = (4 + 2 * itemsize) * rows * widest + 2 * itemsize * largest
    return max((itemsize + 4 * copies) * logits, layer) + held * held_rows

"""Each cached position's features, kept so that any drafter can be brought up to date."""

import torch
from torch import Tensor

from paceline_kernels.layout import PAGE_SIZE, slots_of
from paceline_workers.link.messages import FeatureType
from paceline_workers.target.sequence import Sequence


class FeatureStore:
    """Lies in host memory, slot for slot beside the KV cache, so it is freed with the pages."""

    def __init__(self, pages: int, width: int, model_dtype: torch.dtype) -> None:
        # Not float16, which a residual stream can overflow.
        self.type: FeatureType = "float32" if model_dtype == torch.float32 else "bfloat16"
        dtype = getattr(torch, self.type)
        self._rows = torch.empty(pages * PAGE_SIZE, width, dtype=dtype)
        self.row_bytes = width * dtype.itemsize

    def write(self, slots: list[int], features: Tensor) -> None:
        self._rows.index_copy_(0, torch.tensor(slots), features.to(self._rows))

    def read(self, sequence: Sequence, begin: int, end: int) -> Tensor:
        slots = slots_of(sequence.pages, range(begin, end))
        return self._rows.index_select(0, torch.tensor(slots, dtype=torch.int64))

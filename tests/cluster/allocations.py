"""Counting the memory that tensors on the meta device would take on a card."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.live = self.peak = 0
        self._seen = weakref.WeakSet()

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        older = filter(torch.is_tensor, tree_leaves((arguments, options)))
        self._seen.update(tensor.untyped_storage() for tensor in older)
        results = function(*arguments, **options or {})
        for tensor in filter(torch.is_tensor, tree_leaves(results)):
            if tensor.is_meta and (storage := tensor.untyped_storage()) not in self._seen:
                self._seen.add(storage)
                self._count(storage.nbytes())
                weakref.finalize(storage, self._count, -storage.nbytes())
        return results

    def _count(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)

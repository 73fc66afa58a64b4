"""Without a GPU, graphs are recorded and replayed here, with the restrictions that CUDA's have."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from paceline_kernels.graphs import Graphs

# These wait for the device, or copy from the host.
FORBIDDEN = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "_unique2", "lift_fresh"}


class Recording(TorchDispatchMode):
    """A replay runs the same operations on the same memory, and none of the Python between."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        name = function.overloadpacket.__name__
        assert name not in FORBIDDEN, f"a CUDA graph cannot hold {function}"
        results = function(*arguments, **options or {})
        self.calls.append((function, arguments, options or {}, results))
        return results

    @torch.inference_mode()
    def replay(self):
        for function, arguments, options, results in self.calls:
            fresh = function(*arguments, **options)
            for old, new in zip(tree_leaves(results), tree_leaves(fresh), strict=False):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@pytest.fixture(autouse=True)
def recorded_graphs(monkeypatch):
    if torch.cuda.is_available():
        return
    from triton.runtime.interpreter import InterpretedFunction

    def capture(_, step):
        recording = Recording()

        def note_launch(*arguments, **options):
            recording.calls.append((launch, arguments, options, ()))
            with _disable_current_modes():
                launch(*arguments, **options)

        with monkeypatch.context() as patch, recording:
            patch.setattr(InterpretedFunction, "run", note_launch)
            outputs = step()
        return lambda: (recording.replay(), outputs)[1]

    launch = InterpretedFunction.run
    monkeypatch.setattr(Graphs, "_capture", capture)

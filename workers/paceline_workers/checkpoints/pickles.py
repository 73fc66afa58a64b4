"""Tensors in PyTorch's own files. Only data is unpickled, never code."""

import pickle
from pathlib import Path
from zipfile import is_zipfile

from paceline_workers.checkpoints.files import refuse_lfs_pointer
from paceline_workers.checkpoints.weights import Stored, held
from paceline_workers.errors import PacelineError

PICKLED = "pytorch_model.bin"


def list_pickled(path: Path) -> dict[str, Stored]:
    import torch

    refuse_lfs_pointer(path)
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=is_zipfile(path))
        content = content.get("state_dict", content)
        return held({name: each for name, each in content.items() if torch.is_tensor(each)})
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, AttributeError, LookupError):
        raise PacelineError(
            f"{path} is not a whole PyTorch file of named tensors. Save them as safetensors"
        ) from None

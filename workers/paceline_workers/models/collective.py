"""The sums and gathers between the ranks of one target: NCCL on GPUs, gloo on CPUs."""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed

_TIMEOUT = timedelta(minutes=5)


class Collective:
    """A group of its own, not torch's global one. The ranks meet in a file and talk on loopback."""

    def __init__(self, rank: int, size: int, folder: Path, device: torch.device) -> None:
        self.rank, self.size = rank, size
        groups: Any = distributed  # Which of its classes exist depends on the build.
        store = groups.FileStore(str(folder / "store"), size)
        if device.type == "cuda":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")  # It polls the store for ever.
            self._group = groups.ProcessGroupNCCL(store, rank, size, _TIMEOUT)
        else:
            options = groups.ProcessGroupGloo._Options()
            options._devices = [groups.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
            options._timeout = _TIMEOUT
            self._group = groups.ProcessGroupGloo(store, rank, size, options)

    def sum(self, x: Tensor) -> Tensor:
        """In place."""
        self._group.allreduce([x]).wait()
        return x

    def side_by_side(self, x: Tensor) -> Tensor:
        """Each rank's [rows, columns], joined along the columns."""
        parts = [torch.empty_like(x) for _ in range(self.size)]
        self._group.allgather([parts], [x]).wait()
        return torch.cat(parts, dim=1)

"""The sums and gathers between the ranks of one target: NCCL on GPUs, gloo on CPUs."""

import os
from datetime import timedelta
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed

_TIMEOUT = timedelta(minutes=5)


class Collective:
    """A group of its own, not torch's global one. The ranks meet in a file and talk on loopback."""

    def __init__(
        self, rank: int, size: int, folder: Path, device: torch.device, deterministic: bool = False
    ) -> None:
        self.rank, self.size = rank, size
        # An all-reduce orders its terms by their place in the tensor. Two terms have no order.
        self._in_order = deterministic and size > 2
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
        if self._in_order:
            return x.copy_(reduce(Tensor.add_, self._gather(x)))
        self._group.allreduce([x]).wait()
        return x

    def side_by_side(self, x: Tensor) -> Tensor:
        """Each rank's [rows, columns], joined along the columns."""
        return torch.cat(self._gather(x), dim=1)

    def _gather(self, x: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(x) for _ in range(self.size)]
        self._group.allgather([parts], [x]).wait()
        return parts

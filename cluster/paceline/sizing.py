"""How much memory an engine's weights and steps take, and how the rest is shared out."""

import math
from pathlib import Path
from typing import NamedTuple

import gguf
import psutil
import torch

from paceline.config import Settings
from paceline_kernels.layout import PAGE_SIZE, pages_for
from paceline_kernels.quantized import KERNEL_TYPES
from paceline_kernels.reference import Backend
from paceline_workers.checkpoints.stack import EMBEDDING, HEAD, Stack
from paceline_workers.checkpoints.weights import Stored, Weights
from paceline_workers.errors import PacelineError
from paceline_workers.models.memory import MemoryPlan
from paceline_workers.requests import MAX_BUDGET
from paceline_workers.target.device_verifier import SCORED_AT_ONCE
from paceline_workers.target.sampling import SORTED_AT_ONCE

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_GPU_UTILIZATION = 0.9
# A CPU cache is only committed as it is used. This is the most of the machine that it may become.
_CPU_FILL = 0.125
# Of that, what cached prefixes may keep committed, unless the size of the cache is given.
_CPU_CACHED_BYTES = 512 * 2**20
_MAX_SNAPSHOTS = 16
_FEATURES_FILL = 0.25  # Of the host's memory.


class Capacity(NamedTuple):
    pages: int
    seats: int
    snapshots: int
    """Further seats, for the prefix cache."""


def on_gpu(backend: Backend) -> bool:
    return backend.device.type == "cuda"


def chunk_rows(settings: Settings, backend: Backend) -> int:
    return settings.max_num_batched_tokens or (2048 if on_gpu(backend) else 192)


def stored_bytes(stored: Stored, backend: Backend) -> int:
    kept = {kind.name: kind for kind in KERNEL_TYPES if backend.keeps_blocks}
    kind = kept.get(stored.type, gguf.GGMLQuantizationType.Q8_0 if backend.quantized else None)
    block, size = gguf.GGML_QUANT_SIZES[kind] if kind else (1, backend.dtype.itemsize)
    return math.prod(stored.shape) * size // block


def weight_bytes(weights: Weights, backend: Backend) -> int:
    """A tied embedding counts twice: once to look up, and once to multiply."""
    tied = [weights.stored[EMBEDDING]] if EMBEDDING in weights and HEAD not in weights else []
    return sum(stored_bytes(each, backend) for each in (*weights.stored.values(), *tied))


def step_bytes(stack: Stack, vocab_size: int, rows: int, held_rows: int = 0) -> int:
    """An estimate from above of a step's intermediates, of which `held_rows` await a commit."""
    shapes = stack.shapes()
    matrices = [shape for name, shape in shapes.items() if "experts" not in name and shape[1:]]
    widest, largest = max(shape[0] for shape in matrices), max(map(math.prod, matrices))
    held = sum(shape[0] for name, shape in shapes.items() if name.endswith("in_proj_qkv.weight"))
    choosing = vocab_size * (6 * SCORED_AT_ONCE + 24 * SORTED_AT_ONCE)
    return max(choosing, 16 * rows * widest + 4 * largest) + 7 * held * held_rows


def spare_bytes(
    settings: Settings, backend: Backend, gpu_share: float, name: str, needs: dict[str, int]
) -> int:
    """What is left for a cache. On a GPU, refuses a model whose `needs` leave nothing."""
    if not on_gpu(backend):
        return int(host_bytes() * _CPU_FILL)
    torch.cuda.empty_cache()
    (free, total), held = torch.cuda.mem_get_info(), torch.cuda.memory_reserved()
    utilization = settings.gpu_memory_utilization or _GPU_UTILIZATION
    allowed = min(free, int(total * utilization * gpu_share) - held)
    if sum(needs.values()) >= allowed:
        listed = ", ".join(f"{_gib(size)} for {use}" for use, size in needs.items())
        raise PacelineError(
            f"{name} needs {listed}, but may use only {_gib(allowed)} of a GPU with {_gib(total)} "
            f"({_gib(free)} free, gpu_memory_utilization {utilization}, a share of {gpu_share}). "
            "Raise those, or use a quantised model, a lower max_model_len or tensor parallelism"
        )
    return allowed - sum(needs.values())


def least_cache_bytes(plan: MemoryPlan, backend: Backend) -> int:
    """For one request of the greatest length."""
    size = backend.dtype.itemsize
    return pages_for(plan.positions + MAX_BUDGET) * plan.page_bytes(size) + plan.seat_bytes(size)


def max_cached(settings: Settings, backend: Backend, page_bytes: int, positions: int) -> int | None:
    """The unused pages that a prefix cache keeps. None is all of them."""
    if not settings.enable_prefix_caching:
        return 0
    if on_gpu(backend):
        return None
    kept = settings.kv_cache_memory_bytes or _CPU_CACHED_BYTES
    return max(kept // max(page_bytes, 2**14), pages_for(positions))


def share_out(
    settings: Settings, plan: MemoryPlan, backend: Backend, spare: int, taps: int
) -> Capacity:
    """`spare` is beyond the least cache. Seats get at most half of it."""
    one_request, size = pages_for(plan.positions + MAX_BUDGET), backend.dtype.itemsize
    page_bytes, seat_bytes = plan.page_bytes(size), plan.seat_bytes(size)
    least, seats = least_cache_bytes(plan, backend), settings.max_num_seqs
    memory = least + spare if on_gpu(backend) else host_bytes()
    if asked := settings.kv_cache_memory_bytes:
        if asked < least:
            raise PacelineError(
                f"one request of {plan.positions} tokens needs {least} bytes of cache, and "
                f"{asked} are available: lower max_model_len"
            )
        spare = asked - least
    snapshots = 0
    if seat_bytes:
        further = spare // (2 * seat_bytes if page_bytes else seat_bytes)
        snapshots = min(_MAX_SNAPSHOTS, -(-further // 3)) * settings.enable_prefix_caching
        seats = min(seats, 1 + further - snapshots)
        spare -= snapshots * seat_bytes
    more = (spare - (seats - 1) * seat_bytes) // page_bytes if page_bytes else seats * one_request
    features = PAGE_SIZE * taps * plan.stack.hidden_size * max(size, 2)
    on_host = int(host_bytes() * _FEATURES_FILL) // max(features, 1)
    wanted = (seats + settings.enable_prefix_caching * _MAX_SNAPSHOTS) * one_request
    pages = min(one_request + more, wanted, max(on_host, one_request))
    if (total := pages * page_bytes + seats * seat_bytes) > memory:
        raise PacelineError(
            f"a cache of {total} bytes is more than the {memory} there are: "
            "lower max_model_len or kv_cache_memory_bytes"
        )
    return Capacity(pages, seats, snapshots)


def _gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


def host_bytes() -> int:
    """The machine's memory, or a container's limit if that is less."""
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    total: int = psutil.virtual_memory().total
    return min(total, int(limit)) if limit.isdigit() else total

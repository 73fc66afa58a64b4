"""From settings to loaded engines: the device, the precision, and the size of each cache."""

import logging

import psutil
import torch

from paceline.config import Settings
from paceline.models import Models
from paceline_kernels.layout import PAGE_SIZE, pages_for
from paceline_kernels.quantized import KERNEL_TYPES
from paceline_kernels.reference import Backend
from paceline_kernels.select import cpu_backend, gpu_backend, has_native_core
from paceline_workers.checkpoints.drafters import open_drafter
from paceline_workers.checkpoints.stack import Stack
from paceline_workers.checkpoints.targets import open_target
from paceline_workers.checkpoints.weights import Weights
from paceline_workers.drafter.block import BlockDrafter
from paceline_workers.drafter.engine import DrafterEngine
from paceline_workers.errors import PacelineError
from paceline_workers.models.dflash import DFlashModel
from paceline_workers.models.memory import MemoryPlan
from paceline_workers.models.target import TargetModel
from paceline_workers.requests import MAX_BUDGET
from paceline_workers.target.engine import TargetEngine

logger = logging.getLogger(__name__)

# Of an engine's share of a GPU, what weights and cache may fill; the rest is for activations.
_GPU_FILL = 0.85
# A CPU cache is only committed as it is used. This is the most of the machine that it may become.
_CPU_FILL = 0.125
_TARGET_SHARE_WHEN_COLOCATED = 0.8


def load_target(settings: Settings, models: Models, gpu_share: float = 1.0) -> TargetEngine:
    checkpoint = open_target(models.target)
    backend = _backend(settings, checkpoint.config.stack, gpu_share)
    plan = MemoryPlan(checkpoint.config.stack, models.max_model_len)
    pages, seats = _share_out(
        settings, plan, backend, _spare_bytes(backend, checkpoint.weights, gpu_share)
    )
    model = TargetModel(checkpoint, backend, models.max_model_len, pages, models.taps, seats)
    logger.info(
        "The target runs %s, and caches %d tokens for up to %d requests",
        *(_precision(backend, checkpoint.weights), pages * PAGE_SIZE, seats),
    )
    return TargetEngine(
        model, settings.max_num_batched_tokens or (2048 if _on_gpu(backend) else 192)
    )


def _share_out(
    settings: Settings, plan: MemoryPlan, backend: Backend, spare: int
) -> tuple[int, int]:
    """Pages and seats. Seats get at most half of what one whole request leaves."""
    one_request, size = pages_for(plan.positions + MAX_BUDGET), backend.dtype.itemsize
    page_bytes, seat_bytes = plan.page_bytes(size), plan.seat_bytes(size)
    budget, least = settings.kv_cache_memory_bytes or spare, one_request * page_bytes + seat_bytes
    if budget < least and (settings.kv_cache_memory_bytes or _on_gpu(backend)):
        raise PacelineError(
            f"one request of {plan.positions} tokens needs {least} bytes of cache, and "
            f"{max(budget, 0)} are available: lower max_model_len"
        )
    left, seats = max(budget - least, 0), settings.max_num_seqs
    if seat_bytes:
        seats = min(seats, 1 + left // (2 * seat_bytes if page_bytes else seat_bytes))
    more = (left - (seats - 1) * seat_bytes) // page_bytes if page_bytes else seats * one_request
    pages = min(one_request + more, seats * one_request)
    memory = torch.cuda.mem_get_info()[0] if _on_gpu(backend) else psutil.virtual_memory().total
    if (total := pages * page_bytes + seats * seat_bytes) > memory:
        raise PacelineError(
            f"a cache of {total} bytes is more than the {memory} there are: "
            "lower max_model_len or kv_cache_memory_bytes"
        )
    return pages, seats


def load_drafter(settings: Settings, models: Models, gpu_share: float = 1.0) -> DrafterEngine:
    if models.block_drafter is None:
        return DrafterEngine(None, models.lookup)
    target = open_target(models.target)
    checkpoint = open_drafter(models.block_drafter, target.config, settings.overrides)
    stack = checkpoint.config.stack
    backend = _backend(settings, stack, gpu_share)
    borrowed = 2 * target.config.vocab_size * stack.hidden_size * backend.dtype.itemsize
    spare = _spare_bytes(backend, checkpoint.weights, gpu_share) - borrowed * _on_gpu(backend)
    page_bytes = MemoryPlan(stack, positions=0).page_bytes(backend.dtype.itemsize)
    if spare < page_bytes:
        raise PacelineError(f"{models.block_drafter} does not fit in {gpu_share:.0%} of the GPU")
    one_request = pages_for(models.max_model_len + checkpoint.config.block_size)
    pages = min(spare // page_bytes, settings.targets * settings.max_num_seqs * one_request)
    model = DFlashModel(checkpoint, target, backend, models.max_model_len, pages)
    logger.info("The drafter runs %s", _precision(backend, checkpoint.weights))
    return DrafterEngine(BlockDrafter(model), models.lookup)


def load_colocated(
    settings: Settings, models: Models, gpu_share: float = 1.0
) -> tuple[TargetEngine, DrafterEngine | None]:
    share = gpu_share * (_TARGET_SHARE_WHEN_COLOCATED if models.block_drafter else 1)
    target = load_target(settings, models, share)
    return target, load_drafter(settings, models, gpu_share - share) if models.drafts else None


def cpu_threads(settings: Settings) -> int:
    process = psutil.Process()
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else 16
    return settings.cpu_threads or min(allowed, psutil.cpu_count(logical=False) or allowed, 16)


def _backend(settings: Settings, stack: Stack, gpu_share: float) -> Backend:
    dtype = None if settings.dtype == "auto" else getattr(torch, settings.dtype)
    if gpu_share and torch.cuda.is_available():
        if settings.quantization == "q8_0":
            raise PacelineError("quantization q8_0 runs only on a CPU; on a GPU use auto or none")
        first = stack.attentions[0]
        heads = first.num_attention_heads, first.num_key_value_heads, first.head_dim
        return gpu_backend(torch.device("cuda"), dtype or torch.bfloat16, *heads)
    both_auto = settings.quantization == settings.dtype == "auto"
    quantized = settings.quantization == "q8_0" or (both_auto and has_native_core())
    default = torch.float16 if quantized else torch.float32
    return cpu_backend(dtype or default, quantized, cpu_threads(settings))


def _on_gpu(backend: Backend) -> bool:
    return backend.device.type == "cuda"


def _precision(backend: Backend, weights: Weights) -> str:
    kept = {each.type for each in weights.stored.values()} & {kind.name for kind in KERNEL_TYPES}
    stored = f"its {', '.join(sorted(kept))} tensors as stored, and otherwise "
    return f"{stored if kept and backend.keeps_blocks else ''}{backend}"


def _spare_bytes(backend: Backend, weights: Weights, gpu_share: float) -> int:
    if not _on_gpu(backend):
        return int(psutil.virtual_memory().total * _CPU_FILL)
    free, total = torch.cuda.mem_get_info()
    return int(min(free, total * gpu_share) * _GPU_FILL) - weights.count * backend.dtype.itemsize

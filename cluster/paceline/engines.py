"""From settings to loaded engines: the device, the precision, and the size of each cache."""

import logging

import psutil
import torch

from paceline.config import Settings
from paceline.models import Models
from paceline_kernels.layout import PAGE_SIZE
from paceline_kernels.reference import Backend
from paceline_kernels.select import cpu_backend, gpu_backend, has_native_core
from paceline_workers.checkpoints.formats import open_drafter
from paceline_workers.checkpoints.stack import Stack
from paceline_workers.checkpoints.target import open_target
from paceline_workers.checkpoints.weights import Weights
from paceline_workers.drafter.block import BlockDrafter
from paceline_workers.drafter.engine import DrafterEngine
from paceline_workers.errors import PacelineError
from paceline_workers.models.dflash import DFlashModel
from paceline_workers.models.target import TargetModel
from paceline_workers.paging import pages_for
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
    stack = checkpoint.config.stack
    backend = _backend(settings, stack, gpu_share)
    one_request = pages_for(models.max_model_len + MAX_BUDGET)
    page_bytes = _page_bytes(stack, backend)
    budget = settings.kv_cache_memory_bytes or _spare_bytes(backend, checkpoint.weights, gpu_share)
    if budget < one_request * page_bytes and (settings.kv_cache_memory_bytes or _on_gpu(backend)):
        raise PacelineError(
            f"one request of {models.max_model_len} tokens needs {one_request * page_bytes} bytes "
            f"of cache, and {max(budget, 0)} are available: lower max_model_len"
        )
    pages = min(max(budget // page_bytes, one_request), settings.max_num_seqs * one_request)
    memory = torch.cuda.mem_get_info()[0] if _on_gpu(backend) else psutil.virtual_memory().total
    if pages * page_bytes > memory:
        raise PacelineError(
            f"a cache of {pages * page_bytes} bytes is more than the {memory} there are: "
            "lower max_model_len or kv_cache_memory_bytes"
        )
    model = TargetModel(checkpoint, backend, models.max_model_len, pages, models.taps)
    logger.info("The target runs %s, and caches %d tokens", backend, pages * PAGE_SIZE)
    chunk_rows = settings.max_num_batched_tokens or (2048 if _on_gpu(backend) else 192)
    return TargetEngine(model, settings.max_num_seqs, chunk_rows)


def load_drafter(settings: Settings, models: Models, gpu_share: float = 1.0) -> DrafterEngine:
    if models.block_drafter is None:
        return DrafterEngine(None, models.lookup)
    target = open_target(models.target)
    checkpoint = open_drafter(models.block_drafter, target.config)
    stack = checkpoint.config.stack
    backend = _backend(settings, stack, gpu_share)
    borrowed = 2 * target.config.vocab_size * stack.hidden_size * backend.dtype.itemsize
    spare = _spare_bytes(backend, checkpoint.weights, gpu_share) - borrowed * _on_gpu(backend)
    if spare < _page_bytes(stack, backend):
        raise PacelineError(f"{models.block_drafter} does not fit in {gpu_share:.0%} of the GPU")
    one_request = pages_for(models.max_model_len + checkpoint.config.block_size)
    wanted = settings.targets * settings.max_num_seqs * one_request
    pages = min(spare // _page_bytes(stack, backend), wanted)
    model = DFlashModel(checkpoint, target, backend, models.max_model_len, pages)
    logger.info("The drafter runs %s", backend)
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
        heads = stack.num_attention_heads, stack.num_key_value_heads, stack.head_dim
        return gpu_backend(torch.device("cuda"), dtype or torch.bfloat16, *heads)
    both_auto = settings.quantization == settings.dtype == "auto"
    quantized = settings.quantization == "q8_0" or (both_auto and has_native_core())
    default = torch.float16 if quantized else torch.float32
    return cpu_backend(dtype or default, quantized, cpu_threads(settings))


def _on_gpu(backend: Backend) -> bool:
    return backend.device.type == "cuda"


def _page_bytes(stack: Stack, backend: Backend) -> int:
    return PAGE_SIZE * stack.cached_values_per_token * backend.dtype.itemsize


def _spare_bytes(backend: Backend, weights: Weights, gpu_share: float) -> int:
    if not _on_gpu(backend):
        return int(psutil.virtual_memory().total * _CPU_FILL)
    free, total = torch.cuda.mem_get_info()
    return int(min(free, total * gpu_share) * _GPU_FILL) - weights.count * backend.dtype.itemsize

"""From settings to a back end: the device, the precision and the threads."""

import psutil
import torch

from paceline.config import Settings
from paceline_kernels.quantized import KERNEL_TYPES
from paceline_kernels.reference import Backend
from paceline_kernels.select import Unusable, cpu_backend, gpu_backend, has_native_core
from paceline_workers.checkpoints.stack import Stack
from paceline_workers.checkpoints.weights import Weights
from paceline_workers.errors import PacelineError


def cpu_threads(settings: Settings) -> int:
    process = psutil.Process()
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else 16
    return settings.cpu_threads or min(allowed, psutil.cpu_count(logical=False) or allowed, 16)


def choose_backend(settings: Settings, stack: Stack, gpu_share: float, ranks: int = 1) -> Backend:
    dtype = None if settings.dtype == "auto" else getattr(torch, settings.dtype)
    quantized = settings.quantization == "q8_0"
    if gpu_share and torch.cuda.is_available():
        torch.set_num_threads(
            1
        )  # The host's tensors are small, and waking threads would cost more.
        first, device = stack.attentions[0], torch.device("cuda", torch.cuda.current_device())
        heads = first.num_attention_heads, first.num_key_value_heads, first.head_dim
        try:
            return gpu_backend(
                device, dtype or torch.bfloat16, quantized, settings.attention_backend, heads
            )
        except Unusable as error:
            raise PacelineError(str(error)) from None
    quantized |= settings.quantization == settings.dtype == "auto" and has_native_core()
    threads = settings.cpu_threads or max(1, cpu_threads(settings) // ranks)
    return cpu_backend(dtype or (torch.float16 if quantized else torch.float32), quantized, threads)


def precision(backend: Backend, weights: Weights) -> str:
    kept = {each.type for each in weights.stored.values()} & {kind.name for kind in KERNEL_TYPES}
    stored = f"its {', '.join(sorted(kept))} tensors as stored, and otherwise "
    return f"{stored if kept and backend.keeps_blocks else ''}{backend}"

"""From settings to a back end: the device, the precision and the threads."""

from importlib.util import find_spec
from typing import NamedTuple

import psutil
import torch

from paceline.config import Quantization, Settings
from paceline_kernels.reference import Backend
from paceline_kernels.select import Unusable, cpu_backend, gpu_backend, has_native_core
from paceline_workers.checkpoints.stack import Stack
from paceline_workers.checkpoints.weights import Weights
from paceline_workers.errors import PacelineError


class Card(NamedTuple):
    """A GPU that is only described. Engines for it load on the meta device."""

    memory: int
    runs: bool = True
    """If not, the back end only says how it would hold tensors, and needs no Triton."""


def cpu_threads(settings: Settings) -> int:
    process = psutil.Process()
    allowed = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else 16
    return settings.cpu_threads or min(allowed, psutil.cpu_count(logical=False) or allowed, 16)


def target_backend(
    settings: Settings, stack: Stack, gpu_share: float, card: Card | None = None
) -> Backend:
    device = _device(gpu_share, card)
    if device.type == "cpu":
        _check_cpu(settings)
    threads = max(1, cpu_threads(settings) // settings.tensor_parallel_size)
    bits = 8 if settings.activation_dtype == "int8" else None
    backend = _backend(settings, stack, device, card, settings.quantization, threads, bits)
    if bits and not (backend.kernels == "native" and backend.quantized):
        raise PacelineError(
            "activation_dtype int8 needs the native CPU core, and a dtype and quantization that "
            "quantise the target's weights"
        )
    return backend


def drafter_backend(
    settings: Settings, stack: Stack, gpu_share: float, card: Card | None = None, ranks: int = 1
) -> Backend:
    """A drafter's arithmetic never changes the text, so it is rounded more and need not repeat.

    Beside a target of several `ranks`, it has the first one's threads.
    """
    device, quantization = _device(gpu_share, card), settings.drafter_quantization
    if quantization == "auto":
        quantization = settings.quantization
    if quantization == "auto" and device.type != "cpu" and settings.dtype != "float32":
        quantization = "q8_0"
    settings = settings.model_copy(update={"deterministic": False})
    threads = max(1, cpu_threads(settings) // ranks)
    return _backend(settings, stack, device, card, quantization, threads, activation_bits=8)


def precision(backend: Backend, weights: Weights) -> str:
    kept = {each.type for each in weights.stored.values() if backend.keeps(each.format)}
    stored = f"its {', '.join(sorted(kept))} tensors as stored, and otherwise "
    return f"{stored if kept else ''}{backend}"


def _device(gpu_share: float, card: Card | None) -> torch.device:
    if card:
        return torch.device("meta")
    if gpu_share and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _check_cpu(settings: Settings) -> None:
    if settings.gpu_memory_utilization:
        raise _needs_gpu(f"gpu_memory_utilization {settings.gpu_memory_utilization}")
    if _interprets(settings):
        if settings.dtype == "bfloat16":
            raise PacelineError("Triton's interpreter lacks bfloat16: use dtype float32 or float16")
    elif settings.attention_backend == "triton":
        raise _needs_gpu("attention_backend triton", "; TRITON_INTERPRET=1 runs it there, slowly")
    elif settings.attention_backend == "flash":
        raise _needs_gpu("attention_backend flash")
    elif settings.deterministic and not has_native_core():
        raise PacelineError("on a CPU, deterministic needs the native core, which is not built")


def _needs_gpu(setting: str, remedy: str = "") -> PacelineError:
    return PacelineError(f"{setting} needs a GPU, and the target runs on a CPU{remedy}")


def _interprets(settings: Settings) -> bool:
    if settings.attention_backend != "triton" or not find_spec("triton"):
        return False
    from triton import knobs

    return bool(knobs.runtime.interpret)


def _backend(
    settings: Settings,
    stack: Stack,
    device: torch.device,
    card: Card | None,
    quantization: Quantization,
    threads: int,
    activation_bits: int | None,
) -> Backend:
    dtype = None if settings.dtype == "auto" else getattr(torch, settings.dtype)
    quantized, cache = quantization == "q8_0", settings.kv_cache_dtype
    if device.type == "cpu" and not _interprets(settings):
        quantized |= quantization == settings.dtype == "auto" and has_native_core()
        dtype = dtype or (torch.float16 if quantized else torch.float32)
        bits = activation_bits if quantized else None
        return cpu_backend(dtype, quantized, settings.cpu_threads or threads, cache, bits)
    dtype = dtype or (torch.float32 if device.type == "cpu" else torch.bfloat16)
    if card and not card.runs:
        backend = Backend(device, dtype, quantized, cache)
        backend.kernels = "triton"
        return backend
    if card:
        from paceline_kernels.gpu.backend import TritonBackend

        return TritonBackend(
            device, dtype, quantized, deterministic=settings.deterministic, kv_cache_dtype=cache
        )
    torch.set_num_threads(1)  # The host's tensors are small, and waking threads would cost more.
    first = stack.attentions[0]
    heads = first.num_attention_heads, first.num_key_value_heads, first.head_dim
    # By name, so that neither FlashAttention nor the reference can take its place.
    attention = "triton" if settings.deterministic else settings.attention_backend
    try:
        return gpu_backend(
            device, dtype, quantized, attention, heads, settings.deterministic, cache
        )
    except Unusable as error:
        raise PacelineError(str(error)) from None

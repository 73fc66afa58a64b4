"""Choosing the back end for this machine."""

import importlib.util
import logging

import torch

from paceline_kernels.reference import Backend

logger = logging.getLogger(__name__)


def has_native_core() -> bool:
    return importlib.util.find_spec("paceline_kernels.cpu._core") is not None


def cpu_backend(dtype: torch.dtype, quantized: bool, threads: int) -> Backend:
    if not has_native_core():
        logger.warning(
            "The native CPU core is not built, so the much slower torch reference runs. "
            "Install a C++ compiler and reinstall Paceline to get it"
        )
        torch.set_num_threads(threads)
        return Backend(torch.device("cpu"), dtype, quantized)
    from paceline_kernels.cpu.backend import NativeBackend

    torch.set_num_threads(1)  # Torch's spinning threads would take the core's processors.
    return NativeBackend(dtype, quantized, threads)


def gpu_backend(
    device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, head_dim: int
) -> Backend:
    """Triton, if it runs here and agrees with the reference on heads of the model's shape."""
    try:
        from paceline_kernels.gpu.backend import TritonBackend

        backend = TritonBackend(device, dtype)
        backend.check(heads, kv_heads, head_dim)
    except Exception as error:  # Missing, unable to compile, or wrong: the remedy is the same.
        logger.warning("Triton attention is not usable, so the torch reference runs: %s", error)
        return Backend(device, dtype)
    return backend

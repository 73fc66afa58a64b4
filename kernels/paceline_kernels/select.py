"""Choosing the back end for this machine."""

import importlib.util
import logging
from types import ModuleType

import torch

from paceline_kernels.reference import Backend

logger = logging.getLogger(__name__)


class Unusable(Exception):
    """A back end that was asked for by name cannot run here."""


def has_native_core() -> bool:
    return importlib.util.find_spec("paceline_kernels.cpu._core") is not None


def cpu_backend(
    dtype: torch.dtype,
    quantized: bool,
    threads: int,
    kv_cache_dtype: str = "auto",
    activation_bits: int | None = None,
) -> Backend:
    if not has_native_core():
        logger.warning(
            "The native CPU core is not built, so the much slower torch reference runs. "
            "Install a C++ compiler and reinstall Paceline to get it"
        )
        torch.set_num_threads(threads)
        return Backend(torch.device("cpu"), dtype, quantized, kv_cache_dtype)
    from paceline_kernels.cpu.backend import NativeBackend

    torch.set_num_threads(1)  # Torch's spinning threads would take the core's processors.
    return NativeBackend(dtype, quantized, threads, None, kv_cache_dtype, activation_bits)


def gpu_backend(
    device: torch.device,
    dtype: torch.dtype,
    quantized: bool,
    attention: str,
    heads: tuple[int, int, int],
    deterministic: bool = False,
    kv_cache_dtype: str = "auto",
) -> Backend:
    """The best that agrees with the reference on these (heads, kv_heads, head_dim).

    Raises `Unusable` if that is not the one that `attention` names, or cannot be `deterministic`.
    """

    def checked(flash: ModuleType | None) -> Backend:
        from paceline_kernels.gpu.backend import TritonBackend
        from paceline_kernels.gpu.check import check_attention

        backend = TritonBackend(
            device, dtype, quantized, flash, attention == "flash", deterministic, kv_cache_dtype
        )
        check_attention(backend, *heads)
        return backend

    # An operator may be missing, fail to compile, or be wrong. The remedy is the same.
    if attention != "triton":
        flash = None
        try:
            flash = _flash_module(dtype, deterministic, kv_cache_dtype)
            return checked(flash)
        except Exception as error:
            if attention == "flash":
                raise Unusable(f"attention_backend flash is not usable: {error}") from None
            if flash:
                logger.warning("%s failed its check, so it is not used: %s", flash.__name__, error)
            else:
                logger.info("FlashAttention is not used: %s", error)
    try:
        return checked(None)
    except Exception as error:
        if attention == "triton":
            raise Unusable(f"attention_backend triton is not usable: {error}") from None
        if deterministic:
            raise Unusable(f"deterministic needs Triton, which is not usable: {error}") from None
        logger.warning("Triton is not usable, so the slow torch reference runs: %s", error)
    return Backend(device, dtype, quantized, kv_cache_dtype)


def _flash_module(dtype: torch.dtype, deterministic: bool, kv_cache_dtype: str) -> ModuleType:
    from paceline_kernels.gpu.flash import find_flash

    if dtype == torch.float32:
        raise ValueError("it does not run in float32")
    if deterministic:
        raise ValueError("its sums depend on the batch, and deterministic is set")
    if kv_cache_dtype != "auto":
        raise ValueError(f"it cannot read this {kv_cache_dtype} cache")
    return find_flash()

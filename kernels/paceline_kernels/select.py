"""Choosing the back end for this machine."""

import importlib.util
import logging

import torch

from paceline_kernels.reference import Backend

logger = logging.getLogger(__name__)


class Unusable(Exception):
    """A back end that was asked for by name cannot run here."""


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
    device: torch.device,
    dtype: torch.dtype,
    quantized: bool,
    attention: str,
    heads: tuple[int, int, int],
    deterministic: bool = False,
) -> Backend:
    """The best that agrees with the reference on these (heads, kv_heads, head_dim).

    If `attention` names triton or flash and that one does not, raises `Unusable`.
    """

    def checked(with_flash: bool) -> Backend:
        from paceline_kernels.gpu.backend import TritonBackend
        from paceline_kernels.gpu.check import check_attention
        from paceline_kernels.gpu.flash import find_flash

        if with_flash and dtype == torch.float32:
            raise ValueError("it does not run in float32")
        flash = find_flash() if with_flash else None
        backend = TritonBackend(
            device, dtype, quantized, flash, attention == "flash", deterministic
        )
        check_attention(backend, *heads)
        return backend

    for name in ("flash", "triton") if attention == "auto" else (attention,):
        try:
            return checked(with_flash=name == "flash")
        except Exception as error:  # Missing, unable to compile, or wrong: the remedy is the same.
            if attention != "auto":
                raise Unusable(f"attention_backend {name} is not usable: {error}") from None
            if name == "triton":
                logger.warning("Triton is not usable, so the slow torch reference runs: %s", error)
    return Backend(device, dtype, quantized)

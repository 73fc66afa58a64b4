"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter."""

import pytest
import torch

from paceline_kernels.reference import Backend

pytest.importorskip("triton", reason="Triton is only installed on Linux")

from paceline_kernels.gpu.backend import TritonBackend

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")
# The interpreter's bfloat16 arithmetic is wrong, so without a GPU that type is only compiled.
HALF = torch.bfloat16 if ON_GPU else torch.float16
# For a variant that `make gpu-check` should still run.
LONG_IF_INTERPRETED = [] if ON_GPU else [pytest.mark.long]
REFERENCE = Backend(torch.device("cpu"), torch.float32)


def triton(dtype=torch.float32, **options):
    return TritonBackend(DEVICE, dtype, **options)


def close(actual, expected, dtype=torch.float32):
    """Within a few roundings of the largest value."""
    atol = max(2e-5, 6 * torch.finfo(dtype).eps) * max(1, expected.abs().max().item())
    torch.testing.assert_close(actual.float().cpu(), expected, atol=atol, rtol=0)

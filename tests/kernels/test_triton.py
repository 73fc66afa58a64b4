"""Triton attention: values on a GPU or else in the interpreter, and compilation for real cards."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from paceline_kernels.reference import Backend
from paceline_kernels.select import gpu_backend
from tests.kernels.cases import SHAPES, attend
from tests.support import ROOT

pytest.importorskip("triton", reason="Triton is only installed on Linux")

from paceline_kernels.gpu import backend as gpu

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# The interpreter's bfloat16 arithmetic is wrong, so without a GPU that type is only compiled.
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * torch.cuda.is_available()]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_values(dtype, shape):
    backend = gpu.TritonBackend(DEVICE, dtype)
    backend.activation_dtype = dtype
    expected = attend(Backend(torch.device("cpu"), torch.float32), *shape)
    atol = max(2e-5, 16 * torch.finfo(dtype).eps)
    torch.testing.assert_close(attend(backend, *shape), expected, atol=atol, rtol=0)


def test_the_start_up_check_chooses_triton():
    assert isinstance(gpu_backend(DEVICE, torch.float16, 6, 2, 64), gpu.TritonBackend)


def test_the_start_up_check_catches_a_wrong_kernel(monkeypatch, caplog):
    right = gpu.tree_attention
    monkeypatch.setattr(
        gpu, "tree_attention", lambda *inputs: right(*inputs[:4], replace(inputs[4], causal=False))
    )
    assert type(gpu_backend(DEVICE, torch.float16, 6, 2, 64)) is Backend
    assert "Triton attention is not usable" in caplog.text


@pytest.mark.parametrize("architecture", [80, 86, 90])
def test_compiles(architecture, tmp_path):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compile_triton", str(architecture)]
    output = subprocess.check_output(
        command, env=environment | {"TRITON_CACHE_DIR": str(tmp_path)}, cwd=ROOT, text=True
    )
    shared_bytes = [int(line) for line in output.split()]
    assert len(shared_bytes) == 5
    assert max(shared_bytes) <= 99 * 1024

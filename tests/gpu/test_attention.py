"""Triton's attention against its reference, at awkward sizes."""

import pytest
import torch

from tests.gpu.device import HALF, REFERENCE, close, triton
from tests.kernels.cases import SHAPES, attend

DTYPES = [torch.float32, HALF]


@pytest.mark.parametrize(("shape", "dtype"), list(zip(SHAPES, DTYPES * 3, strict=True)))
def test_attention(shape, dtype):
    close(attend(triton(dtype), *shape), attend(REFERENCE, *shape), dtype)


@pytest.mark.parametrize("shape", [(2, 1, 256, 64, 512, {"gate": "sigmoid"}), SHAPES[3]])
def test_attention_split_over_keys_in_a_padded_batch(shape, monkeypatch):
    monkeypatch.setattr("paceline_kernels.gpu.attention.programs_to_fill", lambda _: 40)
    close(attend(triton(HALF), *shape, pad=(48, 4)), attend(REFERENCE, *shape), HALF)

"""Features as the raw bytes that the link carries."""

import torch
from torch import Tensor


def feature_dtype(model_dtype: torch.dtype) -> torch.dtype:
    """bfloat16 unless nothing may be rounded. Residual streams can overflow float16."""
    return torch.float32 if model_dtype == torch.float32 else torch.bfloat16


def to_bytes(features: Tensor) -> bytes:
    return features.view(torch.uint8).numpy().tobytes() if features.numel() else b""


def from_bytes(data: bytes, dtype: torch.dtype, width: int) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype).view(-1, width)

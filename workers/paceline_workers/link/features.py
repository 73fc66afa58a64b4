"""Features as the raw bytes that the link carries."""

import torch
from torch import Tensor

from paceline_workers.link.messages import FeatureType


def to_bytes(features: Tensor) -> bytes:
    return features.view(torch.uint8).numpy().tobytes() if features.numel() else b""


def from_bytes(data: bytes, kind: FeatureType, width: int) -> Tensor:
    if not data:
        return torch.empty(0, width)
    dtype = getattr(torch, kind)
    if len(data) % (width * dtype.itemsize):
        raise ValueError("the features are not whole rows")
    return torch.frombuffer(bytearray(data), dtype=dtype).view(-1, width)

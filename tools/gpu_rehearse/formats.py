"""The launches that decode each format of weights, whether or not a rehearsed model has it."""

import torch

from paceline_kernels.formats import WEIGHT_FORMATS
from paceline_kernels.gpu.blocks import expand
from paceline_kernels.gpu.matmul import Groups, Matmul
from tools.gpu_rehearse.launches import Launch, NotingCard

# An ordered format is decoded as the one without an order is.
FORMATS = [
    name
    for name, each in WEIGHT_FORMATS.items()
    if "triton" in each.kernels and not name.endswith("_ORDERED")
]
FEW_FORMATS = ["Q2_K", "Q4_K", "Q6_K", "IQ4_XS", "MXFP4", "INT4_G128"]
_EXPERTS, _CHOSEN, _WIDTH, _INNER = 32, 4, 2048, 768


def format_launches(kind: str, architecture: int) -> list[Launch]:
    """A matmul at its narrowest and widest tiles, gated experts, and an embedding."""
    card, stored, dtype = NotingCard(architecture), WEIGHT_FORMATS[kind], torch.bfloat16
    meta = torch.device("meta")
    stack = stored.for_triton(stored.empty((_EXPERTS, _INNER, _WIDTH), meta), meta, dtype)
    one = stack._replace(data=stack.data[0])
    x = torch.empty(64, _WIDTH, dtype=dtype, device=meta)
    members = x.new_empty(_EXPERTS, 16, dtype=torch.int32)
    with card.installed():
        for rows in (1, len(x)):
            Matmul([one], None, None, False)(x[:rows], x.new_empty(rows, _INNER), add=True)
        groups = Groups(members, members.new_empty(_EXPERTS), _CHOSEN)
        Matmul([stack, stack], None, "silu", False).grouped(x[:16], groups, dtype)
        expand(one, dtype, members[0])
    return [launch._replace(graphed=True) for launch in card.launches]

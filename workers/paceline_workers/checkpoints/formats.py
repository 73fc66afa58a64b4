"""The type in which each tensor is stored, for a model whose files are not at hand."""

import math
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from paceline_kernels.formats import FLOATS, Matrix, weight_format
from paceline_workers.checkpoints.stack import EMBEDDING, HEAD, IN_FLOAT32
from paceline_workers.checkpoints.weights import Shape, Shapes, Stored, Weights
from paceline_workers.errors import PacelineError

Maker = Callable[[str, Shape, str], Matrix]
"""From a tensor's name, shape and type to its values."""

_FLOATS = {"BF16": "BF16", "F16": "F16", "F32": "F32", "FP8": "F8_E4M3"}
_SPELLINGS = {"BFLOAT16": "BF16", "FLOAT16": "F16", "FLOAT32": "F32", "FP16": "F16", "FP32": "F32"}
# llama.cpp's mixes, by the type of most of their matrices.
_MIXES = {
    **{name: name for name in ("Q8_0", "Q6_K", "Q5_0", "Q5_1", "Q4_0", "Q4_1", "IQ4_XS", "IQ4_NL")},
    **{f"Q{bits}_K_{size}": f"Q{bits}_K" for bits in (5, 4, 3) for size in "MS"},
    "Q3_K_L": "Q3_K",
    "Q2_K": "Q2_K",
}
# For a matrix whose rows are not whole blocks of 256.
_NARROW = {"Q6_K": "Q8_0", "Q5_K": "Q5_1", "Q4_K": "Q5_0"}
_FAVOURED = re.compile(r"layers\.(\d+)\..*\.(v_proj|in_proj_qkv|down_proj)\.weight")
_WIDEST = 2**24
FORMATS = (*_FLOATS, *_MIXES, "MXFP4")


def format_named(name: str) -> str:
    if (known := _SPELLINGS.get(name.upper(), name.upper())) not in FORMATS:
        raise PacelineError(f"{name!r} is not a format of weights. Use one of {', '.join(FORMATS)}")
    return known


def absent(name: str, shape: Shape, kind: str) -> Matrix:
    """On the meta device, where only a kernel can read blocks."""
    import torch

    stored = weight_format(kind)
    held = stored if "triton" in stored.kernels else FLOATS
    matrix: Matrix = held.empty(shape, torch.device("meta"))
    return matrix


def weights_in(form: str, source: Path, shapes: Shapes, layers: int, make: Maker) -> Weights:
    """A reduced vocabulary is the target's first tokens."""
    if any(max(shape) > _WIDEST for shape in shapes.values()):
        raise PacelineError(f"{source} describes a tensor with a dimension above {_WIDEST}")
    head, stored = HEAD if HEAD in shapes else EMBEDDING, {}
    for name, shape in shapes.items():
        if name == "d2t":
            stored[name] = Stored(name, shape, "I64", partial(_first_ids, math.prod(shape)))
            continue
        if len(shape) == 1 or IN_FLOAT32.search(name):
            kind = "F32"
        elif form == "MXFP4":  # As gpt-oss has it.
            kind = _fitted(form, shape) if ".experts." in name else "BF16"
        else:
            kind = _FLOATS.get(form) or _fitted(_in_mix(form, name, layers, name == head), shape)
        stored[name] = Stored(name, shape, kind, partial(make, name, shape, kind))
    return Weights(source, stored)


def _in_mix(mix: str, name: str, layers: int, is_head: bool) -> str:
    """Exact for Q4_K_M, Q5_K_M, Q6_K and Q8_0. Other mixes give a few more matrices more bits."""
    if is_head and mix != "Q8_0":
        return "Q6_K"
    if mix in ("Q4_K_M", "Q5_K_M") and (favoured := _FAVOURED.fullmatch(name)):
        layer, first = int(favoured[1]), layers // 8
        if not first <= layer < 7 * layers // 8 or (layer - first) % 3 == 2:
            return "Q6_K"
    return _MIXES[mix]


def _fitted(kind: str, shape: Shape) -> str:
    for each in (kind, _NARROW.get(kind, "IQ4_NL")):
        if shape[-1] % weight_format(each).block == 0:
            return each
    return "F16"


def _first_ids(count: int) -> Matrix:
    import torch

    return torch.arange(count)

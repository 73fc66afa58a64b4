"""The type in which each tensor is stored, for a model whose files are not at hand."""

import math
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from paceline_kernels.formats import FLOATS, Matrix, weight_format
from paceline_workers.checkpoints.quantized.config import Quantization
from paceline_workers.checkpoints.stack import EMBEDDING, HEAD, IN_FLOAT32
from paceline_workers.checkpoints.weights import Shape, Shapes, Stored, Weights
from paceline_workers.errors import PacelineError

Maker = Callable[[str, Shape, str], Matrix]
"""From a tensor's name, shape and type to its values."""

Form = str | Quantization
"""One of `FORMATS`, or what a config.json states."""

_FLOATS = "BF16", "F16", "F32"
_QUANTIZATIONS = {  # As they are usually published.
    "FP8": Quantization(quant_method="fp8"),
    "AWQ": Quantization(quant_method="awq"),
    "GPTQ": Quantization(quant_method="gptq"),
    "W4A16": Quantization(quant_method="gptq"),
    "W8A16": Quantization(quant_method="gptq", bits=8),
    "NVFP4": Quantization(quant_algo="NVFP4"),
    "MXFP4": Quantization(quant_algo="MXFP4"),
}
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
_STORED_IN = {  # The modules that some families' files hold a matrix in.
    r"g_proj$": "q_proj",
    r"\b[qkv]_proj$": "qkv_proj",
    r"(gate|up)_proj$": "gate_up_proj",
    r"in_proj_(qkv|z)$": "in_proj_qkvz",
    r"in_proj_[ab]$": "in_proj_ba",
}
_WIDEST = 2**24
FORMATS = (*_FLOATS, *_QUANTIZATIONS, *_MIXES)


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


def weights_in(
    form: Form, source: Path, shapes: Shapes, layers: int, make: Maker, prefix: str = "model."
) -> Weights:
    """A reduced vocabulary is the target's first tokens. Files have `prefix` before its names."""
    if any(max(shape) > _WIDEST for shape in shapes.values()):
        raise PacelineError(f"{source} describes a tensor with a dimension above {_WIDEST}")
    head, stored = HEAD if HEAD in shapes else EMBEDDING, {}
    experts = any(".experts." in name for name in shapes)
    for name, shape in shapes.items():
        if name == "d2t":
            stored[name] = Stored(name, shape, "I64", partial(_first_ids, math.prod(shape)))
            continue
        if len(shape) == 1 or IN_FLOAT32.search(name):
            kind = "F32"
        elif form == "MXFP4" and experts:  # As gpt-oss has it.
            kind = _fitted("MXFP4", shape) if ".experts." in name else "BF16"
        elif isinstance(form, Quantization) or form in _QUANTIZATIONS:
            stated = _QUANTIZATIONS[form] if isinstance(form, str) else form
            kind = _as_stated(stated, name, shape, prefix)
        elif form in _FLOATS:
            kind = form
        else:
            kind = _fitted(_in_mix(form, name, layers, name == head), shape)
        stored[name] = Stored(name, shape, kind, partial(make, name, shape, kind))
    return Weights(source, stored)


def _as_stated(stated: Quantization, name: str, shape: Shape, prefix: str) -> str:
    """A stack of experts goes by its first."""
    module, scheme = name.removesuffix(".weight").replace(".experts.", ".experts.0."), None
    if name == HEAD:
        scheme = stated.scheme_of([module])
    elif "_proj" in module and name.endswith(".weight"):
        modules = module, *(re.sub(part, whole, module) for part, whole in _STORED_IN.items())
        prefixes = prefix, f"{prefix}language_model.", f"language_model.{prefix}"
        scheme = stated.scheme_of([at + each for each in set(modules) for at in prefixes])
    held = scheme and not (scheme.ordered and len(shape) > 2) and scheme.held_as(shape[-1])
    return held.name if held else "BF16"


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

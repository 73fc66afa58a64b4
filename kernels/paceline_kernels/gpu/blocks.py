"""Decoding the words that `packing` made. Every weight is `code * scale + offset`, in 16 bits.

Triton decodes in the tensor cores' own layout, with no trip through shared memory, only while
nothing but constants, arithmetic, joins and reshapes lie between a load and the dot. An `arange`
or a run-time scalar there doubles the cost, which `make gpu-rehearse` shows.
"""

import torch
import triton.language as tl
from torch import Tensor

from paceline_kernels.formats import Planes
from paceline_kernels.gpu import packing
from paceline_kernels.gpu.launch import cdiv, constant, kernel

BLOCK = tl.constexpr(packing.BLOCK)
_EXPAND_ROWS = 16


@constant
def _bits(kind: str) -> int:
    return int(kind.lstrip("IQ")[0])


@kernel
def _load(at: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return tl.load(at + tl.arange(0, COUNT)[None, :])


@kernel
def _fields(words: tl.tensor, SPAN: tl.constexpr, BITS: tl.constexpr) -> tl.tensor:
    """[rows, n] to [rows, n * SPAN / BITS]: each word's fields, shifted down but not masked."""
    if SPAN == BITS:
        fields = words
    else:
        halves = tl.join(words, words >> SPAN // 2).reshape(words.shape[0], 2 * words.shape[1])
        fields = _fields(halves, SPAN // 2, BITS)
    return fields


@kernel
def _half(words: tl.tensor) -> tl.tensor:
    return words.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@kernel
def _plane(at: tl.tensor, block: tl.tensor, BITS: tl.constexpr, LOWEST: tl.constexpr) -> tl.tensor:
    """A block's fields, two to a word, from bit LOWEST of each half: [rows, 128]."""
    fields = _fields(_load(at + block * 8 * BITS, 8 * BITS), 16, BITS) << LOWEST
    fields &= ((1 << BITS) - 1 << LOWEST) * 0x10001
    return fields.reshape(at.shape[0], 8, 16).permute(0, 2, 1).reshape(at.shape[0], 128)


@kernel
def _level(index: tl.tensor) -> tl.tensor:
    """IQ4_XS's sixteen levels plus 128, from a table of first hex digits and one of second."""
    shift = (index * 4).to(tl.uint64)
    first = tl.full(index.shape, 0xFDCBA98876543210, tl.uint64) >> shift
    second = tl.full(index.shape, 0x195569D16ADFFD81, tl.uint64) >> shift
    return first.to(tl.int32) << 4 & 0xF0 | second.to(tl.int32) & 0x0F


@kernel
def _codes(at: tl.tensor, block: tl.tensor, BLOCKS: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    """Two to a word, each at the top of its half's low byte: [rows, 128]."""
    BITS: tl.constexpr = _bits(KIND)
    if BITS == 8:
        codes = _plane(at, block, 8, 0)
    else:
        codes = _plane(at, block, 4, 4)
        if BITS > 4:
            codes |= _plane(at + BLOCKS * 32, block, BITS - 4, 8 - BITS)
    if KIND == "IQ4_XS":
        codes = _level(codes >> 4 & 15) | _level(codes >> 20) << 16
    return codes


@kernel
def _scales(
    at: tl.tensor, block: tl.tensor, BLOCKS: tl.constexpr, KIND: tl.constexpr, TIMES: tl.constexpr
) -> tl.tensor:
    """[rows, groups], times a power of two."""
    if KIND == "Q8_0" or KIND == "Q5_0":
        scales = _half(_fields(_load(at + block * 4, 4), 32, 16)) * TIMES
    else:
        if KIND == "Q6_K":
            d = tl.load(at + BLOCKS * 4 + block).to(tl.float32, bitcast=True)
            steps = _fields(_load(at + block * 4, 4), 32, 8).to(tl.int8)
        elif KIND == "IQ4_XS":
            first, low = tl.load(at + block * 2), tl.load(at + block * 2 + 1)
            steps = (_fields(low, 32, 4) & 15 | (_fields(first >> 16, 16, 2) & 3) << 4) - 32
            d = _half(first)
        else:
            at += block * 4
            d, steps = _half(tl.load(at)), _six_bits(tl.load(at + 1), tl.load(at + 3))
        scales = steps.to(tl.float32) * (d * TIMES)
    return scales


@kernel
def _minimums(at: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    steps = _six_bits(tl.load(at + 2), tl.load(at + 3) >> 4)
    return steps.to(tl.float32) * (_half(tl.load(at) >> 16) * TIMES)


@kernel
def _six_bits(first: tl.tensor, rest: tl.tensor) -> tl.tensor:
    """Eight scales of a K-quant. The last four lie in `rest`, under the spare bits of `first`."""
    words = tl.join(first & 0x3F3F3F3F, rest & 0x0F0F0F0F | first >> 2 & 0x30303030)
    return _fields(words.reshape(first.shape[0], 2), 32, 8).to(tl.uint8)


@constant
def unit(dtype: tl.dtype) -> float:
    """What `decode`'s weights are to be multiplied by."""
    return 1.0 if dtype == tl.float16 else 2.0**32


@kernel
def _value(half: tl.tensor, SPARE: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.float32:  # By bfloat16's bits, so that the interpreter tests those.
        value = (half << 16).to(dtype, bitcast=True)
    else:
        value = half.to(tl.int16).to(dtype, bitcast=True)
    return value - (1024 >> SPARE) if dtype == tl.float16 else value


@kernel
def decode(
    at: tl.tensor, block: tl.tensor, INPUTS: tl.constexpr, KIND: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """A block of the rows that start at pointers [rows, 1], in units of `unit`: [rows, BLOCK].

    No code is converted. Its byte is read as a subnormal bfloat16, which is the byte times
    2**-133; the scale makes up for as much of that as it has room for, and the unit for the rest.
    Float16 lacks the range, so there a code goes under an exponent, which is then subtracted.
    """
    BLOCKS: tl.constexpr = (INPUTS + BLOCK.value - 1) // BLOCK.value
    SPARE: tl.constexpr = 0 if KIND == "IQ4_XS" else 8 - _bits(KIND)  # Zeros that end the byte.
    ONE: tl.constexpr = 1.0 if dtype == tl.float16 else 2.0 ** (SPARE - 133)  # A code of 1.
    codes = _codes(at, block, BLOCKS, KIND)
    if dtype == tl.float16:
        codes |= (0x6400 - (SPARE << 10)) * 0x10001
    at += BLOCKS * 8 * _bits(KIND)
    scale = _scales(at, block, BLOCKS, KIND, 1 / (ONE * unit(dtype))).to(dtype)
    if KIND == "Q4_K" or KIND == "Q5_K":
        offset = _minimums(at + block * 4, -1 / unit(dtype)).to(dtype)
    else:
        # Without the cast, Triton would round a bfloat16 constant to six decimals, and so to 0.
        offset = scale * tl.cast(-(128 >> SPARE) * ONE, dtype)
    codes = codes.reshape(at.shape[0], scale.shape[1], 128 // scale.shape[1])
    scale, offset = scale[:, :, None], offset[:, :, None]
    # In this order ptxas pairs the two halves' products without swapping them about.
    high = tl.fma(_value(codes >> 16, SPARE, dtype), scale, offset)
    low = tl.fma(_value(codes, SPARE, dtype), scale, offset)
    return tl.join(low, high).reshape(at.shape[0], BLOCK)


@kernel
def expand_kernel(
    picked: tl.tensor,
    out: tl.tensor,
    rows: int,
    data: tl.tensor,
    stride: int,
    INPUTS: tl.constexpr,
    KIND: tl.constexpr,
    DECODE: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    source, block = tl.minimum(row, rows - 1), tl.program_id(1)
    if picked is not None:
        source = tl.load(picked + source).to(tl.int64)
    dtype: tl.constexpr = out.dtype.element_ty
    weights = DECODE(data + source * stride, block, INPUTS, KIND, dtype) * unit(dtype)
    column = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(out + row * INPUTS + column, weights, mask=(row < rows) & (column < INPUTS))


def expand(planes: Planes, dtype: torch.dtype, picked: Tensor | None = None) -> Tensor:
    """The weights of all the rows, or of those picked."""
    kind, data, inputs = planes.kind, planes.data, planes.inputs
    if kind == "dense":
        return data if picked is None else data.index_select(0, picked)
    rows = planes.outputs if picked is None else len(picked)
    out = data.new_empty(rows, inputs, dtype=dtype)
    grid = cdiv(rows, _EXPAND_ROWS), cdiv(inputs, packing.BLOCK)
    constants = inputs, kind, planes.format.decoder(), _EXPAND_ROWS
    expand_kernel[grid](picked, out, rows, data, data.shape[1], *constants)
    return out

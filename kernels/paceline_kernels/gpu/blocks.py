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
    return int(next(filter(str.isdigit, kind)))


@constant
def _exponent_bits(kind: str) -> int:
    """Of a code that is a float: E4M3 or E2M1. An integer has none."""
    return _bits(kind) // 2 if "FP" in kind else 0


@constant
def _groups(kind: str) -> int:
    """In a block of a `Grouped` format, whose name gives their size. Others have none."""
    return packing.BLOCK // int(kind.split("_")[1][1:]) if "_G" in kind else 0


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
    """IQ4's sixteen levels plus 128, from a table of first hex digits and one of second."""
    shift = (index * 4).to(tl.uint64)
    first = tl.full(index.shape, 0xFDCBA98876543210, tl.uint64) >> shift
    second = tl.full(index.shape, 0x195569D16ADFFD81, tl.uint64) >> shift
    return first.to(tl.int32) << 4 & 0xF0 | second.to(tl.int32) & 0x0F


@kernel
def _codes(at: tl.tensor, block: tl.tensor, BLOCKS: tl.constexpr, KIND: tl.constexpr) -> tl.tensor:
    """Two to a word, each at the top of its half's low byte: [rows, 128]."""
    BITS: tl.constexpr = _bits(KIND)
    LEADING: tl.constexpr = 8 if BITS == 8 else (4 if BITS >= 4 else 2)
    codes = _plane(at, block, LEADING, 8 - LEADING)
    if BITS > LEADING:
        codes |= _plane(at + BLOCKS * 8 * LEADING, block, BITS - LEADING, 8 - BITS)
    if KIND == "IQ4_XS" or KIND == "IQ4_NL":
        codes = _level(codes >> 4 & 15) | _level(codes >> 20) << 16
    return codes


@kernel
def _scales(
    at: tl.tensor, block: tl.tensor, BLOCKS: tl.constexpr, KIND: tl.constexpr, TIMES: tl.constexpr
) -> tl.tensor:
    """[rows, groups], times a power of two."""
    if _groups(KIND):
        words = _load(at + block * _groups(KIND), _groups(KIND))
        if not _exponent_bits(KIND):
            words &= -256
        scales = words.to(tl.float32, bitcast=True) * TIMES
    elif (KIND == "Q8_0" or KIND == "Q5_0") or (KIND == "Q4_0" or KIND == "IQ4_NL"):
        scales = _half(_fields(_load(at + block * 4, 4), 32, 16)) * TIMES
    elif KIND == "Q4_1" or KIND == "Q5_1":
        scales = _half(_load(at + block * 8, 8)) * TIMES
    elif KIND == "MXFP4":
        exponents = _fields(_load(at + block * 2, 2), 32, 8) & 255
        scales = (exponents << 23).to(tl.float32, bitcast=True) * TIMES
    else:
        if KIND == "Q6_K" or KIND == "Q3_K":
            d = tl.load(at + BLOCKS * 4 + block).to(tl.float32, bitcast=True)
            steps = _bytes(at, block).to(tl.int8)
            if KIND == "Q3_K":
                steps -= 32
        elif KIND == "Q2_K":
            d, steps = _half(tl.load(at + BLOCKS * 4 + block)), _bytes(at, block) & 15
        elif KIND == "NVFP4" or KIND == "NVFP4_SCALED":
            # An E4M3, moved into a half, is 256 times too small.
            d = tl.load(at + BLOCKS * 4).to(tl.float32, bitcast=True) * 256
            steps = _half(_bytes(at, block) << 7 & 0x3F80)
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
def _offsets(
    at: tl.tensor,
    block: tl.tensor,
    scale: tl.tensor,
    BLOCKS: tl.constexpr,
    KIND: tl.constexpr,
    ONE: tl.constexpr,
    MIDDLE: tl.constexpr,
) -> tl.tensor:
    """Like `scale`, by which a code of 1 is multiplied as ONE."""
    TIMES: tl.constexpr = 1 / unit(scale.dtype)
    if _groups(KIND):
        zeros = _load(at + block * _groups(KIND), _groups(KIND)) & 255
        offsets = scale.to(tl.float32) * (-ONE / TIMES) * (zeros.to(tl.float32) * TIMES)
    elif KIND == "Q4_1" or KIND == "Q5_1":
        offsets = _half(_load(at + block * 8, 8) >> 16) * TIMES
    elif KIND == "Q2_K":
        steps = _bytes(at, block) >> 4 & 15
        offsets = steps.to(tl.float32) * (_half(tl.load(at + BLOCKS * 4 + block) >> 16) * -TIMES)
    elif KIND == "Q4_K" or KIND == "Q5_K":
        at += block * 4
        steps = _six_bits(tl.load(at + 2), tl.load(at + 3) >> 4)
        offsets = steps.to(tl.float32) * (_half(tl.load(at) >> 16) * -TIMES)
    else:
        # Without the cast, Triton would round a bfloat16 constant to six decimals, and so to 0.
        offsets = scale * tl.cast(-MIDDLE * ONE, scale.dtype)
    return offsets.to(scale.dtype)


@kernel
def _bytes(at: tl.tensor, block: tl.tensor) -> tl.tensor:
    """A block's sixteen, unmasked."""
    return _fields(_load(at + block * 4, 4), 32, 8)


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
def _value(half: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if dtype == tl.float32:  # By bfloat16's bits, so that the interpreter tests those.
        value = (half << 16).to(dtype, bitcast=True)
    else:
        value = half.to(tl.int16).to(dtype, bitcast=True)
    return value


@kernel
def _integers(
    codes: tl.tensor,
    at: tl.tensor,
    block: tl.tensor,
    BLOCKS: tl.constexpr,
    KIND: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """No code is converted. Its byte is read as a subnormal bfloat16, which is the byte times
    2**-133; the scale makes up for as much of that as it has room for, and the unit for the rest.
    Float16 lacks the range, so there a code goes under an exponent, which is then subtracted.
    """
    # Zeros that end the byte.
    SPARE: tl.constexpr = 0 if KIND == "IQ4_XS" or KIND == "IQ4_NL" else 8 - _bits(KIND)
    ONE: tl.constexpr = 1.0 if dtype == tl.float16 else 2.0 ** (SPARE - 133)  # A code of 1.
    if dtype == tl.float16:
        codes |= (0x6400 - (SPARE << 10)) * 0x10001
    scale = _scales(at, block, BLOCKS, KIND, 1 / (ONE * unit(dtype))).to(dtype)
    offset = _offsets(at, block, scale, BLOCKS, KIND, ONE, 128 >> SPARE)[:, :, None]
    codes = codes.reshape(at.shape[0], scale.shape[1], 128 // scale.shape[1])
    # In this order ptxas pairs the two halves' products without swapping them about.
    high, low = _value(codes >> 16, dtype), _value(codes, dtype)
    if dtype == tl.float16:
        high, low = high - (1024 >> SPARE), low - (1024 >> SPARE)
    high = tl.fma(high, scale[:, :, None], offset)
    return tl.join(tl.fma(low, scale[:, :, None], offset), high)


@kernel
def _floats(
    codes: tl.tensor,
    at: tl.tensor,
    block: tl.tensor,
    BLOCKS: tl.constexpr,
    KIND: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """A code's exponent becomes the low bits of a 16-bit float's. The scale mends the bias."""
    OURS: tl.constexpr = _exponent_bits(KIND)
    THEIRS: tl.constexpr = 5 if dtype == tl.float16 else 8
    # Float16 has no room in the scale for all of E2M1's.
    FIRST: tl.constexpr = 256.0 if THEIRS == 5 and OURS == 2 else 1.0
    ONE: tl.constexpr = FIRST * 2.0 ** (2 ** (OURS - 1) - 2 ** (THEIRS - 1))
    codes = (codes & 0x007F007F) << 8 + OURS - THEIRS | (codes & 0x00800080) << 8
    scale = _scales(at, block, BLOCKS, KIND, 1 / (ONE * unit(dtype))).to(dtype)[:, :, None]
    codes = codes.reshape(at.shape[0], scale.shape[1], 128 // scale.shape[1])
    high, low = _value(codes >> 16, dtype), _value(codes, dtype)
    if FIRST != 1:
        high, low = high * FIRST, low * FIRST
    high *= scale
    return tl.join(low * scale, high)


@kernel
def decode(
    at: tl.tensor, block: tl.tensor, INPUTS: tl.constexpr, KIND: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """A block of the rows that start at pointers [rows, 1], in units of `unit`: [rows, BLOCK]."""
    BLOCKS: tl.constexpr = (INPUTS + BLOCK.value - 1) // BLOCK.value
    codes, scales = _codes(at, block, BLOCKS, KIND), at + BLOCKS * 8 * _bits(KIND)
    if _exponent_bits(KIND):
        weights = _floats(codes, scales, block, BLOCKS, KIND, dtype)
    else:
        weights = _integers(codes, scales, block, BLOCKS, KIND, dtype)
    return weights.reshape(at.shape[0], BLOCK)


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

"""The 8-bit codes that `paceline_kernels.cache` defines, in arithmetic that every card has."""

import triton.language as tl

from paceline_kernels.gpu.launch import kernel

UNIT = tl.constexpr(256.0)
"""`widen` gives codes this many times too small, as an E4M3 is when it is moved into a half."""


@kernel
def _nearest(x: tl.tensor) -> tl.tensor:
    """The sum pushes the fraction out, and leaves the nearest integer in the lowest byte."""
    return (x + 12582912.0).to(tl.int32, bitcast=True) & 255


@kernel
def store_heads(
    side: tl.tensor,
    scales: tl.tensor,
    head: tl.tensor,
    x: tl.tensor,
    kept: tl.tensor,
    DIM: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    """Those `kept` of the heads [n, 1] of a cache, from `x`, which is zero beyond DIM."""
    dim = tl.arange(0, x.shape[1])[None, :]
    if scales is not None:
        FP8: tl.constexpr = side.dtype.element_ty == tl.uint8
        x = x.to(tl.float32)
        scale = tl.maximum(tl.max(tl.abs(x), axis=1)[:, None], 1e-20) / (448 if FP8 else 127)
        tl.store(scales + 2 * head + SIDE, scale, mask=kept)
        x /= scale
        if FP8:
            size = tl.abs(x)
            bits = size.to(tl.int32, bitcast=True)
            normal = (bits + 0x7FFFF + (bits >> 20 & 1) >> 20) - (120 << 3)
            x = tl.where(size < 2**-6, _nearest(size * 512), normal) | tl.where(x < 0, 128, 0)
        else:
            x = _nearest(x)
    tl.store(side + head * DIM + dim, x, mask=kept & (dim < DIM))


@kernel
def widen(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Exactly, in any type of float. What is not a code stays as it is."""
    if stored.dtype == tl.uint8:
        bits = stored.to(tl.int8, bitcast=True).to(tl.int16) << 7 & -0x4080
        wide = bits.to(tl.int16).to(tl.float16, bitcast=True).to(dtype)
    elif stored.dtype == tl.int8:
        wide = (stored.to(tl.float32) * (1 / UNIT)).to(dtype)
    else:
        wide = stored
    return wide

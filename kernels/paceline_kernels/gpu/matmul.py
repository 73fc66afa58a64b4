"""Matmul straight from packed weights, in one launch, for one matrix or for each row's experts."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from paceline_kernels.formats import Planes
from paceline_kernels.gpu.blocks import BLOCK, expand, unit
from paceline_kernels.gpu.launch import cdiv, constant, kernel, programs_to_fill
from paceline_kernels.gpu.rows import finish, gate, rms_norm
from paceline_kernels.reference import Activation, Norm

MAX_ROWS = 256
"""Beyond this, decoding a matrix once for cuBLAS is cheaper than decoding it for every tile."""
_MAX_SPLITS = 8


class Tile(NamedTuple):
    """What one program takes, and with what."""

    rows: int
    outputs: int = 64
    warps: int = 4
    stages: int = 3
    registers: int | None = 255
    """Unless told, ptxas spills a narrow tile to fit one more. If told, it spills a wide one."""


_TILES = (Tile(8), Tile(16), Tile(32, 128, 8, 2, 168), Tile(64, 128, 8, 2, None))


class Groups(NamedTuple):
    """For each expert, the (row, rank) pairs that chose it, numbered `row * chosen + rank`."""

    members: Tensor
    counts: Tensor
    pairs_per_input: int


@constant
def _halved(kind: str, rows: int) -> bool:
    """Whether a tile's rows take two dots, which makes Triton give each warp weights of its own.

    It would share one wide dot's rows among warps that all decode the same weights, and spill.
    Cards that multiply by warp groups do neither.
    """
    if kind == "dense" or rows <= 16:
        return False
    return triton.knobs.runtime.interpret or tl.target_info.current_target().arch // 10 in (8, 12)


@kernel
def _product(
    weights: tl.tensor,
    x: tl.tensor,
    sources: tl.tensor,
    split: tl.tensor,
    splits: int,
    INPUTS: tl.constexpr,
    KIND: tl.constexpr,
    DECODE: tl.constexpr,
) -> tl.tensor:
    """Of the weights that start at pointers [n, 1] and the rows [1, m] of x, over a split: [n, m].

    A row of -1 is zeros.
    """
    dtype: tl.constexpr = x.dtype.element_ty
    STEP: tl.constexpr = 64 if KIND == "dense" else BLOCK.value
    STEPS: tl.constexpr = (INPUTS + STEP - 1) // STEP
    HALVED: tl.constexpr = _halved(KIND, sources.shape[1])
    if HALVED:
        sources, others = sources.reshape(1, sources.shape[1] // 2, 2).split()
    total = tl.full([weights.shape[0], sources.shape[1]], 0, tl.float32)
    other_total = total
    for step in range(split * STEPS // splits, (split + 1) * STEPS // splits):
        column = step * STEP + tl.arange(0, STEP)
        exists = (column < INPUTS) | (INPUTS % STEP == 0)
        if KIND == "dense":
            tile = tl.load(weights + column[None, :], mask=exists[None, :], other=0.0)
        else:
            tile = DECODE(weights, step, INPUTS, KIND, dtype)
        total = _dot(tile, x + column, exists, sources, total, INPUTS)
        if HALVED:
            other_total = _dot(tile, x + column, exists, others, other_total, INPUTS)
    if HALVED:
        total = tl.join(total, other_total).reshape(total.shape[0], 2 * total.shape[1])
    return total if KIND == "dense" else total * unit(dtype)


@kernel
def _dot(
    tile: tl.tensor,
    x: tl.tensor,
    exists: tl.tensor,
    sources: tl.tensor,
    total: tl.tensor,
    INPUTS: tl.constexpr,
) -> tl.tensor:
    """The weights are the left operand, which tensor cores can take from registers."""
    fed = tl.load(x[:, None] + sources * INPUTS, mask=exists[:, None] & (sources >= 0), other=0.0)
    return tl.dot(tile, fed, total, input_precision="ieee")


@kernel
def _add_up(partials: tl.tensor, row: tl.tensor, rows: int, splits: int) -> tl.tensor:
    """Four loads are in flight at a time. They skip L1, which other programs' stores miss."""
    total = tl.full(partials.shape, 0, tl.float32)
    for first in range(0, splits, 4):
        for each in tl.static_range(4):
            at = partials + (first + each) * partials.shape[0] * partials.shape[1]
            stored = row < tl.where(first + each < splits, rows, 0)
            total += tl.load(at, mask=stored, other=0.0, cache_modifier=".cg")
    return total


@kernel
def matmul_kernel(
    x: tl.tensor,
    parts: tl.tuple,
    decoders: tl.tuple,
    bias: tl.tensor,
    shifts: tl.tensor,
    out: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    partials: tl.tensor,
    arrivals: tl.tensor,
    rows: int,
    splits: int,
    PARTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The grid is (rows, outputs, splits of the inputs or else experts).

    PARTS gives each part's kind, first column, number of columns and stride.
    """
    row, split, expert = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[None, :], 0, 0
    if members is None:
        real, destination, split = row < rows, row.to(tl.int64), tl.program_id(2)
    else:
        expert = tl.program_id(2).to(tl.int64)
        count = tl.load(counts + expert)
        if tl.program_id(0) * BLOCK_M >= count:
            return
        real = row < count
        destination = tl.load(members + expert * rows + row, mask=real, other=0).to(tl.int64)
    sources = tl.where(real, destination // PAIRS_PER_INPUT, -1)

    # Gated, a tile takes turns between the gate's columns and those that they multiply.
    WAYS: tl.constexpr = 1 if GATED is None else 2
    place = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
    column = tl.minimum(place // WAYS, OUTPUTS - 1) + place % WAYS * OUTPUTS
    total = tl.full([BLOCK_N, BLOCK_M], 0, tl.float32)
    for part in tl.static_range(len(PARTS)):
        own = tl.minimum(tl.maximum(column - PARTS[part][1], 0), PARTS[part][2] - 1)
        weights = parts[part] + (expert * PARTS[part][2] + own.to(tl.int64)) * PARTS[part][3]
        inside = own + PARTS[part][1] == column
        if len(PARTS) == 1:
            total = _product(
                weights, x, sources, split, splits, INPUTS, PARTS[part][0], decoders[part]
            )
        elif tl.max(inside.to(tl.int32)):
            product = _product(
                weights, x, sources, split, splits, INPUTS, PARTS[part][0], decoders[part]
            )
            if WAYS == 2 or PARTS[part][1] % BLOCK_N:  # An earlier part may have some of this tile.
                product = tl.where(inside, product, total)
            total = product

    if partials is not None:
        # Whichever split of a tile ends last adds them all up, in their own order. None waits.
        tile = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
        partials += tile.to(tl.int64) * splits * BLOCK_M * BLOCK_N
        partials += row % BLOCK_M * BLOCK_N + tl.arange(0, BLOCK_N)[:, None]
        tl.store(partials + split * BLOCK_M * BLOCK_N, total, mask=real)
        tl.debug_barrier()  # One thread speaks for the program, so all must have stored.
        if tl.atomic_add(arrivals + tile, 1, sem="acq_rel", scope="gpu") < splits - 1:
            return
        tl.store(arrivals + tile, 0)  # For the next launch, or the graph's next replay.
        total = _add_up(partials, row, rows, splits)

    if bias is not None:
        total += tl.load(bias + expert * WAYS * OUTPUTS + column).to(tl.float32)
    if shifts is not None:
        total += tl.load(shifts + destination * WAYS * OUTPUTS + column, mask=real).to(tl.float32)
    if GATED is not None:
        first, second = total.reshape(BLOCK_N // 2, 2, BLOCK_M).permute(0, 2, 1).split()
        total = gate(first, second, GATED)
    output = tl.program_id(1) * (BLOCK_N // WAYS) + tl.arange(0, BLOCK_N // WAYS)[:, None]
    out, real = out + destination * OUTPUTS + output, real & (output < OUTPUTS)
    if ADD:
        total += tl.load(out, mask=real, other=0.0).to(tl.float32)
    tl.store(out, total, mask=real)


class Matmul:
    """Matrices side by side, with the bias and the gate that follow them.

    If `deterministic`, every batch runs the same compiled kernel with the same splits, so a row's
    sums depend on the row alone. Two streams must not run one `Matmul` at the same time.
    """

    def __init__(
        self,
        parts: Sequence[Planes],
        bias: Tensor | None,
        gated: Activation | None,
        deterministic: bool,
    ) -> None:
        self.parts = [_join(list(alike)) for _, alike in groupby(parts, lambda part: part.kind)]
        self.dense = [part.kind for part in self.parts] == ["dense"]
        self.bias, self.gated, self.deterministic = bias, gated, deterministic
        described, self._columns = [], 0
        for part in self.parts:
            kind = tl.constexpr(part.kind)  # Triton 3.7 takes no bare string in a tuple.
            described.append((kind, self._columns, part.outputs, part.data.shape[-1]))
            self._columns += part.outputs
        self.outputs = self._columns // (2 if gated else 1)
        self._described, self._data = tuple(described), tuple(part.data for part in self.parts)
        # Not within PARTS, where Triton's cache would not notice a change to their source.
        self._decoders = tuple(part.format.decoder() for part in self.parts)
        # With several parts a tile holds two sums, for which the widest has no registers.
        self._tiles = _TILES[:-1] if described[1:] else _TILES
        self._programs = programs_to_fill(parts[0].data.device)
        # Only fewer tiles than that are split, though at a fixed tile each run of rows has its own.
        size = self._programs * (MAX_ROWS // 16 if deterministic else 1)
        self._arrivals = parts[0].data.new_zeros(size, dtype=torch.int32)

    def plan(self, rows: int, dtype: torch.dtype) -> tuple[Tile, int]:
        """The tile, and the splits of the inputs. They fix the order of every sum."""
        if dtype == torch.float32:  # Off the tensor cores, weights pass through shared memory.
            tile = Tile(16, stages=1)
        elif self.deterministic:
            tile = Tile(64, registers=None) if self.dense else Tile(16)
        else:
            tile = next((each for each in self._tiles if each.rows >= rows), self._tiles[-1])
        tiles = cdiv(self._columns, tile.outputs)
        tiles *= 1 if self.deterministic else cdiv(rows, tile.rows)
        most = min(_MAX_SPLITS, cdiv(self.parts[0].inputs, BLOCK.value))
        return tile, min(cdiv(self._programs, tiles), most)

    def __call__(self, x: Tensor, out: Tensor, add: bool, shifts: Tensor | None = None) -> None:
        """For at most MAX_ROWS rows."""
        tile, splits = self.plan(len(x), x.dtype)
        self._launch(x, out, add, tile, len(x), splits, shifts=shifts)

    def grouped(self, x: Tensor, groups: Groups, dtype: torch.dtype) -> Tensor:
        """Through a stack of matrices: [pairs, outputs]."""
        (experts, rows), pairs = groups.members.shape, len(x) * groups.pairs_per_input
        out = x.new_empty(pairs, self.outputs, dtype=dtype)
        # Room for twice an even share. A busier expert takes more tiles.
        tile, _ = self.plan(min(rows, cdiv(2 * pairs, experts)), x.dtype)
        self._launch(x, out, False, tile, rows, 1, groups)
        return out

    def _launch(
        self,
        x: Tensor,
        out: Tensor,
        add: bool,
        tile: Tile,
        rows: int,
        splits: int,
        groups: Groups | None = None,
        shifts: Tensor | None = None,
    ) -> None:
        tiles = cdiv(rows, tile.rows), cdiv(self._columns, tile.outputs)
        members, counts, pairs_per_input = groups or (None, None, 1)
        partials = arrivals = None
        if splits > 1:
            assert tiles[0] * tiles[1] <= len(self._arrivals)
            partials = x.new_empty(*tiles, splits, tile.rows, tile.outputs, dtype=torch.float32)
            arrivals = self._arrivals
        matmul_kernel[*tiles, splits if counts is None else len(counts)](
            *(x, self._data, self._decoders, self.bias, shifts, out),
            *(members, counts, partials, arrivals, rows, splits),
            *(self._described, x.shape[1], self.outputs, self.gated, add, pairs_per_input),
            *(tile.rows, tile.outputs),
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=tile.registers,
        )


class TritonLinear:
    """Unquantised weights go to cuBLAS, which already reads them at the memory's speed.

    It chooses the order of its sums by the batch, so a deterministic one never calls it.
    """

    def __init__(
        self,
        parts: Sequence[Planes],
        norm: Norm | None,
        bias: Tensor | None,
        gated: Activation | None,
        deterministic: bool = False,
    ) -> None:
        self._norm, self._matmul = norm, Matmul(parts, bias, gated, deterministic)

    def __call__(
        self, x: Tensor, add_to: Tensor | None = None, shifts: Tensor | None = None
    ) -> Tensor:
        x, matmul, add = rms_norm(x, self._norm).contiguous(), self._matmul, add_to is not None
        in_cublas = not matmul.deterministic and (matmul.dense or len(x) > MAX_ROWS)
        if in_cublas and len(matmul.parts) == 1 and not matmul.gated:
            weight = expand(matmul.parts[0], x.dtype)
            if shifts is not None:
                add_to = shifts if add_to is None else add_to.add_(shifts)
            if add_to is None:
                return functional.linear(x, weight, matmul.bias)
            add_to.addmm_(x, weight.T)
            return add_to if matmul.bias is None else add_to.add_(matmul.bias)
        out = x.new_empty(len(x), matmul.outputs) if add_to is None else add_to
        if in_cublas:
            products = [functional.linear(x, expand(part, x.dtype)) for part in matmul.parts]
            product = torch.cat(products, dim=1) if products[1:] else products[0]
            finish(
                product if shifts is None else product.add_(shifts),
                matmul.bias,
                matmul.gated,
                out,
                add,
            )
        else:
            for first in range(0, len(x), MAX_ROWS):
                rows = slice(first, first + MAX_ROWS)
                matmul(x[rows], out[rows], add, None if shifts is None else shifts[rows])
        return out


def _join(parts: list[Planes]) -> Planes:
    if len(parts) == 1:
        return parts[0]
    return parts[0]._replace(data=torch.cat([part.data for part in parts], dim=-2))

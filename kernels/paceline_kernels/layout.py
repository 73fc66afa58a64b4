"""The shape of a ragged batch: which rows belong to which sequence, and what each may see."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

PAGE_SIZE = 16


@dataclass(frozen=True, slots=True)
class Segment:
    """One sequence's new rows: a tree that hangs from its `cached` earlier positions.

    `parents[i]` is the row above row `i`, always an earlier one, or -1 for row 0. Row `i` is
    stored in the sequence's slot `cached + i`, and sits at position `cached` plus its depth.
    """

    pages: Sequence[int]
    cached: int
    parents: Sequence[int]
    seat: int = 0
    """Which of the fixed-size memories is the sequence's: recurrent states, and window rings."""
    settled: bool = False
    """Whether this is a chain that will be kept whole, so that recurrent states may move on."""


def chain(rows: int) -> range:
    """The parents of a tree without branches: a prompt chunk, a chain of drafts or a plain row."""
    return range(-1, rows - 1)


def pages_for(slots: int) -> int:
    return -(-slots // PAGE_SIZE)


def slots_of(pages: Sequence[int], indices: Sequence[int]) -> list[int]:
    """Where in the cache a sequence's slots lie."""
    return [pages[index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE for index in indices]


def _walk(parents: Sequence[int]) -> tuple[list[int], list[int], list[int]]:
    """Each row's depth, and when a depth-first walk enters and leaves it."""
    rows = len(parents)
    sizes, depths, enters, taken = [1] * rows, [0] * rows, [0] * rows, [1] * rows
    for row in range(rows - 1, 0, -1):
        sizes[parents[row]] += sizes[row]
    for row in range(1, rows):
        parent = parents[row]
        depths[row] = depths[parent] + 1
        enters[row] = enters[parent] + taken[parent]
        taken[parent] += sizes[row]
    return depths, enters, [enter + size for enter, size in zip(enters, sizes, strict=True)]


class ByRow(NamedTuple):
    positions: Tensor
    slots: Tensor
    enters: Tensor
    exits: Tensor
    parents: Tensor


class BySegment(NamedTuple):
    starts: Tensor
    """Each segment's first row, and then the number of rows."""
    cached: Tensor
    seats: Tensor
    settled: Tensor
    tables: Tensor
    """[segments, table_width] pages."""


class Layout:
    """Segments flattened into one int32 tensor, which every back end reads.

    The tree mask is two numbers a row: within a segment, row `j` is row `i` or an ancestor of it
    exactly when `enters[j] <= enters[i] < exits[j]`. Prompts, chains and trees all go through this
    one rule, and there is no mask matrix whose width could be misread.
    """

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self.segments = segments
        self.table_width = max(len(segment.pages) for segment in segments)
        positions, slots, enters, exits, parents, tables = (array("i") for _ in range(6))
        starts = array("i", [0])
        for segment in segments:
            depths, entered, left = _walk(segment.parents)
            positions.extend([segment.cached + depth for depth in depths])
            slots.extend(slots_of(segment.pages, range(segment.cached, segment.cached + len(left))))
            enters.extend(entered)
            exits.extend(left)
            parents.extend(segment.parents)
            starts.append(len(slots))
            tables.extend([*segment.pages, *[0] * (self.table_width - len(segment.pages))])
        self.rows = len(slots)
        ends = [end for end, each in zip(starts[1:], segments, strict=True) if not each.settled]
        self.unsettled_rows = max(ends, default=0)
        """How many leading rows it takes to cover every segment that is not settled."""
        self.last_position = max(positions)
        self.last_page = max(tables)
        self.row_starts = starts.tolist()
        packed = positions + slots + enters + exits + parents + starts
        packed.extend([segment.cached for segment in segments])
        packed.extend([segment.seat for segment in segments])
        packed.extend([segment.settled for segment in segments])
        self.packed = torch.frombuffer(packed + tables, dtype=torch.int32).to(device)

    @cached_property
    def by_row(self) -> ByRow:
        return ByRow(*self.packed[: 5 * self.rows].view(5, -1))

    @cached_property
    def by_segment(self) -> BySegment:
        count = len(self.segments)
        sizes = [count + 1, count, count, count, count * self.table_width]
        starts, cached, seats, settled, tables = self.packed[5 * self.rows :].split(sizes)
        return BySegment(starts, cached, seats, settled, tables.view(count, -1))

    def rows_of(self, segment: int) -> slice:
        return slice(*self.row_starts[segment : segment + 2])

    def ancestors(self, segment: int) -> Tensor:
        """The mask as a matrix, for the reference: whether row `j` is row `i` or above it."""
        rows = self.rows_of(segment)
        enters, exits = self.by_row.enters[rows], self.by_row.exits[rows]
        return (enters <= enters[:, None]) & (enters[:, None] < exits)

"""The shape of a ragged batch: which rows belong to which sequence, and what each may see."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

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


def chain(rows: int) -> range:
    """The parents of a tree without branches: a prompt chunk, a chain of drafts or a plain row."""
    return range(-1, rows - 1)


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


class Layout:
    """Segments flattened into one int32 tensor, which every back end reads.

    The tree mask is two numbers a row: within a segment, row `j` is row `i` or an ancestor of it
    exactly when `enters[j] <= enters[i] < exits[j]`. Prompts, chains and trees all go through this
    one rule, and there is no mask matrix whose width could be misread.
    """

    def __init__(self, segments: Sequence[Segment], device: torch.device) -> None:
        self.segments = segments
        self.table_width = max(len(segment.pages) for segment in segments)
        positions, slots, enters, exits, tables = (array("i") for _ in range(5))
        starts = array("i", [0])
        for segment in segments:
            depths, entered, left = _walk(segment.parents)
            positions.extend([segment.cached + depth for depth in depths])
            slots.extend(slots_of(segment.pages, range(segment.cached, segment.cached + len(left))))
            enters.extend(entered)
            exits.extend(left)
            starts.append(len(slots))
            tables.extend([*segment.pages, *[0] * (self.table_width - len(segment.pages))])
        cached = array("i", [segment.cached for segment in segments])
        self.rows = len(slots)
        self.last_position = max(positions)
        self.last_page = max(tables)
        self.row_starts = starts.tolist()
        packed = positions + slots + enters + exits + starts + cached + tables
        self.packed = torch.frombuffer(packed, dtype=torch.int32).to(device)

    def by_row(self) -> tuple[Tensor, ...]:
        """`positions`, `slots`, `enters` and `exits`, each [rows]."""
        return self.packed[: 4 * self.rows].view(4, -1).unbind()

    def by_segment(self) -> tuple[Tensor, Tensor, Tensor]:
        """Row `starts` [segments + 1], `cached` [segments] and page `tables` [segments, width]."""
        count = len(self.segments)
        rest = self.packed[4 * self.rows :]
        return (
            rest[: count + 1],
            rest[count + 1 : 2 * count + 1],
            rest[2 * count + 1 :].view(count, -1),
        )

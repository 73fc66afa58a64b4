"""The shape of a ragged batch: which rows belong to which sequence, and what each may see."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

PAGE_SIZE = 16
MAX_TREE_ROWS = 256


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

    def depth(self, row: int) -> int:
        return row if self.settled else len(self.path_to(row)) - 1

    def path_to(self, row: int) -> list[int]:
        path = [row]
        while path[-1] > 0:
            path.append(self.parents[path[-1]])
        return path[::-1]

    def walk(self, tokens: Sequence[int], token_after: Callable[[int], int]) -> int:
        """From the root, follow the child that holds the chosen token. Returns the last row."""
        if self.settled:
            return len(self.parents) - 1
        children = {edge: row for row, edge in enumerate(zip(self.parents, tokens, strict=True))}
        row = 0
        while (edge := (row, token_after(row))) in children:
            row = children[edge]
        return row

    def in_ring(self, size: int) -> "Segment":
        """The same rows in a cache where each seat has `size` pages, used round and round."""
        count, ring = pages_for(self.cached + len(self.parents)), range(size)
        return replace(
            self, pages=([self.seat * size + page for page in ring] * (count // size + 1))[:count]
        )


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
    table_starts: Tensor
    """Where in `tables` each segment's pages begin, and then where the last one's end."""
    tables: Tensor


class Layout:
    """Segments flattened into one int32 tensor, which every back end reads.

    The tree mask is two numbers a row: within a segment, row `j` is row `i` or an ancestor of it
    exactly when `enters[j] <= enters[i] < exits[j]`. Prompts, chains and trees all go through this
    one rule, and there is no mask matrix whose width could be misread.
    """

    def __init__(
        self, segments: Sequence[Segment], device: torch.device, rows: int = 0, count: int = 0
    ) -> None:
        """Padded to `rows` with rows whose slot is -1, and to `count` with empty segments."""
        self.segments = segments
        positions, slots, enters, exits, parents, tables = (array("i") for _ in range(6))
        starts, table_starts = array("i", [0]), array("i", [0])
        self.unsettled_rows = 0
        """How many leading rows it takes to cover every segment that is not settled."""
        for segment in segments:
            depths, entered, left = _walk(segment.parents)
            positions.extend([segment.cached + depth for depth in depths])
            slots.extend(slots_of(segment.pages, range(segment.cached, segment.cached + len(left))))
            enters.extend(entered)
            exits.extend(left)
            parents.extend(segment.parents)
            tables.extend(segment.pages)
            starts.append(len(slots))
            table_starts.append(len(tables))
            self.unsettled_rows = self.unsettled_rows if segment.settled else len(slots)
        self.rows, self.count = max(rows, len(slots)), max(count, len(segments))
        self.longest = max((len(segment.parents) for segment in segments), default=0)
        self.table_width = max((len(segment.pages) for segment in segments), default=0)
        self.last_position, self.last_page = max(positions, default=0), max(tables, default=0)
        self.row_starts, self.row_positions = starts.tolist(), positions

        packed, empty = array("i"), self.count - len(segments)
        for column, filler in ((positions, 0), (slots, -1), (enters, 0), (exits, 0), (parents, 0)):
            packed += column + array("i", [filler]) * (self.rows - len(column))
        packed += starts + starts[-1:] * empty
        packed.extend([segment.cached for segment in segments] + [0] * empty)
        packed.extend([segment.seat for segment in segments] + [0] * empty)
        packed.extend([segment.settled for segment in segments] + [1] * empty)
        packed += table_starts + table_starts[-1:] * empty + tables
        self.packed = torch.frombuffer(packed, dtype=torch.int32).to(device, non_blocking=True)
        self._ringed: Layout | None = None

    @staticmethod
    def capacity(rows: int, count: int, pages: int) -> int:
        """The length of `packed`, with this many pages in all its tables."""
        return 5 * rows + 5 * count + 2 + pages

    @cached_property
    def by_row(self) -> ByRow:
        return ByRow(*self.packed[: 5 * self.rows].view(5, -1))

    @cached_property
    def by_segment(self) -> BySegment:
        count, rest = self.count, self.packed[5 * self.rows :]
        sizes = [count + 1, count, count, count, count + 1]
        return BySegment(*rest.split([*sizes, len(rest) - sum(sizes)]))

    @cached_property
    def page_table(self) -> Tensor:
        """[count, table_width], filled out with page 0."""
        starts, tables = self.by_segment.table_starts[:, None], self.by_segment.tables
        at = starts[:-1] + torch.arange(self.table_width, device=tables.device)
        return tables[at.clamp(max=len(tables) - 1)] * (at < starts[1:])

    @cached_property
    def chains_only(self) -> bool:
        return all(
            each.depth(len(each.parents) - 1) == len(each.parents) - 1 for each in self.segments
        )

    def in_rings(self, size: int) -> "Layout":
        """As sliding layers see it."""
        if self._ringed is None:
            segments = [segment.in_ring(size) for segment in self.segments]
            self._ringed = Layout(segments, self.packed.device, self.rows, self.count)
        return self._ringed

    def rows_of(self, segment: int) -> slice:
        return slice(*self.row_starts[segment : segment + 2])

    def ancestors(self, segment: int) -> Tensor:
        """The mask as a matrix, for the reference: whether row `j` is row `i` or above it."""
        rows = self.rows_of(segment)
        enters, exits = self.by_row.enters[rows], self.by_row.exits[rows]
        return (enters <= enters[:, None]) & (enters[:, None] < exits)


class StaticLayout(Layout):
    """Whatever padded layout lies in a buffer. Of that the host knows only the bounds."""

    chains_only = False

    def __init__(
        self, packed: Tensor, rows: int, count: int, table_width: int, ringed: Tensor | None = None
    ) -> None:
        self.packed, self.rows, self.count, self.table_width = packed, rows, count, table_width
        self.longest, self.unsettled_rows = rows, rows if rows > 1 else 0
        self._ringed = None if ringed is None else StaticLayout(ringed, rows, count, table_width)

"""The shape of a ragged batch: which rows belong to which sequence, and what each may see."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from paceline_kernels.transfers import upload, words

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
    state_slot: int = 0
    """Which of the fixed-size memories is the sequence's: recurrent states, and window rings."""
    settled: bool = False
    """Whether this is a chain that will be kept whole, so that recurrent states may move on."""
    adapter: int = 0
    """The number of its LoRA adapter. The base model is 0."""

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
        """The same rows in a cache where each state slot has `size` pages, used round and round."""
        count, ring = pages_for(self.cached + len(self.parents)), range(size)
        return replace(
            self,
            pages=([self.state_slot * size + page for page in ring] * (count // size + 1))[:count],
        )


def chain(rows: int) -> range:
    """The parents of a tree without branches: a prompt chunk, a chain of drafts or a plain row."""
    return range(-1, rows - 1)


def pages_for(slots: int) -> int:
    return -(-slots // PAGE_SIZE)


def slots_of(pages: Sequence[int], indices: Sequence[int]) -> list[int]:
    """Where in the cache a sequence's slots lie."""
    return [pages[index // PAGE_SIZE] * PAGE_SIZE + index % PAGE_SIZE for index in indices]


class Tree(NamedTuple):
    """Each row's depth, and when a depth-first walk enters and leaves it."""

    depths: "array[int]"
    enters: "array[int]"
    exits: "array[int]"
    parents: "array[int]"


def tree_of(parents: Sequence[int]) -> Tree:
    return _tree_of(parents if isinstance(parents, range) else tuple(parents))


@lru_cache(256)
def _tree_of(parents: Sequence[int]) -> Tree:
    rows = len(parents)
    if parents == chain(rows):
        depths = array("i", range(rows))
        return Tree(depths, depths, array("i", [rows]) * rows, array("i", parents))
    sizes, levels, enters, taken = [1] * rows, [0] * rows, [0] * rows, [1] * rows
    for row in range(rows - 1, 0, -1):
        sizes[parents[row]] += sizes[row]
    for row in range(1, rows):
        parent = parents[row]
        levels[row] = levels[parent] + 1
        enters[row] = enters[parent] + taken[parent]
        taken[parent] += sizes[row]
    exits = [enter + size for enter, size in zip(enters, sizes, strict=True)]
    return Tree(*(array("i", column) for column in (levels, enters, exits, parents)))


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
    state_slots: Tensor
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
        self.segments, self.device = segments, device
        positions: list[int] = []
        slots: list[int] = []
        enters, exits, parents, tables = array("i"), array("i"), array("i"), array("i")
        starts, table_starts = [0], [0]
        self.longest = self.table_width = 0
        self.unsettled_rows = 0
        """How many leading rows it takes to cover every segment that is not settled."""
        for segment in segments:
            tree, cached, pages = tree_of(segment.parents), segment.cached, segment.pages
            positions += [cached + depth for depth in tree.depths]
            slots += slots_of(pages, range(cached, cached + len(tree.depths)))
            enters += tree.enters
            exits += tree.exits
            parents += tree.parents
            tables.extend(pages)
            starts.append(len(slots))
            table_starts.append(len(tables))
            self.longest = max(self.longest, len(tree.depths))
            self.table_width = max(self.table_width, len(pages))
            self.unsettled_rows = self.unsettled_rows if segment.settled else len(slots)
        self.rows, self.count = max(rows, len(slots)), max(count, len(segments))
        self.row_starts, self.row_positions, self._tables = starts, positions, tables

        spare, empty = self.rows - len(slots), self.count - len(segments)
        self.words = array("i", positions + [0] * spare + slots + [-1] * spare)
        """What `packed` holds, on the host."""
        filler = array("i", [0]) * spare
        self.words += enters + filler + exits + filler + parents + filler
        self.words.fromlist(
            [
                *starts + starts[-1:] * empty,
                *[segment.cached for segment in segments] + [0] * empty,
                *[segment.state_slot for segment in segments] + [0] * empty,
                *[segment.settled for segment in segments] + [1] * empty,
                *table_starts + table_starts[-1:] * empty,
            ]
        )
        self.words += tables
        self._ringed: Layout | None = None

    @cached_property
    def packed(self) -> Tensor:
        return upload(words(self.words), self.device)

    @cached_property
    def last_position(self) -> int:
        return max(self.row_positions, default=0)

    @cached_property
    def last_page(self) -> int:
        return max(self._tables, default=0)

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
        trees = (tree_of(each.parents) for each in self.segments)
        return all(tree.depths[-1] == len(tree.depths) - 1 for tree in trees)

    @property
    def row_adapters(self) -> list[int]:
        own = [each.adapter for each in self.segments for _ in each.parents]
        return own + [0] * (self.rows - len(own))

    @cached_property
    def adapters(self) -> Tensor | None:
        """Each row's, unless all rows are the base model's."""
        adapted = any(each.adapter for each in self.segments)
        return upload(words(self.row_adapters), self.device) if adapted else None

    @cached_property
    def rows_by_adapter(self) -> dict[int, Tensor]:
        numbers = torch.tensor(self.row_adapters)
        present = {each.adapter for each in self.segments} - {0}
        return {each: (numbers == each).nonzero()[:, 0].to(self.device) for each in present}

    def in_rings(self, size: int) -> "Layout":
        """As sliding layers see it."""
        if self._ringed is None:
            segments = [segment.in_ring(size) for segment in self.segments]
            self._ringed = Layout(segments, self.device, self.rows, self.count)
        return self._ringed

    def rows_of(self, segment: int) -> slice:
        return slice(*self.row_starts[segment : segment + 2])

    def ancestors(self, segment: int) -> Tensor:
        """The mask as a matrix, for the reference: whether row `j` is row `i` or above it."""
        rows = self.rows_of(segment)
        enters, exits = self.by_row.enters[rows], self.by_row.exits[rows]
        return (enters <= enters[:, None]) & (enters[:, None] < exits)


class Shape(NamedTuple):
    """Bounds on the layouts that one graph serves."""

    rows: int
    segments: int
    longest: int
    """The most rows in a segment. Segments of one row must be settled."""
    adapted: bool = False
    """Whether rows may have adapters."""


class StaticLayout(Layout):
    """Whatever padded layout lies in a buffer. Of that the host knows only the bounds."""

    chains_only = False

    def __init__(
        self,
        packed: Tensor,
        shape: Shape,
        table_width: int,
        ringed: Tensor | None = None,
        adapters: Tensor | None = None,
    ) -> None:
        self.packed, self.table_width = packed, table_width
        self.rows, self.count, self.longest, adapted = shape
        self.adapters = adapters[: shape.rows] if adapted and adapters is not None else None
        self.unsettled_rows = shape.rows if shape.longest > 1 else 0
        self._ringed = None if ringed is None else StaticLayout(ringed, shape, table_width)

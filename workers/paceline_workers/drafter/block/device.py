"""Block drafting on a GPU: a graph for new context, and one for the block and its search."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from paceline_kernels.graphs import ROW_BUCKETS, Graphs, bucket, power_of_two
from paceline_kernels.layout import Layout, Segment, Shape, StaticLayout, chain, pages_for
from paceline_kernels.noise import NOISE_WORDS
from paceline_kernels.transfers import Download, load, upload, words
from paceline_workers.drafter.beam import Beam, best_chains, search
from paceline_workers.drafter.block.host import BlockDrafter
from paceline_workers.drafter.block.levels import HeadLevels
from paceline_workers.drafter.proposer import MIN_GUESSES, Context, Guesser, Wanted
from paceline_workers.link.futures import FutureTokens
from paceline_workers.link.messages import Draft
from paceline_workers.models.dflash import DFlashModel

_WIDTHS = (MIN_GUESSES, 16, 32, 256)
_MAX_BEAM = 32
_MAX_ROWS = ROW_BUCKETS[-1]


class Search(NamedTuple):
    width: int
    """Guesses kept after each path. At 0, the result is the best chain alone."""
    beam: int = 1
    """Paths kept at each depth."""


_BEST_CHAIN = Search(0)


class DeviceDrafter(BlockDrafter):
    def __init__(self, model: DFlashModel, graphs: bool, max_rows: int = _MAX_ROWS) -> None:
        """`max_rows` bounds the rows whose logits exist at the same time."""
        super().__init__(model)
        self._max_rows = max_rows
        device, self._table_width = model.backend.device, pages_for(model.positions)
        self._graphs = Graphs[Sequence[Tensor]](device) if graphs else None
        # Requests may share their pages, so the cache's size does not bound their tables.
        rows, count = max(_MAX_ROWS, model.config.block_size), self._at_once(_BEST_CHAIN)
        size = Layout.capacity(rows, count, count * self._table_width) + rows * (1 + NOISE_WORDS)
        self._inputs = torch.zeros(size, dtype=torch.int32, device=device)
        features = torch.zeros(_MAX_ROWS, self.contexts.feature_width)
        self._features = model.backend.activations(features)

    @property
    def shapes(self) -> list[tuple[int, Search]]:
        """Every number of requests and kind of search that a pass can have, the largest first."""
        searches = {_BEST_CHAIN, Search(MIN_GUESSES), *map(self._tree_search, _WIDTHS)}
        return sorted(
            ((2**n, each) for each in searches for n in range(self._at_once(each).bit_length())),
            key=lambda shape: (shape[0] * shape[1].beam, shape),
            reverse=True,
        )

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Compile every kernel now, since a drafter that is silent for seconds counts as dead."""
        if self.model.backend.device.type != "cuda":
            return
        for count, each in self.shapes:
            self._pass([], count, each)
        most = min(_MAX_ROWS + 1, self.model.positions - self.model.config.block_size)
        for rows in (most, *(rows for rows in ROW_BUCKETS[::-1] if rows < most)):
            context, features = Context(), torch.zeros(rows, self.contexts.feature_width)
            self.contexts.extend([(context, rows)], [features])
            self.contexts.release(context)

    def propose(
        self, requests: Sequence[Wanted], futures: FutureTokens | None = None
    ) -> Sequence[Guesser | Draft]:
        return self._hand_over(requests, futures) if futures else self._beams(requests)

    def _beams(self, requests: Sequence[Wanted]) -> list[Beam]:
        """With a head, chains get a pass of their own, in which no beam is searched."""
        head = self.model.head
        trees = [at for at, each in enumerate(requests) if each.ask.branching or not head]
        width = bucket(max((requests[at].width for at in trees), default=0), _WIDTHS)
        chains = [at for at, each in enumerate(requests) if head and not each.ask.branching]
        parts = [
            list(map(Download, results))
            for indices, kind in (
                (trees, self._tree_search(width or _WIDTHS[-1])),
                (chains, Search(MIN_GUESSES)),
            )
            for results in self._passes([requests[at] for at in indices], kind)
        ]
        arrays = ([download.result().numpy() for download in part] for part in parts)
        found = (each for part in arrays for each in zip(*part, strict=True))
        beams = dict(zip(trees + chains, found, strict=True))
        return [Beam(request.width, *beams[at]) for at, request in enumerate(requests)]

    def _hand_over(self, requests: Sequence[Wanted], futures: FutureTokens) -> list[Draft]:
        """Chains of future tokens, with no wait. The host sees no chances, so none is priced."""
        depth, starts = self.model.config.num_drafts, list[int]()
        for (tokens,) in self._passes(requests, _BEST_CHAIN):
            starts += futures.put(tokens.flatten())[::depth]
        drafts = []
        for start, (_, _, ask) in zip(starts, requests, strict=True):
            length = min(ask.expected or depth, ask.budget, ask.max_depth, depth)
            drafts.append(Draft(list(range(start, start + length)), list(chain(length + 1))))
        return drafts

    def _tree_search(self, width: int) -> Search:
        return Search(width, min(width, _MAX_BEAM) if self.model.head else 1)

    def _at_once(self, kind: Search) -> int:
        """The most requests in a pass: a power of two."""
        fitting = max(1, self._max_rows // max(self.model.config.block_size, kind.beam))
        return power_of_two(fitting + 1) // 2

    def _passes(self, requests: Sequence[Wanted], kind: Search) -> Iterator[list[Tensor]]:
        """The results of each last only until the next is asked for."""
        size = self._at_once(kind)
        for first in range(0, len(requests), size):
            group = requests[first : first + size]
            yield [x[: len(group)] for x in self._pass(group, power_of_two(len(group)), kind)]

    def _pass(self, requests: Sequence[Wanted], count: int, kind: Search) -> Sequence[Tensor]:
        step: Callable[[], Sequence[Tensor]] = partial(self._search, count, kind)
        if self._graphs is not None:
            if (count, kind) not in self._graphs:
                self._load([], count)
                self._graphs.add((count, kind), step)
            (step,) = self._graphs[count, kind]
        self._load(requests, count)
        return step()

    def _load(self, requests: Sequence[Wanted], count: int) -> None:
        """Anchors, noise and the layout, padded to so many requests."""
        config, depths = self.model.config, range(self.model.config.num_drafts)
        inputs = array("i", [each.anchor for each in requests] + [0] * (count - len(requests)))
        noise = b"".join([each.noise(depths) for each in requests])
        inputs.frombytes(noise.ljust(4 * NOISE_WORDS * count * len(depths), b"\0"))
        segments = [each.block(config.block_size) for each in requests]
        layout = Layout(segments, self.model.backend.device, count * config.block_size, count)
        load(self._inputs, words(inputs + layout.words))

    def _search(self, count: int, kind: Search) -> Sequence[Tensor]:
        model, config, ranking = self.model, self.model.config, self.ranking
        sizes = [count, count * config.num_drafts * NOISE_WORDS]
        anchors, noise, packed = self._inputs.split([*sizes, len(self._inputs) - sum(sizes)])
        shape = Shape(count * config.block_size, count, config.block_size)
        hidden = model.forward(anchors, StaticLayout(packed, shape, self._table_width))
        hidden = hidden[:, config.first_row :].contiguous()
        logits, noise = model.base_logits(hidden.flatten(0, 1)), noise.view(-1, NOISE_WORDS)
        if model.head:
            by_depth, noise = (x.unflatten(0, (count, -1)) for x in (logits, noise))
            levels = HeadLevels(model.head, hidden, by_depth, confident=bool(kind.width))
            if kind.width:
                return search(levels, ranking, anchors, noise, *kind)
            return [best_chains(levels, ranking, anchors, noise)]
        # No level depends on the one before, so all are ranked at once.
        if kind.width:
            return [
                x.view(count, -1, 1, x.shape[1]) for x in ranking.top(logits, noise, kind.width)
            ]
        return [ranking.best(logits, noise).view(count, -1)]

    def _store(self, features: Tensor, segments: Sequence[Segment]) -> None:
        device, rows = self.model.backend.device, bucket(features.shape[0])
        if self._graphs is None or not rows:
            super()._store(upload(features, device), segments)
            return
        if rows not in self._graphs:
            load(self._inputs, words(Layout([], device, rows).words))
            self._graphs.add(rows, partial(self._store_loaded, rows))
        # Storing reads no segment, so one graph serves any number of them.
        load(self._inputs, words(Layout(segments, device, rows).words[: 5 * rows]))
        load(self._features, features)
        self._graphs[rows][0]()

    def _store_loaded(self, rows: int) -> Sequence[Tensor]:
        layout = StaticLayout(self._inputs, Shape(rows, 0, rows), self._table_width)
        self.model.extend_context(self._features[:rows], layout)
        return ()

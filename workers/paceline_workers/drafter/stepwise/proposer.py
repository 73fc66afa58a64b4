"""Trees from a stepwise model, a depth at a time across the batch.

The engine grows each tree from what is known so far, and says which of its nodes it would have
liked guesses for. One pass scores those for every request, and the trees are grown again. Where
lookup has guessed several tokens ahead, a model that reads tokens alone scores them all at once.
"""

import math
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import takewhile

from torch import Tensor

from paceline_kernels.graphs import power_of_two
from paceline_kernels.layout import Segment, chain
from paceline_workers.checkpoints.drafters.config import STEPWISE_ROWS
from paceline_workers.drafter.guesses import NO_GUESSES, Guesses, Path
from paceline_workers.drafter.proposer import Guesser, Sought, Wanted
from paceline_workers.drafter.stepwise.context import MAX_WAITING, StepwiseContexts, common_length
from paceline_workers.drafter.stepwise.passes import Passes, Rows, Scored
from paceline_workers.link.futures import FutureTokens

MAX_DEPTH = 16
"""Of a tree, and so the most passes in a round."""
MAX_SECONDS = 1.0
"""No pass starts later than this into a round, since a silent drafter counts as dead."""
_BEAM = 8  # Nodes of one request that a pass scores.
_USUAL_CHANCE = 0.7  # Of a model's best guess.


class Scores:
    """What the model has said so far of one request's tree."""

    def __init__(self, request: Wanted) -> None:
        self.request = request
        self.known: dict[Path, Guesses] = {}
        self.states: dict[Path, Tensor] = {}
        self._length = len(request.context.tokens)

    def inherit(self, earlier: "Scores") -> None:
        """What it knows below the tokens since. Only a model that reads tokens alone may."""
        since = tuple(self.request.context.tokens[earlier._length :])
        below = (path for path in earlier.known if path[: len(since)] == since)
        self.known = {path[len(since) :]: earlier.known[path] for path in below}

    def guesses(self, path: Path) -> Guesses:
        return self.known.get(path, NO_GUESSES)

    def confidence(self, path: Path) -> None:
        return None


class StepwiseDrafter:
    stepwise = True

    def __init__(self, passes: Passes, state_slots: int = 0) -> None:
        self.model, self._passes = passes.model, passes
        self.contexts = StepwiseContexts(passes, state_slots)
        self._seconds = defaultdict[int, float](float)
        """A running mean for a pass that scores up to so many nodes."""
        self._passes_left, self._deadline = 0, 0.0
        self._lone: Scores | None = None
        """The last round's, if it had one request."""

    def warm_up(self) -> None:
        self._passes.warm_up()

    def propose(
        self, requests: Sequence[Wanted], futures: FutureTokens | None = None
    ) -> Sequence[Scores]:
        self._passes_left, self._deadline = MAX_DEPTH, time.monotonic() + MAX_SECONDS
        trees, earlier = [Scores(request) for request in requests], self._lone
        self._lone = trees[0] if len(trees) == 1 and not self.contexts.shift else None
        if self._lone and earlier and earlier.request.context is requests[0].context:
            self._lone.inherit(earlier)
        return trees

    def deepen(self, trees: Mapping[Guesser, Sought]) -> Collection[Guesser]:
        level, saved, began = dict[Scores, list[Path]](), 0.0, time.monotonic()
        for scores, sought in trees.items():
            assert isinstance(scores, Scores)
            if paths := self._next(scores, sought):
                level[scores], rate = paths, scores.request.ask.rate
                tokens = _USUAL_CHANCE * sum(sought[path] for path in paths)
                saved += tokens / rate if rate else math.inf
        if not (level and self._passes_left and began < self._deadline):
            return ()
        size = power_of_two(sum(map(len, level.values())))
        if saved < self._seconds[size]:
            self._seconds[size] *= 0.99  # So that a slow spell cannot end such passes for good.
            return ()
        results = self._passes.run([self._rows(scores, paths) for scores, paths in level.items()])
        for (scores, paths), (guesses, states) in zip(level.items(), results, strict=True):
            scores.known.update(zip(paths, guesses, strict=True))
            if self.contexts.shift:
                scores.states.update(zip(paths, states.split(1), strict=True))
        self._passes_left -= 1
        self._seconds[size] += 0.1 * (time.monotonic() - began - self._seconds[size])
        return level

    def _next(self, scores: Scores, sought: Sought) -> list[Path]:
        """The likeliest nodes that can be scored now, and that fit with their ancestors."""
        context, known = scores.request.context, scores.known
        if (root := self.contexts.root(context)) < self.contexts.written[context].rows:
            return []  # It was asked before the root's features came.
        depths = range(min(MAX_DEPTH, self.model.positions - root))
        paths, nodes = list[Path](), set[Path]()
        for path in sought:
            has_state = not (self.contexts.shift and path) or path[:-1] in known
            if path not in known and len(path) in depths and has_state:
                nodes.update(path[:depth] for depth in range(len(path) + 1))
                if len(paths) == _BEAM or len(nodes) > STEPWISE_ROWS - MAX_WAITING:
                    break
                paths.append(path)
        return paths

    def _rows(self, scores: Scores, paths: Sequence[Path]) -> Rows:
        """A segment is one tree, so branches are run again from where they part."""
        request, contexts = scores.request, self.contexts
        context, written = request.context, contexts.written[request.context]
        root, trunk = contexts.root(context), (request.anchor, *paths[0][: common_length(paths)])
        top = common_length([trunk[:-1], written.drafted])
        start, waiting = written.rows + top, root - written.rows

        tokens, parents = contexts.tokens(context, written.rows, root), list(chain(waiting))
        states, rows = [piece[:waiting] for piece in written.states], dict[Path, int]()
        contexts.settle(context, root)
        for node in (path[:depth] for path in paths for depth in range(top, len(path) + 1)):
            if node not in rows:
                parents.append(rows[node[:-1]] if rows else waiting - 1)
                rows[node] = len(tokens)
                tokens.append(node[-1] if node else request.anchor)
                if contexts.shift:
                    states.append(scores.states[node[:-1]] if node else written.states[0])
        if not contexts.recurrent:
            *_, last = takewhile(lambda node: parents[rows[node]] == rows[node] - 1, rows)
            written.drafted = (request.anchor, *last)

        temperature = request.ask.temperature
        scored = [Scored(rows[path], request.key(len(path)), temperature) for path in paths]
        segment = Segment(context.pages, start, parents, written.state_slot)
        return Rows(segment, tokens, states, scored)

"""The drafter engine: apply a target's updates, and answer each ask with a tree."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch

from paceline_workers.drafter.block import BlockDrafter, Context
from paceline_workers.drafter.lookup import Lookup
from paceline_workers.drafter.tree import Guess, Path, Source, grow_tree
from paceline_workers.link.features import from_bytes
from paceline_workers.link.messages import Ask, Draft, DraftReply, DraftRequest


@dataclass
class _State:
    tokens: Lookup = field(default_factory=Lookup)
    context: Context = field(default_factory=Context)


class DrafterEngine:
    """Serves any number of targets. All that it holds, they can send again."""

    def __init__(self, blocks: BlockDrafter | None, lookup: bool) -> None:
        self.blocks = blocks
        self._lookup = lookup
        self._targets: dict[Hashable, dict[str, _State]] = {}

    @property
    def requests(self) -> int:
        return sum(map(len, list(self._targets.values())))

    @torch.inference_mode()
    def answer(self, target: Hashable, request: DraftRequest) -> DraftReply:
        states = self._targets.setdefault(target, {})
        for request_id in request.released:
            self._release(states.pop(request_id, None))
        for update in request.updates:
            states.setdefault(update.request_id, _State()).tokens.extend(update.tokens)
        asks = {update.request_id: update.ask for update in request.updates if update.ask}

        blocks: dict[str, Source] = {}
        if self.blocks:
            kind, width = request.feature_type, self.blocks.feature_width
            self.blocks.extend(
                [
                    (states[update.request_id].context, from_bytes(update.features, kind, width))
                    for update in request.updates
                ]
            )
            ready = {
                request_id: (state.context, state.tokens.last, ask)
                for request_id, ask in asks.items()
                if (state := states[request_id]).context.whole
            }
            if ready:
                blocks = dict(zip(ready, self.blocks.run(list(ready.values())), strict=True))
        drafts = {
            request_id: self._draft(states[request_id], blocks.get(request_id), ask)
            for request_id, ask in asks.items()
        }
        return DraftReply(request.round, drafts)

    def forget(self, target: Hashable) -> None:
        for state in self._targets.pop(target, {}).values():
            self._release(state)

    def _draft(self, state: _State, block: Source | None, ask: Ask) -> Draft:
        def guesses(path: Path, min_chance: float) -> Sequence[Guess]:
            learned = block(path, min_chance) if block else []
            return state.tokens.guesses(path, ask.temperature, learned) if self._lookup else learned

        return grow_tree(guesses, ask)

    def _release(self, state: _State | None) -> None:
        if state and self.blocks:
            self.blocks.release(state.context)

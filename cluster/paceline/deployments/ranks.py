"""A target's further ranks, as actors in its replica's placement group.

Ray shows an actor only its own card, but NCCL must see a peer's card to reach its memory. So every
rank is shown them all, in the order of the ranks, and picks its own, as it does without Ray.
"""

import asyncio
import logging
import os
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from paceline.deployments.replica import gpu_ids
from paceline.logs import configure_logging

logger = logging.getLogger(__name__)


class Rank:
    def __init__(self, log_format: str) -> None:
        configure_logging(log_format)
        self._cards = gpu_ids()

    def cards(self) -> list[str]:
        return self._cards

    def follow(self, rank: int, folder: Path, cards: list[str]) -> None:
        _show(cards, rank)
        from paceline.loading.engines import follow_target

        follow_target(rank, folder, card=rank)


class Ranks:
    """Rank 0's hold on the others, which live as long as their handles."""

    def __init__(self, count: int, gpu_share: float, log_format: str = "text") -> None:
        self.cards = gpu_ids()
        self._actors = {rank: _start(rank, gpu_share, log_format) for rank in range(1, count)}

    async def share_cards(self) -> None:
        """CUDA reads the list once, so this must come before anything uses it."""
        if self._actors:
            theirs = await asyncio.gather(*(each.cards.remote() for each in self._actors.values()))
            self.cards = [card for cards in (self.cards, *theirs) for card in cards]
            _show(self.cards, rank=0)

    def launch(self, rank: int, folder: Path) -> object:
        self._actors[rank].follow.remote(rank, folder, self.cards)
        return self._actors[rank]


def _start(rank: int, gpu_share: float, log_format: str) -> Any:
    group = ray.util.get_current_placement_group()
    assert group
    bundle = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=rank)
    actor = ray.remote(Rank).options(num_cpus=0, num_gpus=gpu_share, scheduling_strategy=bundle)
    return actor.remote(log_format)


def _show(cards: list[str], rank: int) -> None:
    if cards:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible = ",".join(cards)
        logger.info("Rank %d sees the cards %s, and uses %s", rank, visible, cards[rank])

"""A target's further ranks, as actors in its replica's placement group."""

from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy


class Rank:
    def follow(self, rank: int, folder: Path) -> None:
        from paceline.engines import follow_target

        follow_target(rank, folder)


def start_rank(gpu_share: float, rank: int, folder: Path) -> object:
    """The actor lives as long as the handle that this returns."""
    group = ray.util.get_current_placement_group()
    assert group
    bundle = PlacementGroupSchedulingStrategy(group, placement_group_bundle_index=rank)
    actor: Any = (
        ray.remote(Rank)
        .options(num_cpus=0, num_gpus=gpu_share, scheduling_strategy=bundle)
        .remote()
    )
    actor.follow.remote(rank, folder)
    return actor

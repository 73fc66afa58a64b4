"""Engines started as the replicas of `paceline serve` start them, but without Ray."""

import multiprocessing
from collections.abc import Iterator
from contextlib import closing, contextmanager
from multiprocessing.connection import Connection
from typing import Any

import torch

from paceline.config import Settings
from paceline.loading.engines import load_colocated, load_drafter, load_target
from paceline.loading.models import Models
from paceline.loading.placement import gpu_shares
from paceline_workers.link.client import SocketLink
from paceline_workers.link.local import LocalLink
from paceline_workers.link.messages import Link
from paceline_workers.link.server import DraftServer
from paceline_workers.target.engine import TargetEngine


@contextmanager
def started(settings: Settings, models: Models) -> Iterator[tuple[TargetEngine, Link]]:
    """A split drafter is a process on loopback. It has the second card, if there is one."""
    cards = min(torch.cuda.device_count(), 2)
    target_share, drafter_share = gpu_shares(settings, models, cards)
    if settings.placement == "colocated":
        engine, drafter = load_colocated(settings, models, target_share)
        assert drafter
        with closing(engine):
            yield engine, LocalLink(drafter)
        return
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    arguments = settings, models, drafter_share, cards - 1, theirs
    process = context.Process(target=_draft, args=arguments, daemon=True)
    process.start()
    theirs.close()
    try:
        yield load_target(settings, models, target_share), SocketLink(ours.recv(), timeout=10)
    finally:
        process.kill()
        process.join()


def _draft(
    settings: Settings, models: Models, share: float, card: int, pipe: "Connection[Any, Any]"
) -> None:
    if share:
        torch.cuda.set_device(card)
    pipe.send(DraftServer(load_drafter(settings, models, share), "127.0.0.1").lease("gpu-check"))
    pipe.recv()

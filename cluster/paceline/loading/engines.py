"""From settings to loaded engines."""

import logging
import subprocess
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from paceline.config import Settings
from paceline.loading.backends import Card, precision, target_backend
from paceline.loading.blueprints import (
    DrafterBlueprint,
    TargetBlueprint,
    drafter_blueprint,
    first_that_fits,
    open_shard,
    target_blueprint,
)
from paceline.loading.capacity import GRAPH_ROWS, Capacity, max_cached
from paceline.loading.footprints import chunk_rows
from paceline.loading.models import Models, with_next_drafter
from paceline_kernels.layout import PAGE_SIZE
from paceline_kernels.reference import Backend
from paceline_workers.checkpoints.stack import EMBEDDING, HEAD
from paceline_workers.checkpoints.targets import TargetCheckpoint
from paceline_workers.drafter.engine import DrafterEngine
from paceline_workers.drafter.kinds import PROPOSERS, Parts
from paceline_workers.drafter.proposer import Proposer
from paceline_workers.errors import PacelineError
from paceline_workers.models.collective import Collective
from paceline_workers.models.target import TargetModel
from paceline_workers.target.device_verifier import DeviceVerifier
from paceline_workers.target.engine import TargetEngine
from paceline_workers.target.features import Encoder
from paceline_workers.target.parallel import Followers, Launch, ParallelVerifier, follow
from paceline_workers.target.verifier import Verifier, Verifies

logger = logging.getLogger(__name__)


def load_target(
    settings: Settings,
    models: Models,
    gpu_share: float = 1.0,
    launch: Launch | None = None,
    card: Card | None = None,
) -> TargetEngine:
    """Further ranks are started by `launch`, or else as child processes."""
    blueprint = target_blueprint(settings, models, gpu_share, card, colocated=False)
    return _load_target(settings, models, blueprint, gpu_share, launch)


def load_drafter(
    settings: Settings, models: Models, gpu_share: float = 1.0, card: Card | None = None
) -> DrafterEngine:
    if models.draft_model is None:
        return DrafterEngine(None, models.open_sources(settings))
    try:
        blueprint, pages = drafter_blueprint(settings, models, gpu_share, card)
    except PacelineError as refusal:
        # The targets send this one's features, which no other could read.
        models = replace(models, fallbacks=models.fallbacks[-1:])
        return load_drafter(settings, with_next_drafter(models, settings, refusal))
    proposer = _load_proposer(settings, blueprint, models.max_model_len, pages, GRAPH_ROWS[0])
    return DrafterEngine(proposer, models.open_sources(settings), settings.draft_ahead or 0)


def load_colocated(
    settings: Settings,
    models: Models,
    gpu_share: float = 1.0,
    launch: Launch | None = None,
    card: Card | None = None,
) -> tuple[TargetEngine, DrafterEngine | None]:
    models, blueprint = first_that_fits(
        settings, models, lambda each: target_blueprint(settings, each, gpu_share, card, True)
    )
    target, proposer = _load_target(settings, models, blueprint, gpu_share, launch), None
    if drafter := blueprint.drafter:
        pages = blueprint.capacity.pages + drafter.footprint.block_pages
        model, rows = target.model, blueprint.capacity.graph_rows
        proposer = _load_proposer(settings, drafter, model.positions, pages, rows, model)
    return target, DrafterEngine(proposer, models.open_sources(settings)) if models.drafts else None


def follow_target(rank: int, folder: Path, card: int = 0) -> None:
    """Be a further rank of the target that made the folder, until that one ends."""

    def prepare(message: tuple[Settings, Models, float, Capacity]) -> Callable[[], Verifier]:
        settings, models, gpu_share, capacity = message
        if gpu_share and torch.cuda.is_available():
            torch.cuda.set_device(card)
        checkpoint = open_shard(settings, models.open_with_adapters(), rank)
        backend = target_backend(settings, checkpoint.config.stack, gpu_share)
        ranks = settings.tensor_parallel_size
        join = partial(Collective, rank, ranks, folder, backend.device, settings.deterministic)
        return lambda: _verifier(settings, models, checkpoint, backend, capacity, join())

    follow(folder, prepare)


def _load_target(
    settings: Settings,
    models: Models,
    blueprint: TargetBlueprint,
    gpu_share: float,
    launch: Launch | None,
) -> TargetEngine:
    checkpoint, backend, capacity, _, projection = blueprint
    if capacity.positions < models.max_model_len:
        logger.warning(
            "max_model_len is %d, the longest context that fits in memory. The model allows %d",
            *(capacity.positions, models.max_model_len),
        )
    if capacity.graph_rows < GRAPH_ROWS[0]:
        logger.info("To leave room for the cache, graphs hold at most %d rows", capacity.graph_rows)
    followers, encoder = None, None
    if projection:
        encoder = Encoder(projection, backend, quantized=settings.link_features == "q8_0")
        logger.info("The target applies the drafter's projection (%s)", settings.link_features)
    if (ranks := settings.tensor_parallel_size) == 1:
        verifier: Verifies = _verifier(settings, models, checkpoint, backend, capacity, None)
    else:
        own_cards = not launch and backend.device.type != "cpu"
        if own_cards and (cards := torch.cuda.device_count()) < ranks:
            raise PacelineError(f"tensor_parallel_size is {ranks}, but there are {cards} GPUs")
        followers = Followers(ranks, launch or _start_child)
        try:
            followers.send((settings, models, gpu_share, capacity))
            followers.gather()
            group = Collective(0, ranks, followers.folder, backend.device, settings.deterministic)
            own = _verifier(settings, models, checkpoint, backend, capacity, group)
            followers.gather()
        except BaseException:
            followers.close()
            raise
        verifier = ParallelVerifier(own, followers)
    verifier.warm_up()
    logger.info(
        "The target runs %s, and caches %d tokens for up to %d requests",
        *(precision(backend, checkpoint.weights), capacity.pages * PAGE_SIZE, capacity.state_slots),
    )
    page_bytes = verifier.model.memory.page_bytes(backend.cache_dtype.itemsize)
    kept = max_cached(settings, backend, page_bytes, capacity.positions)
    rows = chunk_rows(settings, backend)
    return TargetEngine(verifier, rows, kept, capacity.snapshots, followers, encoder)


def _load_proposer(
    settings: Settings,
    blueprint: DrafterBlueprint,
    positions: int,
    pages: int,
    graph_rows: int,
    lender: TargetModel | None = None,
) -> Proposer:
    checkpoint, target, backend, lent, footprint = blueprint
    graphs = not settings.enforce_eager
    embed = lender.embed if lender and EMBEDDING in lent else None
    head = lender.head if lender and HEAD in lent else None
    parts = Parts(checkpoint, target, backend, positions, pages, embed, head, graphs, graph_rows)
    proposer = PROPOSERS[type(checkpoint.config)](parts)
    # On a CPU it keeps an eighth of what a target does.
    limit = max_cached(settings, backend, 8 * footprint.page_bytes, positions)
    proposer.contexts.pool.max_cached = pages if limit is None else limit
    proposer.warm_up()
    logger.info("The drafter runs %s", precision(backend, checkpoint.weights))
    if (known := checkpoint.config.stack.max_position_embeddings) < positions:
        logger.warning("The drafter has only %d positions, and will not draft beyond them", known)
    return proposer


def _verifier(
    settings: Settings,
    models: Models,
    checkpoint: TargetCheckpoint,
    backend: Backend,
    capacity: Capacity,
    group: Collective | None,
) -> Verifier:
    pages, state_slots = capacity.pages, capacity.state_slots + capacity.snapshots
    taps = () if group and group.rank else models.taps
    model = TargetModel(checkpoint, backend, capacity.positions, pages, taps, state_slots, group)
    return (
        DeviceVerifier(model, not settings.enforce_eager, capacity.graph_rows)
        if backend.asynchronous
        else Verifier(model)
    )


def _start_child(rank: int, folder: Path) -> subprocess.Popen[bytes]:
    # In a session of its own, so that Ctrl-C reaches only rank 0, which then ends it.
    command = [sys.executable, "-m", "paceline.loading.rank", str(rank), str(folder)]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)

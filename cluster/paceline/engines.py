"""From settings to loaded engines."""

import logging
import subprocess
import sys
from pathlib import Path

import torch

from paceline import sizing
from paceline.backends import choose_backend, precision
from paceline.config import Settings
from paceline.models import Models
from paceline.sizing import Capacity
from paceline_kernels.layout import PAGE_SIZE, pages_for
from paceline_kernels.reference import Backend
from paceline_workers.checkpoints.drafters import open_drafter
from paceline_workers.checkpoints.stack import EMBEDDING, HEAD
from paceline_workers.checkpoints.targets import TargetCheckpoint, open_target
from paceline_workers.checkpoints.targets.sharding import shard
from paceline_workers.drafter.block import BlockDrafter
from paceline_workers.drafter.device import DeviceDrafter
from paceline_workers.drafter.engine import DrafterEngine
from paceline_workers.errors import PacelineError
from paceline_workers.models.collective import Collective
from paceline_workers.models.dflash import DFlashModel
from paceline_workers.models.memory import MemoryPlan
from paceline_workers.models.target import TargetModel
from paceline_workers.target.device_verifier import DeviceVerifier
from paceline_workers.target.engine import TargetEngine
from paceline_workers.target.parallel import Followers, Launch, ParallelVerifier, follow
from paceline_workers.target.verifier import Verifier

logger = logging.getLogger(__name__)

# Of what a colocated drafter leaves free, the most that its own cache takes.
_COLOCATED_CACHE_SHARE = 0.05
_TARGETS_EACH = 16  # A drafter's cache need not hold more than this many full targets do.


def load_target(
    settings: Settings, models: Models, gpu_share: float = 1.0, launch: Launch | None = None
) -> TargetEngine:
    """Further ranks are started by `launch`, or else as child processes."""
    checkpoint, backend = _open_shard(settings, models, gpu_share, rank=0)
    capacity = _capacity(settings, models, checkpoint, backend, gpu_share)
    if (ranks := settings.tensor_parallel_size) == 1:
        verifier = _verifier(settings, models, checkpoint, backend, capacity, None)
    else:
        if not launch and sizing.on_gpu(backend) and (cards := torch.cuda.device_count()) < ranks:
            raise PacelineError(f"tensor_parallel_size is {ranks}, but there are {cards} GPUs")
        followers = Followers(ranks, launch or _start_child)
        try:
            followers.send((settings, models, gpu_share, capacity))
            group = Collective(0, ranks, followers.folder, backend.device)
            own = _verifier(settings, models, checkpoint, backend, capacity, group)
            followers.gather()
        except BaseException:
            followers.close()
            raise
        verifier = ParallelVerifier(own, followers)
    verifier.warm_up()
    logger.info(
        "The target runs %s, and caches %d tokens for up to %d requests",
        *(precision(backend, checkpoint.weights), capacity.pages * PAGE_SIZE, capacity.seats),
    )
    page_bytes = verifier.model.memory.page_bytes(backend.dtype.itemsize)
    max_cached = sizing.max_cached(settings, backend, page_bytes, models.max_model_len)
    return TargetEngine(
        verifier, sizing.chunk_rows(settings, backend), max_cached, capacity.snapshots
    )


def follow_target(rank: int, folder: Path, card: int = 0) -> None:
    """Be a further rank of the target that made the folder, until that one ends."""

    def build(message: tuple[Settings, Models, float, Capacity]) -> Verifier:
        settings, models, gpu_share, capacity = message
        if gpu_share and torch.cuda.is_available():
            torch.cuda.set_device(card)
        checkpoint, backend = _open_shard(settings, models, gpu_share, rank)
        group = Collective(rank, settings.tensor_parallel_size, folder, backend.device)
        return _verifier(settings, models, checkpoint, backend, capacity, group)

    follow(folder, build)


def load_drafter(
    settings: Settings, models: Models, gpu_share: float = 1.0, colocated: bool = False
) -> DrafterEngine:
    if models.block_drafter is None:
        return DrafterEngine(None, models.lookup)
    target = open_target(models.target)
    checkpoint = open_drafter(models.block_drafter, target.config, settings.overrides)
    stack, weights = checkpoint.config.stack, checkpoint.weights
    backend = choose_backend(settings, stack, gpu_share)
    tables = {EMBEDDING: EMBEDDING, HEAD: target.config.head}
    borrowed = [
        target.weights.stored[theirs] for ours, theirs in tables.items() if ours not in weights
    ]
    page_bytes = MemoryPlan(stack, positions=0).page_bytes(backend.dtype.itemsize)
    needs = {
        "weights": sum(
            sizing.stored_bytes(each, backend) for each in (*weights.stored.values(), *borrowed)
        ),
        "a step": sizing.step_bytes(stack, target.config.vocab_size, rows=512),
    }
    spare = sizing.spare_bytes(settings, backend, gpu_share, models.block_drafter, needs)
    if colocated and sizing.on_gpu(backend):
        spare = int(spare * _COLOCATED_CACHE_SHARE)
    one_request = pages_for(models.max_model_len + checkpoint.config.block_size)
    pages = min(
        spare // page_bytes,
        (1 if colocated else _TARGETS_EACH) * settings.max_num_seqs * one_request,
    )
    model = DFlashModel(checkpoint, target, backend, models.max_model_len, max(pages, 1))
    blocks = (
        DeviceDrafter(model, not settings.enforce_eager)
        if backend.asynchronous
        else BlockDrafter(model)
    )
    # On a CPU it keeps an eighth of what a target does.
    limit = sizing.max_cached(settings, backend, 8 * page_bytes, models.max_model_len)
    blocks.pool.max_cached = pages if limit is None else limit
    blocks.warm_up()
    logger.info("The drafter runs %s", precision(backend, weights))
    if (known := stack.max_position_embeddings) < models.max_model_len:
        logger.warning("The drafter has only %d positions, and will not draft beyond them", known)
    return DrafterEngine(blocks, models.lookup)


def load_colocated(
    settings: Settings, models: Models, gpu_share: float = 1.0, launch: Launch | None = None
) -> tuple[TargetEngine, DrafterEngine | None]:
    """The drafter first, so that the target's cache can take all that is left."""
    drafter = load_drafter(settings, models, gpu_share, colocated=True) if models.drafts else None
    return load_target(settings, models, gpu_share, launch), drafter


def _open_shard(
    settings: Settings, models: Models, gpu_share: float, rank: int
) -> tuple[TargetCheckpoint, Backend]:
    checkpoint, ranks = open_target(models.target), settings.tensor_parallel_size
    if ranks > 1:
        checkpoint = shard(checkpoint, rank, ranks)
    backend = choose_backend(settings, checkpoint.config.stack, gpu_share, ranks)
    for name in () if sizing.on_gpu(backend) else ("attention_backend", "gpu_memory_utilization"):
        if (value := getattr(settings, name)) != Settings.model_fields[name].default:
            raise PacelineError(f"{name} {value} needs a GPU, and the target runs on a CPU")
    return checkpoint, backend


def _capacity(
    settings: Settings,
    models: Models,
    checkpoint: TargetCheckpoint,
    backend: Backend,
    gpu_share: float,
) -> Capacity:
    config = checkpoint.config
    plan = MemoryPlan(config.stack, models.max_model_len)
    tree_rows = plan.max_drafts + settings.max_num_seqs
    rows = sizing.chunk_rows(settings, backend) + tree_rows
    needs = {
        "weights": sizing.weight_bytes(checkpoint.weights, backend),
        "a step": sizing.step_bytes(config.stack, config.vocab_size, rows, tree_rows),
        f"one request of {plan.positions} tokens": sizing.least_cache_bytes(plan, backend),
    }
    if not settings.enforce_eager:  # Graphs keep their intermediates apart from those of prompts.
        needs["graphs"] = sizing.step_bytes(config.stack, config.vocab_size, 256, 256)
    spare = sizing.spare_bytes(settings, backend, gpu_share, models.name, needs)
    if not sizing.on_gpu(backend):
        spare = max(0, spare - sizing.least_cache_bytes(plan, backend))
    return sizing.share_out(settings, plan, backend, spare, len(models.taps))


def _verifier(
    settings: Settings,
    models: Models,
    checkpoint: TargetCheckpoint,
    backend: Backend,
    capacity: Capacity,
    group: Collective | None,
) -> Verifier:
    pages, seats = capacity.pages, capacity.seats + capacity.snapshots
    taps = () if group and group.rank else models.taps
    model = TargetModel(checkpoint, backend, models.max_model_len, pages, taps, seats, group)
    return (
        DeviceVerifier(model, not settings.enforce_eager)
        if backend.asynchronous
        else Verifier(model)
    )


def _start_child(rank: int, folder: Path) -> subprocess.Popen[bytes]:
    # In a session of its own, so that Ctrl-C reaches only rank 0, which then ends it.
    command = [sys.executable, "-m", "paceline.rank", str(rank), str(folder)]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)

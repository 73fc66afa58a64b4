"""Sharing out a device's memory: the weights and steps first, and the rest as cache."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from paceline.config import Settings
from paceline.loading import sizing
from paceline.loading.backends import Card
from paceline.loading.footprints import DrafterFootprint, TargetFootprint
from paceline.loading.models import Models
from paceline_kernels.layout import PAGE_SIZE, pages_for
from paceline_kernels.reference import Backend
from paceline_workers.checkpoints.stack import Stack
from paceline_workers.errors import PacelineError
from paceline_workers.models.memory import MemoryPlan
from paceline_workers.requests import MAX_BUDGET

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
# By default this much stays unplanned, for CUDA's context, the graphs themselves and fragmentation.
_UNPLANNED_BYTES, _UTILIZATIONS = 1536 * 2**20, (0.9, 0.95)
_FREE_FILL = 0.97  # Where others have filled the card, the context has already been paid for.
# A CPU cache is only committed as it is used. This is the most of the machine that it may become.
_CPU_FILL = 0.125
# Of that, what cached prefixes may keep committed, unless the size of the cache is given.
_CPU_CACHED_BYTES = 512 * 2**20
_MAX_SNAPSHOTS = 16
_FEATURES_FILL = 0.25  # Of the host's memory.
_SHORTEST_CONTEXT = 1024  # Unless asked for, less is of no use.
GRAPH_ROWS = (256, 128, 64)
_CACHE_SHARE = 0.5  # Of what the weights leave. Graphs get smaller until the cache has this much.
# Of the cache, the most that state slots keep from a context that is cut to fit.
_STATE_SLOTS_SHARE = 0.25
_TARGETS_EACH = 16  # A drafter's cache need not hold more than this many full targets do.


class NoRoom(PacelineError):
    def __str__(self) -> str:
        return f"{self.args[0]}. `paceline plan` says what would fit"


class Room(NamedTuple):
    """The bytes that an engine may fill."""

    device: int | None
    """None on a CPU."""
    host: int
    reason: str = ""

    def left(self, name: str, needs: Mapping[str, int]) -> int:
        """What remains for a cache. On a GPU, refuses a model that needs more than there is."""
        if self.device is None:
            return int(self.host * _CPU_FILL)
        if (total := sum(needs.values())) > self.device:
            listed = ", ".join(f"{gib(size)} for {use}" for use, size in needs.items())
            raise NoRoom(
                f"{name} needs {listed}, but may use only {gib(self.device)} of {self.reason}"
            )
        return self.device - total


@dataclass(frozen=True)
class Capacity:
    positions: int
    pages: int
    state_slots: int
    snapshots: int
    """Further state slots, for the prefix cache."""
    graph_rows: int
    uses: Mapping[str, int]
    """The bytes for each purpose."""
    host_bytes: int
    """Of the features of a full cache."""


def find_room(settings: Settings, backend: Backend, gpu_share: float, card: Card | None) -> Room:
    if not sizing.on_gpu(backend):
        return Room(None, host_bytes())
    if card:  # Nothing is known of its host, which therefore sets no bound.
        free, total, held, host = card.memory, card.memory, 0, 2**62
    else:
        torch.cuda.empty_cache()
        (free, total), held = torch.cuda.mem_get_info(), torch.cuda.memory_reserved()
        host = host_bytes()
    low, high = _UTILIZATIONS
    usual = min(max(low, 1 - _UNPLANNED_BYTES / max(total * gpu_share, 1)), high)
    utilization = settings.gpu_memory_utilization or usual
    reason = (
        f"a GPU with {gib(total)} ({gib(free)} free, gpu_memory_utilization {utilization:.3g}, "
        f"a share of {gpu_share})"
    )
    allowed = min(free * max(_FREE_FILL, utilization), total * utilization * gpu_share - held)
    return Room(int(allowed), host, reason)


def drafter_pages(
    settings: Settings, models: Models, footprint: DrafterFootprint, room: Room
) -> int:
    """For a drafter in a replica of its own."""
    positions = models.max_model_len + MAX_BUDGET
    needs = footprint.needs(GRAPH_ROWS[0])
    needs["its rotary tables"] = positions * sizing.position_bytes(footprint.stack)
    most = _TARGETS_EACH * settings.max_num_seqs * pages_for(positions)
    return max(1, min(room.left(str(models.drafter), needs) // footprint.page_bytes, most))


def target_capacity(
    settings: Settings,
    models: Models,
    target: TargetFootprint,
    room: Room,
    drafter: DrafterFootprint | None = None,
) -> Capacity:
    """A colocated `drafter` gets a page for each of the target's, so it holds what that does."""
    if room.device is None:  # On a CPU, only the target's cache has a budget.
        drafter = None
    graph_rows, fixed = _fixed_needs(settings, target, drafter, room)
    cache, features = (
        _Cache(settings, target.stack, target.cache_itemsize, drafter),
        target.feature_bytes,
    )
    positions = models.max_model_len
    spare = room.host if room.device is None else room.device - sum(fixed.values())
    if not (settings.max_model_len or cache.fits(positions, spare)):
        positions = cache.longest(positions, spare)

    least = cache.least(positions)
    left = room.left(models.name, fixed | {f"one request of {positions} tokens": least})
    if room.device is None:
        left = max(0, left - least)
    on_host = int(room.host * _FEATURES_FILL) // max(PAGE_SIZE * features, 1)
    pages, state_slots, snapshots = cache.share_out(
        positions, left, positions < models.max_model_len
    )
    pages = min(pages, max(on_host, pages_for(positions + MAX_BUDGET)))
    if (total := cache.bytes(positions, pages, state_slots + snapshots)) > spare:
        raise NoRoom(
            f"a cache of {total} bytes is more than the {spare} there are: "
            "lower max_model_len or kv_cache_memory_bytes"
        )
    uses = fixed | {"the cache": total}
    return Capacity(
        positions, pages, state_slots, snapshots, graph_rows, uses, pages * PAGE_SIZE * features
    )


def max_cached(settings: Settings, backend: Backend, page_bytes: int, positions: int) -> int | None:
    """The unused pages that a prefix cache keeps. None is all of them."""
    if not settings.enable_prefix_caching:
        return 0
    if sizing.on_gpu(backend):
        return None
    kept = settings.kv_cache_memory_bytes or _CPU_CACHED_BYTES
    return max(kept // max(page_bytes, 2**14), pages_for(positions))


def gib(size: int) -> str:
    return f"{size / 2**30:.2f} GiB"


def host_bytes() -> int:
    """The machine's memory, or a container's limit if that is less."""
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    total: int = psutil.virtual_memory().total
    return min(total, int(limit)) if limit.isdigit() else total


def _fixed_needs(
    settings: Settings, target: TargetFootprint, drafter: DrafterFootprint | None, room: Room
) -> tuple[int, dict[str, int]]:
    """The rows in the largest graph, and all that is not cache. Smaller graphs leave more."""
    state_slots, left = settings.max_num_seqs, None
    if room.device is not None:
        left = room.device - target.weights - (drafter.weights if drafter else 0)
        if state_slot_bytes := MemoryPlan(target.stack, _SHORTEST_CONTEXT).state_slot_bytes(
            target.cache_itemsize
        ):
            state_slots = min(state_slots + _MAX_SNAPSHOTS, max(1, left // state_slot_bytes))
    for rows in GRAPH_ROWS:
        needs = target.needs(rows, state_slots) | (drafter.needs(rows) if drafter else {})
        if left is None or (room.device or 0) - sum(needs.values()) >= left * _CACHE_SHARE:
            break
    return rows, needs


@dataclass(frozen=True)
class _Cache:
    """All that grows with the context or with the number of requests."""

    settings: Settings
    stack: Stack
    itemsize: int
    drafter: DrafterFootprint | None

    def bytes(self, positions: int, pages: int, state_slots: int) -> int:
        total = self._own(positions, pages, state_slots) + positions * sizing.position_bytes(
            self.stack
        )
        if drafter := self.drafter:
            total += pages * drafter.page_bytes + positions * sizing.position_bytes(drafter.stack)
        return total

    def least(self, positions: int) -> int:
        """For one request of the greatest length."""
        return self.bytes(positions, pages_for(positions + MAX_BUDGET), 1)

    def fits(self, positions: int, spare: int, state_slots: int = 1) -> bool:
        shape = positions, pages_for(positions + MAX_BUDGET), state_slots
        asked = self.settings.kv_cache_memory_bytes or spare
        return self.bytes(*shape) <= spare and self._own(*shape) <= asked

    def longest(self, limit: int, spare: int) -> int:
        """In whole pages. If none fits, the shortest that is worth serving."""
        state_slot_bytes = MemoryPlan(self.stack, limit).state_slot_bytes(self.itemsize)
        share = int(min(spare, self.settings.kv_cache_memory_bytes or spare) * _STATE_SLOTS_SHARE)
        state_slots = max(1, min(share // max(state_slot_bytes, 1), self.settings.max_num_seqs))
        lengths = range(min(_SHORTEST_CONTEXT, limit), limit + 1, PAGE_SIZE)
        fitting = bisect_left(
            lengths, True, key=lambda each: not self.fits(each, spare, state_slots)
        )
        return lengths[max(fitting - 1, 0)]

    def share_out(self, positions: int, left: int, cut: bool) -> tuple[int, int, int]:
        """Pages, state slots and snapshots. Slots get at most half of what is `left`.

        If the context was `cut`, they get all of it, since it was kept for them.
        """
        settings, plan = self.settings, MemoryPlan(self.stack, positions)
        one_request, state_slots = pages_for(positions + MAX_BUDGET), settings.max_num_seqs
        page_bytes, state_slot_bytes = (
            plan.page_bytes(self.itemsize),
            plan.state_slot_bytes(self.itemsize),
        )
        if asked := settings.kv_cache_memory_bytes:
            if asked < (least := self._own(positions, one_request, 1)):
                raise PacelineError(
                    f"one request of {positions} tokens needs {least} bytes of cache, and "
                    f"{asked} are available: lower max_model_len"
                )
            left = asked - least
        elif self.drafter:
            page_bytes += self.drafter.page_bytes
        snapshots = 0
        if state_slot_bytes:
            further = left // (2 * state_slot_bytes if page_bytes and not cut else state_slot_bytes)
            snapshots = min(_MAX_SNAPSHOTS, -(-further // 3)) * settings.enable_prefix_caching
            state_slots = min(state_slots, 1 + further - snapshots)
            left -= (state_slots - 1 + snapshots) * state_slot_bytes
        more = left // page_bytes if page_bytes else state_slots * one_request
        wanted = (state_slots + settings.enable_prefix_caching * _MAX_SNAPSHOTS) * one_request
        return min(one_request + more, wanted), state_slots, snapshots

    def _own(self, positions: int, pages: int, state_slots: int) -> int:
        plan = MemoryPlan(self.stack, positions)
        return pages * plan.page_bytes(self.itemsize) + state_slots * plan.state_slot_bytes(
            self.itemsize
        )

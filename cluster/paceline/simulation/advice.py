"""Which placement and pool sizes serve a load fastest, by simulating those that fit."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from paceline.loading import sizing
from paceline.loading.backends import Card as Memory
from paceline.loading.backends import drafter_backend, target_backend
from paceline.loading.planning import Setup
from paceline.simulation.cluster import Scenario, simulate
from paceline.simulation.roofline import Card, Roofline
from paceline_kernels.layout import PAGE_SIZE
from paceline_kernels.reference import Backend
from paceline_workers.checkpoints.drafters import BlockConfig
from paceline_workers.checkpoints.stack import HEAD, TABLES, Experts, Stack
from paceline_workers.checkpoints.weights import Stored
from paceline_workers.drafter.stepwise.proposer import MAX_DEPTH
from paceline_workers.errors import PacelineError
from paceline_workers.models.memory import MemoryPlan

_MOST_TARGETS = 20  # A larger cluster is simulated in part, at the same proportions.
_DRAFTER_SHARES = (0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4)


@dataclass(frozen=True)
class Traffic:
    requests: int
    prompt_tokens: int = 512
    output_tokens: int = 1024
    acceptance: float = 0.8

    @property
    def context(self) -> int:
        """Of an average request."""
        return self.prompt_tokens + self.output_tokens // 2


@dataclass(frozen=True)
class Choice:
    placement: str
    targets: int
    drafters: int
    tokens_per_second: int


def advise(setup: Setup, card: Card, traffic: Traffic) -> list[Choice]:
    """The fastest first. Empty if no placement has room for a request."""
    if not setup.models.draft_model:
        raise PacelineError("--requests compares places for a drafter, and there is no draft model")
    choices, ranks = [], setup.settings.tensor_parallel_size
    most = setup.gpus // ranks
    pools = {min(most - 1, round(most * (1 - share))) for share in _DRAFTER_SHARES}
    pools = ({most} if setup.gpus % ranks else pools) - {0}
    for placement, sizes in (("colocated", {most}), ("split", pools)):
        if scenario := _scenario(setup, placement, card, traffic):
            for targets in sorted(sizes):
                drafters = (setup.gpus - targets * ranks) * (placement == "split")
                part = 1 / math.ceil(targets / _MOST_TARGETS)
                some = [math.ceil(each * part) for each in (traffic.requests, targets, drafters)]
                speed = simulate(scenario, *some).tokens_per_second * traffic.requests / some[0]
                choices.append(Choice(placement, targets, drafters, round(speed)))
    return sorted(choices, key=lambda each: -each.tokens_per_second)


def _scenario(setup: Setup, placement: str, card: Card, traffic: Traffic) -> Scenario | None:
    """None unless a target has room for a request in this placement."""
    ranks, split = setup.settings.tensor_parallel_size, placement == "split"
    one = {"placement": placement, "targets": 1, "drafters": 1 if split else None}
    settings, models = setup.settings.model_copy(update=one), setup.models
    plan = replace(setup, settings=settings, gpus=ranks + split).plan()
    if plan.max_model_len < traffic.prompt_tokens + traffic.output_tokens:
        return None
    target, memory = models.open_target(), Memory(setup.memory, runs=False)
    drafter = models.open_drafter(target.config, settings.overrides)
    assert drafter
    head = {HEAD: target.weights.stored[target.config.head]}

    def roofline(stack: Stack, stored: Mapping[str, Stored], backend: Backend) -> Roofline:
        return _roofline(card, stack, head | dict(stored), backend, traffic.context)

    stack, own = target.config.stack, drafter.config.stack
    verifying = roofline(stack, target.weights.stored, target_backend(settings, stack, 1, memory))
    drafting = roofline(own, drafter.weights.stored, drafter_backend(settings, own, 1, memory))
    block = drafter.config if isinstance(drafter.config, BlockConfig) else None
    return Scenario(
        replace(verifying, ranks=ranks),
        drafting,
        traffic.acceptance,
        max_drafts=block.num_drafts if block else MAX_DEPTH,
        block=block.block_size if block else None,
        feature_bytes=plan.host_bytes // plan.cache_tokens,
        prompt_tokens=traffic.prompt_tokens,
        output_tokens=traffic.output_tokens,
        max_running=min(plan.max_num_seqs, plan.cache_tokens // traffic.context),
    )


def _roofline(
    card: Card, stack: Stack, stored: Mapping[str, Stored], backend: Backend, context: int
) -> Roofline:
    matrices = {
        name: each
        for name, each in stored.items()
        if len(each.shape) > 1 and (name == HEAD or name not in TABLES)
    }
    weights = sum(math.prod(each.shape) for each in matrices.values())
    experts = sum(math.prod(each.shape) for name, each in matrices.items() if ".experts." in name)
    mixtures = [mlp for layer in stack.layers if isinstance(mlp := layer.mlp, Experts)]
    memory, itemsize = MemoryPlan(stack, context), backend.cache_dtype.itemsize
    return Roofline(
        card,
        len(stack.layers),
        weights - experts,
        memory.page_bytes(itemsize) * context / PAGE_SIZE + memory.state_slot_bytes(itemsize),
        sum(sizing.stored_bytes(each, backend) for each in matrices.values()) / weights,
        experts,
        max((each.num_experts_per_tok / each.num_experts for each in mixtures), default=0),
    )

"""Whole steps of the engines that `paceline serve` loads, as lists of launches."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple
from unittest.mock import patch

from paceline.config import KVCacheDType, Settings
from paceline.loading.engines import load_colocated
from paceline_kernels.layout import pages_for
from paceline_workers.drafter.block.device import DeviceDrafter
from paceline_workers.drafter.engine import DrafterEngine
from paceline_workers.drafter.stepwise import proposer as stepwise
from paceline_workers.link.local import LocalLink
from paceline_workers.link.messages import DraftRequest
from paceline_workers.models.memory import MemoryPlan
from paceline_workers.target import device_verifier
from paceline_workers.target.verifier import Job, Outcome, outcome_of
from tools.gpu_check.batches import QWEN_SAMPLING, Batch, running
from tools.gpu_check.loading import Synthetic
from tools.gpu_check.synthetic import Pair
from tools.gpu_rehearse.launches import Launch, NotingCard, absent_weight

CONTEXT, PROMPT_TOKENS = 1024, 2048


class Model(NamedTuple):
    pair: Pair
    deterministic: bool = False
    kv_cache_dtype: KVCacheDType = "auto"
    adapters: tuple[str, ...] = ()
    """Its requests are for the first."""


MODELS = {
    "8b": Model(Pair("Qwen3-8B")),
    "8b-head": Model(Pair("Qwen3-8B", head=True)),
    "8b-deterministic": Model(Pair("Qwen3-8B"), deterministic=True),
    "8b-int8": Model(Pair("Qwen3-8B"), kv_cache_dtype="int8"),
    "8b-eagle3": Model(Pair("Qwen3-8B", kind="EAGLE-3")),
    "27b": Model(Pair("Qwen3.6-27B", q4_k_m=True)),
    "27b-deterministic": Model(Pair("Qwen3.6-27B", q4_k_m=True), deterministic=True),
    "27b-fp8": Model(Pair("Qwen3.6-27B", q4_k_m=True), kv_cache_dtype="fp8"),
    "27b-lora": Model(Pair("Qwen3.6-27B", q4_k_m=True), adapters=("a", "b")),
    "27b-mtp": Model(Pair("Qwen3.6-27B", q4_k_m=True, kind="MTP")),
    "35b-a3b": Model(Pair("Qwen3.6-35B-A3B", q4_k_m=True)),
    "gemma-4": Model(Pair("gemma-4-26B-A4B", q4_k_m=True)),
    "gpt-oss": Model(Pair("gpt-oss-20b")),
}
BATCHES = {
    "plain": Batch(),
    "plain-4": Batch(requests=4),
    "chain": Batch("chain", 15),
    "chain-4": Batch("chain", 7, requests=4),
    "tree": Batch("tree", 63),
    "sampled": Batch("chain", 15, sampling=QWEN_SAMPLING),
}
STEPS = ["warm-up", *BATCHES, "prompt"]


class Step(NamedTuple):
    """The warm-up and a prompt have many passes. For a batch it is one turn of the loop."""

    name: str
    launches: list[Launch]
    bytes_read: int
    """Of weights and caches. Intermediates are apart, since a card's L2 holds most of them."""
    waits: int
    captures: int
    """Graphs that the warm-up had not captured."""

    @property
    def intermediate_bytes(self) -> int:
        return sum(launch.intermediate_bytes for launch in self.launches)

    @property
    def target_launches(self) -> int:
        return sum(not launch.drafts for launch in self.launches)


class _NotingLink(LocalLink):
    def __init__(self, engine: DrafterEngine, card: NotingCard) -> None:
        super().__init__(engine)
        self._card = card

    def send(self, request: DraftRequest) -> None:
        first = len(launches := self._card.launches)
        super().send(request)
        launches[first:] = [launch._replace(drafts=True) for launch in launches[first:]]


def rehearse(
    model: Model, architecture: int, names: Collection[str], whole: bool = True
) -> list[Step]:
    """The warm-up runs on a few layers, which have every kernel. So do steps, unless `whole`."""
    alike = len(set(model.pair.target.stack.layers)) == 1
    few = model._replace(pair=replace(model.pair, layers=1 if alike else 4))
    if not whole or "warm-up" not in names:
        return _rehearse(model if whole else few, architecture, names)
    warm_up, *short = _rehearse(few, architecture, names)
    steps = _rehearse(model, architecture, [step.name for step in short])
    return [warm_up, *(a._replace(captures=b.captures) for a, b in zip(steps, short, strict=True))]


@contextmanager
def on_noting_card(architecture: int, warm_up: bool) -> Iterator[NotingCard]:
    card = NotingCard(architecture)
    with ExitStack() as stack:
        stack.enter_context(card.installed())
        # Nothing is computed, so there is nothing to check, and no verdict to follow.
        stack.enter_context(patch("paceline_kernels.gpu.check.check_attention"))
        stack.enter_context(patch.object(device_verifier, "outcome_of", _keep_last_row))
        stack.enter_context(patch.object(stepwise, "MAX_SECONDS", math.inf))
        warmed = device_verifier.DeviceVerifier, DeviceDrafter, stepwise.StepwiseDrafter
        for each in () if warm_up else warmed:
            stack.enter_context(patch.object(each, "warm_up"))
        yield card


def _rehearse(model: Model, architecture: int, names: Collection[str]) -> list[Step]:
    with on_noting_card(architecture, "warm-up" in names) as card:
        return list(_steps(card, model, names))


def _keep_last_row(job: Job, leaf: int, token_after: Callable[[int], int]) -> Outcome:
    return outcome_of(job, len(job.tokens) - 1, token_after)


def _steps(card: NotingCard, model: Model, names: Collection[str]) -> Iterator[Step]:
    pair, models = model.pair, Synthetic.of(model.pair, absent_weight, 4096)
    models = replace(models, adapters=dict.fromkeys(model.adapters, ""))
    settings = Settings(
        attention_backend="triton",
        deterministic=model.deterministic,
        kv_cache_dtype=model.kv_cache_dtype,
        max_model_len=4096,
        max_num_seqs=32,
    )
    # With memory to spare, since `paceline plan` is what says whether a model fits.
    with patch("torch.cuda.mem_get_info", return_value=(2**37, 2**37)):
        engine, drafter = load_colocated(settings, models)
    assert drafter
    card.stepping = True
    link = _NotingLink(drafter, card)
    stack = models.open_drafter(pair.target, settings.overrides).config.stack
    plans = engine.model.memory, MemoryPlan(stack, CONTEXT)
    size = engine.model.backend.cache_dtype.itemsize
    cached = [
        pages_for(CONTEXT) * plan.page_bytes(size) + plan.state_slot_bytes(size) for plan in plans
    ]
    if "warm-up" in names:
        yield Step("warm-up", [each for each in card.launches if each.triton], 0, 0, 0)

    for name in (name for name in STEPS[1:] if name in names):
        batch, captures = BATCHES.get(name, BATCHES["chain"]), card.captures
        batch = batch._replace(adapter=min(model.adapters, default=""))
        card.launches, waits = [], card.clock.waits
        # No launch depends on the context's length, so a short prompt stands for a long one.
        with running(engine, link, batch, PROMPT_TOKENS if name == "prompt" else 8):
            if name != "prompt":
                engine.step()
                card.launches, waits = [], card.clock.waits
                engine.step()
            launches = list(card.launches)
        read = sum(launch.weight_bytes for launch in launches)
        read += batch.requests * sum(cached[: 2 if batch.budget else 1])
        late = card.captures - captures if "warm-up" in names else 0
        yield Step(name, launches, read, card.clock.waits - waits, late)

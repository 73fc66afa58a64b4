"""Timings of a loaded engine. Each includes the host's part."""

import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from paceline.loading.sizing import stored_bytes
from paceline_kernels.layout import PAGE_SIZE, pages_for
from paceline_workers.checkpoints.stack import EMBEDDING
from paceline_workers.checkpoints.weights import Weights
from paceline_workers.link.messages import Link
from paceline_workers.requests import Mode, Plan, Request
from paceline_workers.target.engine import TargetEngine
from tools.gpu_check.batches import Batch, running
from tools.gpu_check.scripted import ReplayingLink, SpoilingLink

ACCEPTED = 7  # Eight tokens a round, as published for these drafters.
_ROOM_TO_GROW = 512  # Early requests run on while the drafter catches up with later ones.


@dataclass
class Bench:
    engine: TargetEngine
    link: Link
    context: int = 1024
    steps: int = 16
    texts: int = 8
    text_tokens: int = 64
    clock: Callable[[], float] = time.perf_counter

    def rounds(self, batch: Batch) -> dict[str, float]:
        """Steps that each serve every request. A small cache gets shorter contexts."""
        fitting = self.engine.model.pages * PAGE_SIZE // batch.requests - _ROOM_TO_GROW
        context, seconds, tokens, drafts = min(self.context, max(fitting, PAGE_SIZE)), [], 0, 0
        with running(self.engine, SpoilingLink(self.link, ACCEPTED), batch, context):
            for _ in range(self.steps):
                began = self.clock()
                commits = self.engine.step()
                seconds.append(self.clock() - began)
                if not batch.serves_all(commits):
                    raise RuntimeError("a timed step left a request out, or gave it no drafts")
                tokens += sum(len(commit.tokens) for commit in commits)
                drafts += sum(len(commit.round.tokens) for commit in commits if commit.round)
        return {
            "ms": round(1000 * statistics.median(seconds), 3),
            "context": context,
            "drafts_per_round": drafts / (self.steps * batch.requests),
            "tokens_per_round": tokens / (self.steps * batch.requests),
            "tokens_per_second": round(tokens / sum(seconds), 1),
        }

    def prompt(self, batch: Batch) -> dict[str, float]:
        """From the arrival of a prompt of two contexts to the end of its first round."""
        seconds = []
        for _ in range(min(self.steps, 3)):
            began = self.clock()
            with running(self.engine, self.link, batch, 2 * self.context):
                seconds.append(self.clock() - began)
        return {"tokens": 2 * self.context, "ms": round(1000 * statistics.median(seconds), 3)}

    def bandwidth_share(self, weights: Weights, plain: dict[str, float]) -> float | None:
        """Of the card's rated bandwidth, what reading the weights and the cache once comes to."""
        backend, memory = self.engine.model.backend, self.engine.model.memory
        if backend.device.type != "cuda":
            return None
        card, size = torch.cuda.get_device_properties(backend.device), backend.dtype.itemsize
        matrices = (each for name, each in weights.stored.items() if name != EMBEDDING)
        read = sum(stored_bytes(each, backend) for each in matrices) + memory.state_slot_bytes(size)
        read += pages_for(int(plain["context"])) * memory.page_bytes(size)
        bytes_per_ms = 2 * card.memory_clock_rate * card.memory_bus_width / 8
        return round(float(read / bytes_per_ms / plain["ms"]), 3)

    def parting(self) -> dict[str, Any]:
        """Greedy texts that leave those of lone plain requests. Random weights often nearly tie."""
        engine, tokens = self.engine, range(self.engine.model.config.vocab_size)
        length = min(self.context, 32)
        prompts = {str(n): random.Random(n).choices(tokens, k=length) for n in range(self.texts)}

        def texts(mode: Mode, link: Link | None, together: bool = False) -> dict[str, list[int]]:
            whole = {name: list(prompt) for name, prompt in prompts.items()}
            for names in [list(prompts)] if together else [[name] for name in prompts]:
                for name in names:
                    request = Request(
                        name, prompts[name], self.text_tokens, cache_salt=f"{mode}{together}"
                    )
                    engine.add(request, Plan(mode, 7 if link else 0, wait_for_draft=True), link)
                while engine.sequences:
                    for commit in engine.step():
                        whole[commit.request_id] += commit.tokens
            return whole

        plain = texts("off", None)
        others = {
            "chain": texts("chain", ReplayingLink(plain)),
            "tree": texts("tree", ReplayingLink(plain)),
            "batch": texts("off", None, together=True),
        }
        parted = {way: sum(its[n] != plain[n] for n in plain) for way, its in others.items()}
        return {"texts": self.texts, "tokens_each": self.text_tokens, "parted": parted}

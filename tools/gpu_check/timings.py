"""One timing stage: `python -m tools.gpu_check.timings STAGE REPORT [toy]`.

The report is rewritten after each figure, so a stage that fails keeps what it had measured.
"""

import json
import random
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from paceline.sizing import stored_bytes
from paceline_kernels.gpu.backend import TritonBackend
from paceline_kernels.layout import Segment, pages_for
from paceline_workers.checkpoints.stack import EMBEDDING
from paceline_workers.link.local import LocalLink
from paceline_workers.link.messages import Link
from paceline_workers.models.target import TargetModel
from paceline_workers.requests import Mode, Plan, Request, Sampling
from paceline_workers.target import peer
from paceline_workers.target.device_verifier import DeviceVerifier
from paceline_workers.target.engine import TargetEngine
from paceline_workers.target.verifier import Job
from tools.gpu_check import peers
from tools.gpu_check.peers import Figures, milliseconds
from tools.gpu_check.scripted import NOISE_ALONE, ReplayingLink, SpoilingLink, drafter_process
from tools.gpu_check.synthetic import DEVICE, DTYPE, Pair

ACCEPTED = 7  # Eight tokens a round, as published for these drafters.


class Bench:
    def __init__(self, pair: Pair, seats: int) -> None:
        self.pair, self.context = pair, 4 if pair.toy else 1024
        self.positions = self.context + 512
        self.pages = seats * pages_for(self.positions + 64)
        backend = TritonBackend(DEVICE, DTYPE)
        self.model = TargetModel(
            pair.target(), backend, self.positions, self.pages, pair.taps, seats
        )
        self.engine = TargetEngine(
            DeviceVerifier(self.model, graphs=True), chunk_rows=2048, max_cached=0
        )

    def prompt(self, seed: int, length: int) -> list[int]:
        return random.Random(seed).choices(range(self.model.config.vocab_size), k=length)

    def step(self, plan: Plan, link: Link | None = None, requests: int = 1) -> dict[str, float]:
        """A whole turn of the engine's loop, host included, once every prompt is in."""
        engine, link = self.engine, link and SpoilingLink(link, ACCEPTED)
        for index in range(requests):
            request = Request(str(index), self.prompt(index, self.context), 512, NOISE_ALONE)
            engine.add(request, Plan(), link)
        while not all(sequence.generated for sequence in engine.sequences.values()):
            engine.step()
        engine.replan(dict.fromkeys(engine.sequences, plan))
        counts: list[int] = []
        ms = milliseconds(
            lambda: counts.extend(len(c.tokens) for c in engine.step()), self.pair.toy
        )
        for index in range(requests):
            engine.remove(str(index))
        engine.drafting.flush()
        tokens = sum(counts) / len(counts)
        return {
            "ms": ms,
            "tokens_per_round": tokens,
            "tokens_per_second": round(1000 * requests * tokens / ms),
        }

    def verify(self, rows: int) -> float:
        parents = [-1, *(row // 2 for row in range(rows - 1))]
        segment = Segment(
            range(pages_for(self.context + rows)), self.context, parents, 0, rows == 1
        )
        job = Job(self.prompt(0, rows), segment, Sampling())
        return milliseconds(lambda: self.engine.verifier.verify([job]), self.pair.toy)

    def bandwidth_share(self, ms: float) -> float | None:
        """Of the card's rated bandwidth, what reading the weights and the cache once comes to."""
        if DEVICE.type != "cuda":
            return None
        card, tensors = torch.cuda.get_device_properties(DEVICE), self.pair.target().weights.stored
        read = sum(
            stored_bytes(each, self.model.backend)
            for name, each in tensors.items()
            if name != EMBEDDING
        )
        read += pages_for(self.context) * self.model.memory.page_bytes(DTYPE.itemsize)
        bytes_per_ms = 2 * card.memory_clock_rate * card.memory_bus_width / 8
        return round(float(read / bytes_per_ms / ms), 3)

    def parting(self) -> dict[str, object]:
        """Greedy texts that leave plain's. Random weights have more near-ties than trained ones."""
        count, length = (1, 3) if self.pair.toy else (8, 64)
        prompts = {str(index): self.prompt(index, min(self.context, 32)) for index in range(count)}

        def texts(mode: Mode, link: Link | None) -> dict[str, list[int]]:
            whole = {name: list(prompt) for name, prompt in prompts.items()}
            for name, prompt in prompts.items():
                self.engine.add(Request(name, prompt, length), Plan(mode, 7, patient=True), link)
                while self.engine.sequences:
                    whole[name] += [
                        token for commit in self.engine.step() for token in commit.tokens
                    ]
            return whole

        plain, modes = texts("off", None), list[Mode](["chain", "tree"])
        drafted = {mode: texts(mode, ReplayingLink(plain)) for mode in modes}
        parted = {
            mode: sum(each[name] != plain[name] for name in plain) for mode, each in drafted.items()
        }
        return {"texts": count, "tokens_each": length, "parted": parted}


def in_steps(figures: dict[str, float], plain: dict[str, float]) -> dict[str, float]:
    return figures | {"plain_steps": round(figures["ms"] / plain["ms"], 3)}


def dense(toy: bool) -> Figures:
    crowds = (2,) if toy else (8, 32)
    bench, chain = (
        Bench(Pair("Qwen3-8B", q4_k_m=False, toy=toy), max(crowds)),
        Plan("chain", 15, patient=True),
    )
    yield "plain", (plain := bench.step(Plan()))
    one_row = {"ms": bench.verify(1)}
    for rows in (16, 64):
        yield f"verify_{rows}_rows", in_steps({"ms": bench.verify(rows)}, one_row)
    colocated = LocalLink(bench.pair.drafter(bench.positions, bench.pages))
    yield "round_colocated", in_steps(bench.step(chain, colocated), plain)
    with drafter_process(bench.pair, bench.positions, bench.pages) as link:
        yield "round_split", in_steps(bench.step(chain, link), plain)
    for requests in crowds:
        yield f"plain_{requests}_requests", bench.step(Plan(), None, requests)
        yield (
            f"chain_7_{requests}_requests",
            bench.step(Plan("chain", 7, patient=True), colocated, requests),
        )
    yield "texts_parting", bench.parting()
    yield "plain_share_of_bandwidth", bench.bandwidth_share(plain["ms"])


def hybrid(toy: bool) -> Figures:
    bench = Bench(Pair("Qwen3.6-27B", q4_k_m=True, toy=toy), seats=1)
    yield "plain", (plain := bench.step(Plan()))
    colocated = LocalLink(bench.pair.drafter(bench.positions, bench.pages))
    yield "round_22_nodes", in_steps(bench.step(Plan("tree", 22, patient=True), colocated), plain)
    if DEVICE.type == "cuda":
        yield "peak_gib", round(torch.cuda.max_memory_reserved() / 2**30, 2)
        yield "texts_parting", bench.parting()
    yield "plain_share_of_bandwidth", bench.bandwidth_share(plain["ms"])


STAGES: dict[str, Callable[[bool], Figures]] = {
    "dense": dense,
    "hybrid": hybrid,
    "attention": peers.attention,
    "transformers": peers.transformers_step,
}

if __name__ == "__main__":
    stage, report, *toy = sys.argv[1:]
    peer.DEAD_AFTER_SECONDS = 60  # The interpreter is slow.
    torch.set_num_threads(1)
    figures = {}
    with torch.no_grad():
        for name, value in STAGES[stage](bool(toy)):
            figures[name] = value
            Path(report).write_text(json.dumps(figures))

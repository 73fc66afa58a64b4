"""Times the host's part of a step. Reads a batch's name from each line, and answers in JSON."""

import gc
import json
import statistics
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import torch

from paceline_workers.checkpoints.drafters import DrafterCheckpoint
from paceline_workers.checkpoints.targets import TargetCheckpoint
from paceline_workers.checkpoints.weights import Shapes, Weights, held
from paceline_workers.drafter.block.device import DeviceDrafter
from paceline_workers.drafter.engine import DrafterEngine
from paceline_workers.link.local import LocalLink
from paceline_workers.models.dflash import DFlashModel
from paceline_workers.models.target import TargetModel
from paceline_workers.requests import Round
from paceline_workers.target.device_verifier import DeviceVerifier
from paceline_workers.target.engine import TargetEngine
from tools.gpu_check.batches import Batch, running
from tools.gpu_check.synthetic import Pair
from tools.gpu_rehearse.card import Card
from tools.gpu_rehearse.hollow import VOCAB_SIZE, HollowBackend

CONTEXT, PROMPT_TOKENS, STEPS = 256, 2048, 12
_POSITIONS, _PAGES, _STATE_SLOTS = 4096, 2048, 32


class Case(NamedTuple):
    batch: Batch
    lookup: bool = False


CASES = {
    "plain": Case(Batch()),
    "chain-15": Case(Batch("chain", 15)),
    "tree-63": Case(Batch("tree", 63)),
    # So low that the tree is still built in full.
    "tree-63-prices-lookup": Case(Batch("tree", 63, prices=(1e-4,) * 63), lookup=True),
    "32-plain": Case(Batch(requests=32)),
    "32-chains-7": Case(Batch("chain", 7, requests=32)),
    "prompt-2048": Case(Batch("chain", 15)),
}


def _absent(shapes: Shapes) -> Weights:
    tensors = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    return Weights(Path(), held(tensors))


class Timer:
    def __init__(self, card: Card) -> None:
        pair, backend = Pair("Qwen3-8B", vocab_size=VOCAB_SIZE), HollowBackend(card)
        target = TargetCheckpoint(pair.target, _absent(pair.target.shapes()))
        checkpoint = DrafterCheckpoint(pair.drafter, _absent(pair.drafter_shapes))
        model = TargetModel(target, backend, _POSITIONS, _PAGES, pair.taps, _STATE_SLOTS)
        self.engine = TargetEngine(DeviceVerifier(model, True), PROMPT_TOKENS, max_cached=0)
        drafter = DFlashModel(checkpoint, target, backend, _POSITIONS, _PAGES)
        self.blocks, self._clock = DeviceDrafter(drafter, True), card.clock

    def time(self, name: str) -> dict[str, float]:
        """The median step, or a prompt from its arrival to the end of its first round."""
        (batch, lookup), engine = CASES[name], self.engine
        link, rounds = LocalLink(DrafterEngine(self.blocks, ["lookup"] * lookup)), list[Round]()
        gc.collect()
        with ExitStack() as stack:

            def start(tokens: int) -> None:
                stack.enter_context(running(engine, link, batch, tokens))

            def step() -> None:
                rounds.extend(commit.round for commit in engine.step() if commit.round)

            if name == "prompt-2048":
                samples = [self._measure(lambda: start(PROMPT_TOKENS))]
                step()
            else:
                start(CONTEXT)
                samples = [self._measure(step) for _ in range(STEPS)]
        link.close()
        serial, host, waits = map(statistics.median, zip(*samples, strict=True))
        return {
            "serial_ms": 1000 * serial,
            "host_ms": 1000 * host,
            "waits": waits,
            "drafts": statistics.mean(len(each.tokens) for each in rounds),
            "accepted": statistics.mean(each.accepted for each in rounds),
        }

    def _measure(self, work: Callable[[], None]) -> tuple[float, float, int]:
        clock = self._clock
        clock.stop()
        serial, host, waits = clock.serial, clock.host, clock.waits
        work()
        clock.stop()
        return clock.serial - serial, clock.host - host, clock.waits - waits


if __name__ == "__main__":
    torch.set_num_threads(1)
    with (card := Card(90, "cpu")).installed():
        timer = Timer(card)
        for line in sys.stdin:
            print(json.dumps(timer.time(line.strip())), flush=True)

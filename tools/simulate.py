"""Split against colocated placement on simulated cards: `python -m tools.simulate`."""

import random
import time
from dataclasses import replace

from paceline.router.costs import Costs
from paceline.router.policy import RequestStats, SpeculationOptions
from paceline.router.router import Load, plan_load
from paceline.simulation.cluster import Scenario, simulate
from paceline.simulation.roofline import CARDS, Roofline
from tools.tables import print_table

H100, CONTEXT, LOADS = CARDS["H100"], 1024, (1, 4, 16, 32, 64)
_LAYER_CACHE = CONTEXT * 4096  # Eight heads of 128, for keys and for values, in 16 bits.


def dense(layers: int, weights: float, ranks: int = 1) -> Roofline:
    return Roofline(H100, layers, weights, layers * _LAYER_CACHE, ranks=ranks)


# At this acceptance a chain of 15 gives 8.0 tokens a round, SGLang's published figure for DFlash.
DFLASH = dense(5, 1.67e9)
QWEN = Scenario(dense(36, 7.57e9), DFLASH, 0.897, max_drafts=15, block=16, feature_bytes=8192)
PROMPTED = replace(QWEN, prompt_tokens=2048)
LLAMA = Scenario(dense(80, 69.5e9, 4), dense(16, 1.24e9), 0.8, 16, block=None, feature_bytes=0)
LLAMA_BLOCK = replace(QWEN, target=LLAMA.target, drafter=dense(5, 5.3e9), feature_bytes=16384)
# A 32B leaves an 80 GiB card 9 GiB of cache, and 4 beside its drafter.
FULL = replace(QWEN, target=dense(64, 32e9), drafter=dense(5, 2.5e9), max_running=36)

CASES = {  # Colocated, split, the cards of a target, and all the cards.
    "8B with DFlash": (QWEN, QWEN, 1, 20),
    "The same, with prompts of 2,048": (PROMPTED, PROMPTED, 1, 20),
    "A 32B that fills its card": (replace(FULL, max_running=16), FULL, 1, 20),
    "70B on four cards, with a block drafter": (LLAMA_BLOCK, LLAMA_BLOCK, 4, 40),
    "70B on four cards, with a 1B": (LLAMA, LLAMA, 4, 40),
}


def equal_cards(colocated: Scenario, split: Scenario, ranks: int, cards: int, load: int) -> str:
    most = cards // ranks
    speed, drafters = max(
        (simulate(split, load * most, most - fewer, fewer * ranks).tokens_per_second, fewer * ranks)
        for fewer in range(1, most // 3 + 1)
    )
    return f"{speed / simulate(colocated, load * most, most, 0).tokens_per_second:.2f} ({drafters})"


def short_pool(load: int, drafters: int, targets: int = 32) -> str:
    speed, busy, swing = simulate(QWEN, load * targets, targets, drafters)
    plain = load * targets / QWEN.target(load, load)
    return f"{speed / plain:.2f}, {busy:.0%}, {swing:.0%}"


def cheap_cards(load: int, card: str, targets: int = 8) -> str:
    split = replace(QWEN, drafter=replace(DFLASH, card=CARDS[card]))
    speed = simulate(split, load * targets, targets, targets).tokens_per_second
    return f"{speed / simulate(QWEN, load * targets, targets, 0).tokens_per_second:.2f}"


def planning_seconds(targets: int = 1000, requests: int = 64) -> float:
    """With no two requests alike."""
    noise, steps = random.Random(0), {2**n: QWEN.target(2**n, requests) for n in range(11)}
    costs, loads = Costs(steps, 1e-4, 1e-9, parallel=True, draft_pass=1e-3), []
    for _ in range(targets):
        stats = {
            str(n): RequestStats(
                SpeculationOptions(), noise.uniform(0.3, 0.95), noise.randrange(8192)
            )
            for n in range(requests)
        }
        loads.append(Load(costs, stats, 256, 0.8))
    began = time.perf_counter()
    for load in loads:
        plan_load(load, sharers=3)
    return time.perf_counter() - began


def main() -> None:
    print(f"Planning for 1,000 targets of 64 requests took {planning_seconds():.2f} s here")
    loads = [f"{load} a target" for load in LOADS]
    print_table(
        "Split over colocated on as many cards, and the best pool's drafters",
        ["Case", *loads],
        ([name, *(equal_cards(*case, load) for load in LOADS)] for name, case in CASES.items()),
    )
    print_table(
        "32 targets: speed over plain decoding, how busy a drafter is, and how far plans swing",
        ["Drafters", *loads],
        ([size, *(short_pool(load, size) for load in LOADS)] for size in (1, 2, 4, 8, 16)),
    )
    print_table(
        "One more card for each target's drafter, over colocated without it",
        ["Card", *loads],
        ([card, *(cheap_cards(load, card) for load in LOADS)] for card in ("L4", "L40S", "H100")),
    )


if __name__ == "__main__":
    main()

"""One timing stage: `python -m tools.gpu_check.timings STAGE REPORT [toy]`.

The report is rewritten after each figure, so a stage that fails keeps what it had measured.
"""

import json
import logging
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from paceline.config import Settings
from paceline.loading.capacity import NoRoom
from paceline_kernels.layout import PAGE_SIZE
from paceline_workers.target import peer
from paceline_workers.target.costs import measure_step_costs
from tools.gpu_check import peers
from tools.gpu_check.batches import QWEN_SAMPLING, Batch
from tools.gpu_check.bench import Bench
from tools.gpu_check.loading import DEVICE, Synthetic, random_weights
from tools.gpu_check.peers import Figures
from tools.gpu_check.scripted import NOISE_ALONE
from tools.gpu_check.starting import started
from tools.gpu_check.synthetic import Pair

PLAIN, CHAIN = Batch(sampling=NOISE_ALONE), Batch("chain", 15, sampling=NOISE_ALONE)
TREE = Batch("tree", 22, sampling=NOISE_ALONE)
_DENSE, _HYBRID = Pair("Qwen3-8B"), Pair("Qwen3.6-27B", q4_k_m=True)
_INTERPRETED = {"attention_backend": "triton", "dtype": "float16"}


def stage(pair: Pair, more: Callable[[Bench], Figures], toy: bool, **options: Any) -> Figures:
    """Starts the engines with serve's defaults, and times a plain step, a round and `more`."""
    options = {"placement": "colocated"} | options | (_INTERPRETED if DEVICE.type == "cpu" else {})
    settings = Settings(**options, **{"max_model_len": 256, "max_num_seqs": 2} if toy else {})
    if 0 < torch.cuda.device_count() < settings.tensor_parallel_size:
        yield "skipped", "it needs two cards"
        return
    models = Synthetic.of(replace(pair, toy=toy), random_weights, settings.max_model_len)
    began = time.monotonic()
    with started(settings, models) as (engine, link):
        model = engine.model
        if DEVICE.type == "cuda":  # The interpreter would take minutes.
            engine.costs = costs = measure_step_costs(engine.verifier)
            yield "ms_by_rows", {rows: round(1000 * each, 3) for rows, each in costs.steps.items()}
        yield (
            "start_up",
            {
                "seconds": round(time.monotonic() - began, 1),
                "backend": str(model.backend),
                "ranks": 1 + len(engine.followers.pids if engine.followers else ()),
                "max_model_len": model.positions,
                "cache_tokens": model.pages * PAGE_SIZE,
                "max_running": engine.scheduler.max_running,
            },
        )
        bench = Bench(engine, link, 4, 1, 2, 3) if toy else Bench(engine, link)
        yield "plain", (plain := bench.rounds(PLAIN))
        yield "chain_15", bench.rounds(CHAIN)
        if settings.tensor_parallel_size == 1:
            yield "share_of_bandwidth", bench.bandwidth_share(models.open_target().weights, plain)
        yield from more(bench)
        if DEVICE.type == "cuda":
            yield "peak_gib", round(torch.cuda.max_memory_reserved() / 2**30, 2)


def _crowds(bench: Bench) -> Figures:
    for requests in sorted({min(each, bench.engine.scheduler.max_running) for each in (8, 32)}):
        yield f"plain_{requests}_requests", bench.rounds(PLAIN._replace(requests=requests))
        chains = CHAIN._replace(budget=7, requests=requests)
        yield f"chain_7_{requests}_requests", bench.rounds(chains)


def _prompts(bench: Bench) -> Figures:
    yield "prompt_plain", bench.prompt(PLAIN)
    yield "prompt_drafted", bench.prompt(CHAIN)


def _tree(bench: Bench) -> Figures:
    yield "tree_22", bench.rounds(TREE)


def _dense(bench: Bench) -> Figures:
    yield from _tree(bench)
    yield from _crowds(bench)
    yield from _prompts(bench)
    for name, sampling in {
        "top_k_and_top_p": QWEN_SAMPLING,
        "top_p": replace(QWEN_SAMPLING, top_k=None),
        "penalties": replace(QWEN_SAMPLING, presence_penalty=1.5, repetition_penalty=1.05),
    }.items():
        yield f"plain_{name}", bench.rounds(PLAIN._replace(sampling=sampling))
        yield f"chain_15_{name}", bench.rounds(CHAIN._replace(sampling=sampling))
    yield "chain_15_masks", bench.rounds(CHAIN._replace(masked=True))
    if find_spec("llguidance"):
        from tools.gpu_check.grammars import inside_a_string

        logits_processor = inside_a_string(bench.engine.model.config.vocab_size)
        yield "chain_15_grammar", bench.rounds(CHAIN._replace(logits_processor=logits_processor))
    else:
        yield "chain_15_grammar", "not timed, since llguidance is not installed"
    yield "texts_parting", bench.parting()


def _split(bench: Bench) -> Figures:
    yield from _crowds(bench)
    yield from _prompts(bench)


def _brief(bench: Bench) -> Figures:
    yield from _tree(bench)
    yield from _prompts(bench)
    yield "texts_parting", bench.parting()


STAGES: dict[str, Callable[[bool], Figures]] = {
    "dense": partial(stage, _DENSE, _dense),
    "hybrid": partial(stage, _HYBRID, _brief),
    "split": partial(stage, _DENSE, _split, placement="split", link_features="q8_0"),
    "dense-deterministic": partial(stage, _DENSE, _brief, deterministic=True),
    "hybrid-deterministic": partial(stage, _HYBRID, _brief, deterministic=True),
    "head": partial(stage, replace(_DENSE, head=True), _tree),
    "tensor-parallel": partial(stage, _DENSE, _prompts, tensor_parallel_size=2),
    "attention": peers.attention,
    "transformers": peers.transformers_step,
}


def main(name: str, report: str, toy: object = None) -> None:
    logging.basicConfig(level=logging.INFO)
    if DEVICE.type == "cpu":
        peer.DEAD_AFTER_SECONDS = 60  # The interpreter is slow.
    figures = {}

    def record(key: str, value: object) -> None:
        figures[key] = value
        Path(report).write_text(json.dumps(figures))

    try:
        for figure in STAGES[name](bool(toy)):
            record(*figure)
    except NoRoom as refusal:
        record("skipped", str(refusal))


if __name__ == "__main__":
    main(*sys.argv[1:])

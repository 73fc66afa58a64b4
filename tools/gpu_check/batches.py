"""Batches of requests, brought to the point where every step serves them all."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import NamedTuple

from paceline_workers.link.messages import Link
from paceline_workers.requests import Commit, Mode, Plan, Request, Sampling
from paceline_workers.target.engine import TargetEngine
from paceline_workers.target.logits_processor import LogitsProcessor

QWEN_SAMPLING = Sampling(temperature=0.7, top_k=20, top_p=0.8)

_numbers = count()


class Batch(NamedTuple):
    mode: Mode = "off"
    budget: int = 0
    requests: int = 1
    sampling: Sampling = Sampling()
    prices: tuple[float, ...] = ()
    masked: bool = False
    """Whether every row has a mask, as `min_tokens` gives it."""
    logits_processor: Callable[[Request], LogitsProcessor] | None = None
    adapter: str = ""

    def serves_all(self, commits: list[Commit]) -> bool:
        """Whether every request had a round, and one with drafts if they were wanted."""
        rounds = [commit.round for commit in commits if commit.round]
        return sum(bool(each.tokens) or not self.budget for each in rounds) == self.requests


@contextmanager
def running(
    engine: TargetEngine, link: Link | None, batch: Batch, prompt_tokens: int
) -> Iterator[None]:
    """Adds requests that share no prefix, and steps until all of them have a round at once."""
    plan, names = Plan(batch.mode, batch.budget, batch.prices, wait_for_draft=True), []
    for index in range(batch.requests):
        names.append(name := str(next(_numbers)))
        prompt = random.Random(index).choices(
            range(engine.model.config.vocab_size), k=prompt_tokens
        )
        room, sampling = engine.model.positions - prompt_tokens, replace(batch.sampling, seed=index)
        request = Request(name, prompt, room, sampling, cache_salt=name, adapter=batch.adapter)
        if batch.masked:
            request = replace(request, min_tokens=room, stop_token_ids=frozenset([1]))
        logits_processor = batch.logits_processor(request) if batch.logits_processor else None
        engine.add(request, plan, link if batch.budget else None, logits_processor)
    try:
        while not batch.serves_all(engine.step()):
            if len(engine.sequences) < batch.requests or (
                batch.budget and not (link and link.alive)
            ):
                raise RuntimeError("the requests never had a round together")
        yield
    finally:
        for name in names:
            engine.remove(name)
        engine.drafting.flush()

"""A real split run beside its simulation, with one core for the target and one for the drafter.

The simulation is given only what the colocated run measured, and so predicts the split one.
"""

import argparse
import asyncio
import multiprocessing
import signal
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import fmean
from typing import Any
from uuid import uuid4

import numpy as np

from paceline.commands.support.prompts import read_prompts
from paceline.config import Settings
from paceline.frontend.preflight import resolve_models
from paceline.frontend.prompt.prompter import Prompter
from paceline.frontend.request.chat import Chat
from paceline.loading.engines import load_colocated, load_drafter
from paceline.router.acceptance import Acceptance
from paceline.router.costs import Costs
from paceline.router.policy import SpeculationOptions
from paceline.router.router import Load, Plans, plan_load
from paceline.serving.service import TargetService
from paceline.simulation.cluster import Scenario, simulate
from paceline_workers.draft_costs import DraftCosts
from paceline_workers.link.client import SocketLink
from paceline_workers.link.local import LocalLink
from paceline_workers.link.messages import Link
from paceline_workers.link.server import DraftServer
from paceline_workers.requests import Request
from paceline_workers.target.costs import lower_hull
from paceline_workers.target.engine import TargetEngine
from tools.tables import print_table

_BUDGET = 7


@dataclass
class _Entrant:
    tokens: int = 0
    seconds: float = 0.0
    costs: DraftCosts = field(default_factory=DraftCosts)
    acceptance: Acceptance = field(default_factory=lambda: Acceptance(fade=1))

    async def turn(self, service: TargetService, prompts: Sequence[list[int]], limit: int) -> None:
        """It counts only the time in which all the requests are decoding."""

        async def ask(prompt: list[int]) -> list[tuple[float, int]]:
            request, seen = Request(uuid4().hex, prompt, limit), []
            async for commits in service.generate(request, SpeculationOptions(budget=_BUDGET)):
                seen.append((time.monotonic(), sum(len(each.tokens) for each in commits)))
                for verified in filter(None, (each.round for each in commits)):
                    self.acceptance.observe(verified)
            return seen

        streams = await asyncio.gather(*map(ask, prompts))
        start, end = max(each[0][0] for each in streams), min(each[-1][0] for each in streams)
        self.tokens += sum(count for each in streams for at, count in each if start < at <= end)
        self.seconds += max(0, end - start)


def _scenario(engine: TargetEngine, colocated: _Entrant, context: float) -> Scenario:
    assert engine.costs
    costs, per_key = Costs(lower_hull(engine.costs.steps), 0), engine.costs.per_key
    per_pass, per_request = colocated.costs.line()
    return Scenario(
        target=lambda rows, _: float(costs.step(np.array(rows))) + per_key * rows * context,
        drafter=lambda _, requests: per_pass + per_request * requests,
        acceptance=colocated.acceptance.estimate(),
        max_drafts=_BUDGET,
        block=None if engine.drafting.stepwise else 1,
        feature_bytes=engine.features.row_bytes,
    )


def _draft(settings: Settings, pipe: "Connection[Any, Any]") -> None:
    engine = load_drafter(settings, resolve_models(settings))
    pipe.send(DraftServer(engine, "127.0.0.1").lease("target"))
    signal.pause()


async def _plan(load: Load) -> Plans:
    return plan_load(load)


async def _run(given: argparse.Namespace) -> None:
    settings = Settings(model=given.model, cpu_threads=1, max_model_len=2048)
    engine, drafter = load_colocated(settings, models := resolve_models(settings))
    assert drafter
    links: dict[str, Link] = {"Colocated": LocalLink(drafter)}
    spawn = multiprocessing.get_context("spawn")
    for ahead in (0, *given.draft_ahead):
        ours, theirs = spawn.Pipe()
        own = settings.model_copy(update={"draft_ahead": ahead})
        spawn.Process(target=_draft, args=(own, theirs), daemon=True).start()
        links[f"Ahead of {ahead}" if ahead else "Split"] = SocketLink(ours.recv(), 10)
    service, rows = TargetService(engine, settings, _plan), []
    prompter = Prompter(engine.model.config, models)
    prompts = [
        list(prompter.chat(Chat.read({"messages": [{"role": "user", "content": text}]})).tokens)
        for text in (each.prompt for each in read_prompts(given.prompts, given.limit))
    ]
    for requests in given.requests:
        entrants = defaultdict[str, _Entrant](_Entrant)
        for at in range(0, len(prompts), requests):
            for name, service.link in links.items():
                engine.draft_costs = entrants[name].costs
                await entrants[name].turn(service, prompts[at : at + requests], given.max_tokens)
        context = fmean(map(len, prompts)) + given.max_tokens / 2
        scenario = _scenario(engine, entrants["Colocated"], context)
        speeds = [each.tokens / each.seconds for each in entrants.values()]
        speeds += [simulate(scenario, requests, 1, pool).tokens_per_second for pool in (0, 1)]
        rows.append([requests, *(f"{speed:.1f}" for speed in speeds)])
    service.close()
    columns = ["Requests", *links, "Colocated, simulated", "Split, simulated"]
    print_table("Tokens a second, while decoding", columns, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prompts", type=Path, help="JSON Lines, as for `paceline bench`")
    add("--model")
    add("--requests", type=int, nargs="+", default=[1, 4, 8], help="at once")
    add("--draft-ahead", type=int, nargs="+", default=[], help="further split drafters to run")
    add("--limit", type=int, default=16, help="prompts")
    add("--max-tokens", type=int, default=128)
    asyncio.run(_run(parser.parse_args()))


if __name__ == "__main__":
    main()

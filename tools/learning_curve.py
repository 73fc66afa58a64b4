"""Serve with `--learn` under bursts of traffic, and measure what each promoted drafter gains.

The measuring requests have a `cache_salt`, so nothing is learned from them. At the end, a second
server that never learned takes turns with the first.
"""

import asyncio
import json
import random
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import typer
from matplotlib.figure import Figure
from rich.console import Console

from paceline.commands.support.bench.clients import Client
from paceline.commands.support.bench.runs import Entrant, measure, parse_modes
from paceline.commands.support.bench.tables import speeds
from paceline.commands.support.prompts import Prompt, read_prompts
from paceline.frontend.request.options import Options
from paceline_workers.learning.folder import LearningFolder
from tools.race import Field

_MODES = parse_modes("off,auto")
_TRAFFIC = Options.read({"max_tokens": 192, "speculation": {"mode": "auto"}})
_MEASURING = Options.read({"max_tokens": 128, "temperature": 0})
_STREAMS, _FIRST_BURST, _LARGEST_BURST = 32, 96, 320
_PROBE_EVERY = 5  # Of the measuring prompts, whose four sets take turns.
_QUIET_SECONDS = 6  # With no cycle for this long, the trainer is waiting for replies.


@dataclass
class Experiment:
    client: Client
    folder: LearningFolder
    traffic: Iterator[Prompt]
    probes: Sequence[Prompt]
    points: list[dict[str, Any]] = field(default_factory=list)
    requests: int = 0
    changed: int = 0
    began: float = field(default_factory=time.monotonic)

    @property
    def minutes(self) -> float:
        return (time.monotonic() - self.began) / 60

    @property
    def gain(self) -> float:
        return float(self.points[-1]["tokens_per_round"] / self.points[0]["tokens_per_round"])

    async def run(self, minutes: float, goal: float) -> None:
        """A request that fails ends it with an error."""
        size = _FIRST_BURST
        await self.probe()
        # A round of traffic and training takes about as long as the last, for each request.
        while size >= _STREAMS and self.gain < goal:
            began = self.minutes
            await self.burst(size)
            await self.rest(until=minutes)
            await self.probe()
            affordable = int(0.9 * size * (minutes - self.minutes) / (self.minutes - began))
            size = min(2 * size, _LARGEST_BURST, affordable)

    async def burst(self, size: int) -> None:
        streams = asyncio.Semaphore(_STREAMS)

        async def ask(number: int, prompt: Prompt) -> None:
            own = {"temperature": 0 if number % 3 else 0.8, "seed": number}
            async with streams:
                await self.client(prompt.prompt, _TRAFFIC.model_copy(update=own))

        prompts = enumerate(islice(self.traffic, size), start=self.requests)
        self.requests += len(await asyncio.gather(*(ask(*each) for each in prompts)))

    async def rest(self, until: float) -> None:
        """Leave the cores to the trainer, but for one checked request at each promotion."""
        busy_at, promotions = time.monotonic(), self.folder.read().progress.promotions
        while time.monotonic() - busy_at < _QUIET_SECONDS and self.minutes < until:
            await asyncio.sleep(0.2)
            progress = self.folder.read().progress
            if progress.promotions > promotions:
                await self.compare([next(self.traffic)])
            if progress.steps or progress.promotions > promotions:
                busy_at, promotions = time.monotonic(), progress.promotions

    async def compare(self, prompts: Sequence[Prompt]) -> dict[str, Any]:
        entrants = {word: Entrant(self.client, _MODES[word]) for word in ("auto", "off")}
        auto, _ = await measure(entrants, prompts, 1, _MEASURING)
        self.requests += 2 * auto.requests
        self.changed += auto.requests - auto.texts_agreeing
        return {"tokens_per_round": auto.tokens_per_round, "speed": auto.decode_ratio_to_plain}

    async def probe(self) -> None:
        point = {"minutes": self.minutes, **self.folder.read().progress.model_dump()}
        self.points.append(point | await self.compare(self.probes[::_PROBE_EVERY]))
        print(json.dumps(self.points[-1]), flush=True)


def draw(points: Sequence[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    titles = {"tokens_per_round": "Tokens a round", "speed": "Decode speed, relative to plain"}
    for axes, (key, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        axes.plot([each["minutes"] for each in points], [each[key] for each in points], marker="o")
        axes.set(title=title, xlabel="Minutes since the server was ready")
        axes.set_ylim(bottom=1)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.savefig(path, dpi=110)


async def _run(
    model: str, traffic: list[Prompt], probes: list[Prompt], minutes: float, goal: float, out: Path
) -> None:
    serve, servers = [sys.executable, "-m", "paceline", "serve", model, "--drafter=lookup"], Field()
    folder = LearningFolder(tempfile.mkdtemp(prefix="learned", dir=out))
    async with servers.server([*serve, f"--learn={folder.path}"]) as learning:
        experiment = Experiment(learning, folder, iter(traffic), probes)
        await experiment.run(minutes, goal)
        draw(experiment.points, out / "learning.png")
        print(f"{experiment.requests} requests. Texts that differed: {experiment.changed}")
        async with servers.server(serve) as lookup:
            entrants = {
                "off": Entrant(lookup, _MODES["off"]),
                "lookup": Entrant(lookup, _MODES["auto"]),
                "learned": Entrant(learning, _MODES["auto"]),
            }
            runs = await measure(entrants, probes, 1, _MEASURING)
    Console(width=120).print(speeds(runs))
    results = {"curve": experiment.points, "runs": [asdict(run) for run in runs]}
    (out / "learning.json").write_text(json.dumps(results, indent=2) + "\n")


def learning_curve(
    traffic: Annotated[Path, typer.Argument(help="Prompts to learn from.")],
    probes: Annotated[Path, typer.Argument(help="Prompts to measure on.")],
    out: Annotated[Path, typer.Option(help="A folder for the results, and for what is learned.")],
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    minutes: float = 55,
    goal: Annotated[float, typer.Option(help="Stop at so many times the first figure.")] = 1.45,
) -> None:
    # The sets take turns, so that the largest does not crowd out the rest.
    prompts = read_prompts(traffic, 2000)
    random.Random(0).shuffle(prompts)
    out.mkdir(parents=True, exist_ok=True)
    asyncio.run(_run(model, prompts, read_prompts(probes), minutes, goal, out))


if __name__ == "__main__":
    typer.run(learning_curve)

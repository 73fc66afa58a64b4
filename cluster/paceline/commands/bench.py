"""`paceline bench`."""

import asyncio
import json
import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from paceline.commands.support.bench.clients import Client, http_client, local_client
from paceline.commands.support.bench.runs import Entrant, measure, parse_modes, warm_up
from paceline.commands.support.bench.summary import Run
from paceline.commands.support.bench.tables import latencies, speeds
from paceline.commands.support.options import (
    check_writable,
    progress_bar,
    whole_numbers,
    with_settings,
)
from paceline.commands.support.prompts import BUILT_IN, Prompt, read_prompts
from paceline.config import API_KEY_VARIABLE, ENGINE_SETTINGS, Settings
from paceline.frontend.request.options import Options, Speculation
from paceline_workers.errors import PacelineError


@with_settings(*ENGINE_SETTINGS)
def bench(
    settings: Settings,
    prompts: Annotated[
        Path | None,
        typer.Option(
            help="JSON Lines with `prompt`, and `answer` to score. Default: a built-in set."
        ),
    ] = None,
    modes: Annotated[
        str, typer.Option(help="Modes; a budget may follow a colon.")
    ] = "off,chain:3,tree:7,auto",
    concurrency: Annotated[
        str | None,
        typer.Option(help="Requests at once, as in 1,8. Default: 1, or with a rate, all."),
    ] = None,
    request_rate: Annotated[
        float | None, typer.Option(help="Arrivals a second, at random.")
    ] = None,
    max_tokens: Annotated[int, typer.Option(help="The most tokens in an answer.")] = 128,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    url: Annotated[str | None, typer.Option(help="An OpenAI server to measure instead.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar=API_KEY_VARIABLE, help="For --url.")] = None,
    json_file: Annotated[
        Path | None, typer.Option("--json", help="Also write the runs here.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Also draw them: .png, .svg or .pdf.")] = None,
) -> None:
    """Compare speculation modes on the same prompts, in this process or against a server."""
    asked = read_prompts(prompts or BUILT_IN)
    speculations = parse_modes(modes)
    if request_rate is not None and not 0 < request_rate < math.inf:
        raise PacelineError(f"--request-rate must be a number above 0, not {request_rate}")
    streams = [min(len(asked), 4096) if request_rate else 1]
    if concurrency is not None:
        streams = whole_numbers(concurrency, "--concurrency")
    if not all(1 <= count <= 4096 for count in streams):
        raise PacelineError(f"--concurrency must be from 1 to 4096, not {concurrency}")
    options = Options.read({"max_tokens": max_tokens, "temperature": temperature})
    if plot and plot.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise PacelineError(f"--plot must end in .png, .svg or .pdf, and {plot} does not")
    for path in filter(None, (json_file, plot)):
        check_writable(path)
    if url is None:
        routed = not all(each.asked.fixed for each in speculations.values())
        client = local_client(
            settings.model_copy(update={"max_queued_requests": max(streams)}), routed
        )
    elif unused := sorted(settings.model_fields_set - {"model"}):
        raise PacelineError(
            f"--{unused[0].replace('_', '-')} is the server's to set, not for --url"
        )
    else:
        client = http_client(url, settings.model, api_key)

    runs = asyncio.run(_bench(client, asked, speculations, streams, options, request_rate))
    Console(width=100).print(speeds(runs), latencies(runs))
    if json_file:
        json_file.write_text(json.dumps({"runs": [asdict(run) for run in runs]}, indent=2) + "\n")
    if plot:
        from paceline.commands.support.bench.plots import draw

        draw(runs, plot)


async def _bench(
    opening: AbstractAsyncContextManager[Client],
    prompts: Sequence[Prompt],
    modes: Mapping[str, Speculation],
    streams: Sequence[int],
    options: Options,
    rate: float | None,
) -> list[Run]:
    runs = []
    async with opening as client:
        entrants = {word: Entrant(client, each) for word, each in modes.items()}
        await warm_up(entrants, options)
        with progress_bar() as bar:
            total = len(modes) * sum(max(len(prompts), count) for count in streams)
            task = bar.add_task("Requests", total=total)
            for count in streams:
                runs += await measure(
                    entrants, prompts, count, options, lambda: bar.advance(task), rate
                )
    return runs

"""`paceline bench`."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from paceline.bench.clients import Client, http_client, local_client
from paceline.bench.runs import Run, measure, parse_modes
from paceline.commands.shared import (
    check_writable,
    progress_bar,
    whole_numbers,
    with_settings,
)
from paceline.config import API_KEY_VARIABLE, ENGINE_SETTINGS, Settings
from paceline.frontend.options import Options, Speculation
from paceline.prompts import BUILT_IN, read_prompts
from paceline_workers.errors import PacelineError


@with_settings(*ENGINE_SETTINGS)
def bench(
    settings: Settings,
    prompts: Annotated[
        Path | None, typer.Option(help="JSON Lines with `prompt`. Default: a built-in set.")
    ] = None,
    modes: Annotated[
        str, typer.Option(help="Modes; a budget may follow a colon.")
    ] = "off,chain:3,tree:7,auto",
    concurrency: Annotated[str, typer.Option(help="Requests at once, as in 1,8.")] = "1",
    max_tokens: Annotated[int, typer.Option(help="The most tokens in an answer.")] = 128,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    url: Annotated[str | None, typer.Option(help="An OpenAI server to measure instead.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar=API_KEY_VARIABLE, help="For --url.")] = None,
    json_file: Annotated[
        Path | None, typer.Option("--json", help="Also write the runs here.")
    ] = None,
) -> None:
    """Compare speculation modes on the same prompts, in this process or against a server."""
    texts = [prompt.prompt for prompt in read_prompts(prompts or BUILT_IN)]
    speculations = parse_modes(modes)
    streams = whole_numbers(concurrency, "--concurrency")
    if not all(1 <= count <= 4096 for count in streams):
        raise PacelineError(f"--concurrency must be from 1 to 4096, not {concurrency}")
    options = Options.read({"max_tokens": max_tokens, "temperature": temperature})
    if json_file:
        check_writable(json_file)
    if url is None:
        routed = not all(each.wish.fixed for each in speculations.values())
        client = local_client(
            settings.model_copy(update={"max_queued_requests": max(streams)}), routed
        )
    elif unused := sorted(settings.model_fields_set - {"model"}):
        raise PacelineError(
            f"--{unused[0].replace('_', '-')} is the server's to set, not for --url"
        )
    else:
        client = http_client(url, settings.model, api_key)

    runs = asyncio.run(_bench(client, texts, speculations, streams, options))
    Console(width=100).print(_table(runs))
    if json_file:
        json_file.write_text(json.dumps({"runs": [asdict(run) for run in runs]}, indent=2) + "\n")


async def _bench(
    opening: AbstractAsyncContextManager[Client],
    prompts: Sequence[str],
    modes: Mapping[str, Speculation],
    streams: Sequence[int],
    options: Options,
) -> list[Run]:
    runs = []
    async with opening as client:
        warm_up = options.model_copy(update={"max_tokens": min(16, options.max_tokens or 16)})
        await measure(client, ["Count to twenty."], modes, 1, warm_up, lambda: None)
        with progress_bar() as bar:
            total = len(modes) * sum(max(len(prompts), count) for count in streams)
            task = bar.add_task("Requests", total=total)
            for count in streams:
                runs += await measure(
                    client, prompts, modes, count, options, lambda: bar.advance(task)
                )
    return runs


def _table(runs: Sequence[Run]) -> Table:
    def show(value: float | None, digits: int) -> str:
        return "-" if value is None else f"{value:.{digits}f}"

    table = Table("mode", box=box.SIMPLE_HEAD)
    for heading in (
        *("at\nonce", "tokens/s", "ratio\nto off", "decode\ntokens/s", "ratio\nto off"),
        *("first\ntoken ms", "tokens\na round", "texts\nagree"),
    ):
        table.add_column(heading, justify="right")
    for run in runs:
        table.add_row(
            *(run.mode, str(run.concurrency)),
            *(show(run.tokens_per_second, 1), show(run.ratio_to_plain, 2)),
            *(show(run.decode_tokens_per_second, 1), show(run.decode_ratio_to_plain, 2)),
            *(show(run.time_to_first_token_ms, 0), show(run.tokens_per_round, 2)),
            f"{run.texts_agreeing}/{run.requests}",
        )
    return table

"""Paceline in this process against servers that this starts, in turns on the same prompts.

While one runs, the others drop to the lowest priority, so that their idling costs it nothing. Only
root can raise them again.
"""

import asyncio
import contextlib
import os
import random
import shlex
import socket
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import aiohttp
import psutil
import typer
from rich.console import Console

from paceline.commands.support.bench.clients import Client, Sample, http_client, local_client
from paceline.commands.support.bench.runs import Entrant, measure, parse_modes, warm_up
from paceline.commands.support.bench.summary import Run
from paceline.commands.support.bench.tables import latencies, speeds
from paceline.commands.support.options import whole_numbers
from paceline.commands.support.prompts import Prompt, read_prompts
from paceline.config import Settings
from paceline.frontend.request.options import Options

_PORTS = range(20_000, 30_000)  # Below the ephemeral range, from which Ray takes many.
_START_SECONDS = 300


class Field:
    """The servers, of which at most one has the cores."""

    def __init__(self) -> None:
        self._servers: list[psutil.Process] = []
        self._running: psutil.Process | None = None

    @contextlib.asynccontextmanager
    async def server(self, command: Sequence[str]) -> AsyncIterator[Client]:
        port = _free_port()
        process = psutil.Popen([*command, "--host", "127.0.0.1", "--port", str(port)])
        self._servers.append(process)
        try:
            await _until_healthy(port)
            async with http_client(f"http://127.0.0.1:{port}", None, None) as client:
                yield self.alone(client, process)
        finally:
            process.terminate()
            process.wait()

    def alone(self, client: Client, server: psutil.Process | None = None) -> Client:
        async def ask(prompt: str, options: Options) -> Sample:
            if server is not self._running:
                self._running = server
                for each in self._servers:
                    _renice(each, 0 if each is server else 19)
                await asyncio.sleep(0.05)
            return await client(prompt, options)

        return ask


def _free_port() -> int:
    """On a port that is taken, another run's server would answer in place of ours."""
    for port in random.sample(_PORTS, 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no free port")


def _renice(server: psutil.Process, niceness: int) -> None:
    for process in [server, *server.children(recursive=True)]:
        with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
            for thread in os.listdir(f"/proc/{process.pid}/task"):
                os.setpriority(os.PRIO_PROCESS, int(thread), niceness)


async def _until_healthy(port: int) -> None:
    async with asyncio.timeout(_START_SECONDS), aiohttp.ClientSession() as session:
        while True:
            with contextlib.suppress(aiohttp.ClientError):
                async with session.get(f"http://127.0.0.1:{port}/health") as response:
                    if response.ok:
                        return
            await asyncio.sleep(0.5)


async def _race(
    settings: Settings,
    servers: Mapping[str, Sequence[str]],
    prompts: Sequence[Prompt],
    streams: Sequence[int],
    options: Options,
) -> list[Run]:
    field, modes = Field(), parse_modes("off,auto")
    async with contextlib.AsyncExitStack() as stack:
        local = field.alone(await stack.enter_async_context(local_client(settings, routed=True)))
        entrants = {word: Entrant(local, each) for word, each in modes.items()}
        for name, command in servers.items():
            client = await stack.enter_async_context(field.server(command))
            entrants[name] = Entrant(client, modes["auto"])
        await warm_up(entrants, options)
        return [run for n in streams for run in await measure(entrants, prompts, n, options)]


def race(
    prompts: Path,
    server: Annotated[
        list[str], typer.Option(help="NAME=COMMAND, which is given --host and --port.")
    ],
    model: Annotated[str | None, typer.Option(help="For this process.")] = None,
    concurrency: str = "1,8",
    max_prompts: int | None = None,
    max_tokens: int = 128,
) -> None:
    """`off` and `auto` are this process. All requests are greedy."""
    servers = {name: shlex.split(rest) for name, _, rest in (s.partition("=") for s in server)}
    options = Options.read({"max_tokens": max_tokens, "temperature": 0})
    asked, streams = read_prompts(prompts, max_prompts), whole_numbers(concurrency, "--concurrency")
    runs = asyncio.run(_race(Settings(model=model), servers, asked, streams, options))
    Console(width=120).print(speeds(runs), latencies(runs))


if __name__ == "__main__":
    typer.run(race)

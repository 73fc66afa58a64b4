"""`paceline chat`."""

import asyncio
import contextlib
import sys
import time
from typing import Annotated

import typer

from paceline.commands.support.client import connect
from paceline.commands.support.options import printable
from paceline.config import API_KEY_VARIABLE
from paceline.frontend.request.fields import Json
from paceline.frontend.request.options import Common, SpeculationMode
from paceline_workers.errors import PacelineError


def chat(
    url: Annotated[str, typer.Option(help="The server.")] = "http://127.0.0.1:8000",
    api_key: Annotated[str | None, typer.Option(envvar=API_KEY_VARIABLE)] = None,
    system_prompt: Annotated[str | None, typer.Option(help="Comes before the first turn.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="Default: as many as fit.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Default: the model's.")] = None,
    speculation: Annotated[SpeculationMode, typer.Option(help="How drafts are verified.")] = "auto",
    budget: Annotated[int | None, typer.Option(help="Drafts in a round.")] = None,
) -> None:
    """Talk to a running server, a line a turn. Ctrl-C stops a reply, and Ctrl-D leaves."""
    options = {"max_tokens": max_tokens, "temperature": temperature}
    body = Common.read(
        options | {"speculation": {"mode": speculation, "budget": budget}}
    ).model_dump(exclude_unset=True)
    messages = [{"role": "system", "content": system_prompt}] if system_prompt else []
    typed = sys.stdin.isatty()
    _note(asyncio.run(_model(url, api_key)))
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            if not (line := input("> " if typed else "").removeprefix("\ufeff").strip()):
                continue
            asked = [*messages, {"role": "user", "content": line}]
            try:
                text = asyncio.run(_turn(url, api_key, body | {"messages": asked}))
                messages = [*asked, {"role": "assistant", "content": text}]
            except (PacelineError, KeyboardInterrupt) as error:
                if not typed:
                    raise
                _note(f"\n{error}")


async def _model(url: str, api_key: str | None) -> str:
    async with connect(url, None, api_key) as remote:
        return remote.model


async def _turn(url: str, api_key: str | None, body: Json) -> str:
    text, times, chunk = "", [time.perf_counter()], Json()
    async with connect(url, None, api_key) as remote:
        async for chunk in remote.chat(body, resume=True):
            times.append(time.perf_counter())
            for delta in (choice["delta"] for choice in chunk["choices"]):
                _note(delta.get("reasoning") or "", nl=False)
                print(printable(delta.get("content") or ""), end="", flush=True)
                text += delta.get("content") or ""
    print(flush=True)
    if not (chunk.get("usage") and chunk.get("speculation")):
        raise PacelineError(f"{url} did not end its stream as a Paceline server does")
    tokens, rounds = chunk["usage"]["completion_tokens"], chunk["speculation"]["rounds"]
    figures = f"{tokens} tokens, the first in {1000 * (times[1] - times[0]):.0f} ms"
    if rounds:
        speed = (tokens - 1) / (times[-1] - times[1])
        figures += f", then {speed:.0f} a second at {(tokens - 1) / rounds:.2f} a round"
    _note(figures)
    return text


def _note(text: str, nl: bool = True) -> None:
    typer.secho(printable(text), dim=True, err=True, nl=nl)

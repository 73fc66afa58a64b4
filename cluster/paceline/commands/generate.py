"""`paceline generate`."""

import asyncio
import json
import logging
import time
from typing import Annotated

import typer

from paceline.commands.support.options import printable, whole_numbers, with_settings
from paceline.config import ENGINE_SETTINGS, Settings
from paceline.frontend.request.chat import Chat
from paceline.frontend.request.options import Options, SpeculationMode
from paceline_workers.errors import PacelineError

logger = logging.getLogger(__name__)

_DEFAULT_MAX_TOKENS = 256


@with_settings(*ENGINE_SETTINGS)
def generate(
    settings: Settings,
    prompt: Annotated[str | None, typer.Option(help="One chat turn.")] = None,
    prompt_ids: Annotated[str | None, typer.Option(help="Raw token ids, as in 1,2,3.")] = None,
    max_tokens: Annotated[
        int | None, typer.Option(help=f"Default: {_DEFAULT_MAX_TOKENS}, or as many as fit.")
    ] = None,
    temperature: Annotated[float, typer.Option(help="0 is greedy.")] = 0.0,
    seed: Annotated[int | None, typer.Option(help="Makes sampled text repeatable.")] = None,
    speculation: Annotated[SpeculationMode, typer.Option(help="How drafts are verified.")] = "auto",
    budget: Annotated[int | None, typer.Option(help="Drafts in a round.")] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print the /v1/completions response, with ids and trace.")
    ] = False,
) -> None:
    """Make one completion in this process, without Ray."""
    if prompt is not None and prompt_ids is None:
        source: str | list[int] = prompt
    elif prompt is None and prompt_ids is not None:
        source = whole_numbers(prompt_ids, "--prompt-ids")
    else:
        raise PacelineError("give exactly one of --prompt and --prompt-ids")
    options = Options.read(
        {
            "max_tokens": max_tokens,
            "temperature": temperature,
            "seed": seed,
            "speculation": {"mode": speculation, "budget": budget, "trace": True},
        }
    )
    asyncio.run(_generate(settings, source, options, as_json))


async def _generate(
    settings: Settings, source: str | list[int], options: Options, as_json: bool
) -> None:
    from paceline.http.dialects.completions import TextReply
    from paceline.http.dialects.openai import StreamOptions
    from paceline.serving.local import local_frontend

    async with local_frontend(settings, routed=not options.speculation.asked.fixed) as frontend:
        chat = (
            Chat.read({"messages": [{"role": "user", "content": source}]})
            if isinstance(source, str)
            else None
        )
        prompt = frontend.prompter.chat(chat).tokens if chat else source
        answer = await frontend.complete([prompt], options, _DEFAULT_MAX_TOKENS)
        if as_json:
            reply = TextReply(answer, StreamOptions(), return_token_ids=True)
            print(json.dumps(reply.whole(await answer.whole())))
            return
        began = time.perf_counter()
        async for delta in answer.deltas():
            print(printable(delta.text), end="", flush=True)
        print()
        seconds, rounds = time.perf_counter() - began, answer.speculation["rounds"]
        logger.info("%d tokens in %.2f s and %d rounds", answer.output_tokens, seconds, rounds)

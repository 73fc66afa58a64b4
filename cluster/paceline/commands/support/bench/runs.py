"""Running the modes in turn."""

import asyncio
import itertools
import random
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from paceline.commands.support.bench.clients import Client, Sample
from paceline.commands.support.bench.scoring import is_right
from paceline.commands.support.bench.summary import Run, Tally, summarise
from paceline.commands.support.prompts import Prompt
from paceline.frontend.request.options import Options, Speculation
from paceline_workers.errors import PacelineError

# With several streams, modes take turns after this many prompts for each stream.
_PROMPTS_PER_STREAM = 3
WARM_UP_TOKENS = 16


class Entrant(NamedTuple):
    client: Client
    speculation: Speculation


def parse_modes(text: str) -> dict[str, Speculation]:
    modes = {}
    for word in (word.strip() for word in text.split(",")):
        mode, colon, budget = word.partition(":")
        try:
            modes[word] = Speculation.read({"mode": mode, "budget": int(budget) if colon else None})
        except (ValueError, PacelineError) as error:
            raise PacelineError(
                f"--modes: {word!r} is not like off, auto or tree:7 ({error})"
            ) from None
    return modes


async def warm_up(entrants: Mapping[str, Entrant], options: Options) -> None:
    tokens = min(WARM_UP_TOKENS, options.max_tokens or WARM_UP_TOKENS)
    short = options.model_copy(update={"max_tokens": tokens})
    await measure(entrants, [Prompt(prompt="Count to twenty.")], 1, short)


async def measure(
    entrants: Mapping[str, Entrant],
    prompts: Sequence[Prompt],
    concurrency: int,
    options: Options,
    advance: Callable[[], None] = lambda: None,
    rate: float | None = None,
) -> list[Run]:
    """Entrants take short turns in rotating order, so that a noisy machine treats them alike.

    With a `rate`, requests arrive at random, at the same times for each, and their latencies
    include any wait for a stream.
    """
    # A prompt's number is its seed everywhere. Prompts repeat only to fill all the streams.
    numbered = list(
        enumerate(itertools.islice(itertools.cycle(prompts), max(len(prompts), concurrency)))
    )
    turns = len(numbered) // (concurrency * _PROMPTS_PER_STREAM if concurrency > 1 else 1)
    turns = 1 if rate else max(turns, 1)
    gaps = random.Random(0)
    delays = [0.0, *itertools.accumulate(gaps.expovariate(rate) if rate else 0 for _ in numbered)]
    tallies = {word: Tally() for word in entrants}
    words = list(entrants)

    async def ask(word: str, seed: int, prompt: Prompt, streams: asyncio.Semaphore) -> Sample:
        client, speculation = entrants[word]
        # A salt of its own, so that no request finds another's prefix cached.
        own = {"speculation": speculation, "seed": seed, "cache_salt": uuid.uuid4().hex}
        await asyncio.sleep(delays[seed])
        arrived = time.perf_counter()
        async with streams:
            sample = await client(prompt.prompt, options.model_copy(update=own))
        if rate:
            sample.began = arrived
        if prompt.answer is not None:
            sample.right = is_right(sample.text, str(prompt.answer))
        advance()
        return sample

    for turn in range(turns):
        for word in words[turn % len(words) :] + words[: turn % len(words)]:
            streams, began = asyncio.Semaphore(concurrency), time.perf_counter()
            asked = (ask(word, seed, prompt, streams) for seed, prompt in numbered[turn::turns])
            tallies[word].samples += await asyncio.gather(*asked)
            tallies[word].seconds += time.perf_counter() - began

    plain = next(
        (tallies[word] for word in words if entrants[word].speculation.mode == "off"), None
    )
    return [
        summarise(word, concurrency, tally, plain, plain or tallies[words[0]])
        for word, tally in tallies.items()
    ]

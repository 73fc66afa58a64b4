"""Running the modes in turn, and summing up each."""

import asyncio
import itertools
import statistics
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from paceline.bench.clients import Client, Sample
from paceline.frontend.options import Options, Speculation
from paceline_workers.errors import PacelineError

# With several streams, modes take turns after this many prompts for each stream.
_PROMPTS_PER_STREAM = 3


@dataclass(frozen=True)
class Run:
    mode: str
    concurrency: int
    requests: int
    output_tokens: int
    tokens_per_second: float
    """Output tokens over wall time."""
    decode_tokens_per_second: float | None
    """For one request, from its first token."""
    time_to_first_token_ms: float
    """The median."""
    tokens_per_round: float | None
    ratio_to_plain: float | None
    """Of `tokens_per_second`, to mode `off`."""
    decode_ratio_to_plain: float | None
    texts_agreeing: int
    """With `off`, or else with the first mode."""


@dataclass
class _Tally:
    samples: list[Sample] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def tokens(self) -> int:
        return sum(sample.tokens for sample in self.samples)

    @property
    def decode_speed(self) -> float | None:
        seconds = sum(sample.last_token_at - sample.first_token_at for sample in self.samples)
        return _ratio(self.tokens - len(self.samples), seconds)


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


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


async def measure(
    client: Client,
    prompts: Sequence[str],
    modes: Mapping[str, Speculation],
    concurrency: int,
    options: Options,
    advance: Callable[[], None],
) -> list[Run]:
    """Modes take short turns in rotating order, so that a noisy machine treats them alike."""
    # A prompt's number is its seed in every mode. Prompts repeat only to fill all the streams.
    numbered = list(
        enumerate(itertools.islice(itertools.cycle(prompts), max(len(prompts), concurrency)))
    )
    turns = (
        len(numbered)
        if concurrency == 1
        else len(numbered) // (concurrency * _PROMPTS_PER_STREAM) or 1
    )
    tallies = {word: _Tally() for word in modes}
    words = list(modes)

    async def ask(word: str, seed: int, prompt: str, streams: asyncio.Semaphore) -> Sample:
        # A salt of its own, so that no request finds another's prefix cached.
        own = {"speculation": modes[word], "seed": seed, "cache_salt": uuid.uuid4().hex}
        async with streams:
            sample = await client(prompt, options.model_copy(update=own))
        advance()
        return sample

    for turn in range(turns):
        for word in words[turn % len(words) :] + words[: turn % len(words)]:
            streams, began = asyncio.Semaphore(concurrency), time.perf_counter()
            asked = (ask(word, seed, prompt, streams) for seed, prompt in numbered[turn::turns])
            tallies[word].samples += await asyncio.gather(*asked)
            tallies[word].seconds += time.perf_counter() - began

    plain = next((tallies[word] for word in words if modes[word].mode == "off"), None)
    return [
        _summarise(word, concurrency, tally, plain, plain or tallies[words[0]])
        for word, tally in tallies.items()
    ]


def _summarise(
    word: str, concurrency: int, tally: _Tally, plain: _Tally | None, baseline: _Tally
) -> Run:
    samples, speed = tally.samples, tally.tokens / tally.seconds
    return Run(
        mode=word,
        concurrency=concurrency,
        requests=len(samples),
        output_tokens=tally.tokens,
        tokens_per_second=speed,
        decode_tokens_per_second=tally.decode_speed,
        time_to_first_token_ms=1000
        * statistics.median(s.first_token_at - s.began for s in samples),
        tokens_per_round=_ratio(tally.tokens - len(samples), sum(s.rounds or 0 for s in samples)),
        ratio_to_plain=_ratio(speed, plain.tokens / plain.seconds) if plain else None,
        decode_ratio_to_plain=_ratio(tally.decode_speed, plain.decode_speed) if plain else None,
        texts_agreeing=sum(
            a.text == b.text for a, b in zip(samples, baseline.samples, strict=True)
        ),
    )

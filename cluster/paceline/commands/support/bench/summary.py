"""One mode's samples, summed up."""

from dataclasses import dataclass, field

import numpy as np

from paceline.commands.support.bench.clients import Sample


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
    latencies_ms: dict[str, dict[str, float]]
    """`p50` and `p99` of `first_token`, `per_token` and `request`."""
    acceptance_by_position: list[float]
    """The share of rounds that accepted at least one draft, two drafts, and so on."""
    accuracy: float | None
    """Among the prompts that have an answer."""
    tokens_per_round: float | None
    ratio_to_plain: float | None
    """Of `tokens_per_second`, to mode `off`."""
    decode_ratio_to_plain: float | None
    texts_agreeing: int
    """With `off`, or else with the first mode."""


@dataclass
class Tally:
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


def summarise(
    word: str, concurrency: int, tally: Tally, plain: Tally | None, baseline: Tally
) -> Run:
    samples, speed = tally.samples, tally.tokens / tally.seconds
    seconds = {
        "first_token": [s.first_token_at - s.began for s in samples],
        "per_token": [(s.last_token_at - s.first_token_at) / max(s.tokens - 1, 1) for s in samples],
        "request": [s.last_token_at - s.began for s in samples],
    }
    latencies = {
        name: {f"p{rank}": 1000 * float(np.percentile(values, rank)) for rank in (50, 99)}
        for name, values in seconds.items()
    }
    accepted = np.array([count for sample in samples for count in sample.accepted], int)
    marks = [sample.right for sample in samples if sample.right is not None]
    return Run(
        mode=word,
        concurrency=concurrency,
        requests=len(samples),
        output_tokens=tally.tokens,
        tokens_per_second=speed,
        decode_tokens_per_second=tally.decode_speed,
        time_to_first_token_ms=latencies["first_token"]["p50"],
        latencies_ms=latencies,
        acceptance_by_position=[
            float((accepted > at).mean()) for at in range(accepted.max(initial=0))
        ],
        accuracy=sum(marks) / len(marks) if marks else None,
        tokens_per_round=_ratio(tally.tokens - len(samples), len(accepted)),
        ratio_to_plain=_ratio(speed, plain.tokens / plain.seconds) if plain else None,
        decode_ratio_to_plain=_ratio(tally.decode_speed, plain.decode_speed) if plain else None,
        texts_agreeing=sum(
            a.text == b.text for a, b in zip(samples, baseline.samples, strict=True)
        ),
    )

"""What became of one request, for its reply, the log and the metrics."""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, get_args

from paceline_workers.requests import Mode, Request, Round

Ending = Literal["stop", "length", "abort", "rejected", "error"]


@dataclass
class Account:
    request: Request
    tokens: int = 0
    cached_tokens: int = 0
    rounds: list[Round] = field(default_factory=list)
    ending: Ending = "abort"
    began: float = field(default_factory=time.monotonic)
    first_token_at: float = 0.0
    last_token_at: float = 0.0

    def receive(self, tokens: int) -> None:
        self.tokens += tokens
        self.last_token_at = time.monotonic()
        self.first_token_at = self.first_token_at or self.last_token_at

    @property
    def facts(self) -> dict[str, object]:
        """They hold none of the request's text."""
        modes = Counter(each.mode for each in self.rounds)
        return {
            "ended": self.ending,
            "prompt": len(self.request.prompt),
            "cached": self.cached_tokens,
            "output": self.tokens,
            "seconds": round(time.monotonic() - self.began, 2),
            **{mode: modes[mode] for mode in get_args(Mode)},
        }

    def __str__(self) -> str:
        facts = " ".join(f"{name}={value}" for name, value in self.facts.items())
        return f"Request {self.request.id} {facts}"

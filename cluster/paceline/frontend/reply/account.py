"""What became of one request, for its reply, the log and the metrics."""

import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from paceline_workers.requests import Request, Round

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

    def __str__(self) -> str:
        """Holds none of the request's text."""
        modes = Counter(each.mode for each in self.rounds)
        return (
            f"Request {self.request.id} ended={self.ending} prompt={len(self.request.prompt)} "
            f"cached={self.cached_tokens} output={self.tokens} "
            f"seconds={time.monotonic() - self.began:.2f} "
            f"off={modes['off']} chain={modes['chain']} tree={modes['tree']}"
        )

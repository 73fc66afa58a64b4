"""What a user may know better than a drafter's file does."""

from collections.abc import Collection
from typing import NamedTuple

from paceline_workers.errors import PacelineError

MAX_BLOCK_SIZE = 256


class Overrides(NamedTuple):
    mask_token_id: int | None = None
    block_size: int | None = None
    first_row: int | None = None
    rope_theta: float | None = None
    window: int | None = None
    taps: tuple[int, ...] | None = None

    def allow_only(self, names: Collection[str], reason: str) -> None:
        for name, value in self._asdict().items():
            if value is not None and name not in names:
                raise PacelineError(f"drafter_{name} is set, but {reason}, which does not take it")

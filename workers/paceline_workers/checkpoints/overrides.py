"""What a user may know better than a drafter's file does."""

from typing import NamedTuple

MAX_BLOCK_SIZE = 256


class Overrides(NamedTuple):
    mask_token_id: int | None = None
    block_size: int | None = None
    first_row: int | None = None
    rope_theta: float | None = None
    window: int | None = None

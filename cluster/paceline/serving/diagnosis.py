"""A drafter that fits the target's shapes but not its weights shows only in its acceptance."""

import logging

from paceline.router.acceptance import Acceptance
from paceline_workers.requests import Round

logger = logging.getLogger(__name__)

_TRIAL_GUESSES, _USELESS_ACCEPTANCE = 48, 0.06


class DrafterTrial:
    """Judges a drafter by its first guesses, and warns at most once."""

    def __init__(self) -> None:
        self._seen = Acceptance(fade=1)

    def observe(self, verified: Round) -> None:
        seen = self._seen
        if seen.tries >= _TRIAL_GUESSES or not verified.tokens:
            return
        seen.observe(verified)
        if seen.tries >= _TRIAL_GUESSES and seen.hits < _USELESS_ACCEPTANCE * seen.tries:
            logger.warning(
                "Acceptance is near zero: %d of the first %d guesses. The text is unaffected, "
                "but drafts gain nothing. The drafter may be for another model or chat "
                "template, or its file may state the wrong taps, mask id, first row, block "
                "size, RoPE base or window. paceline inspect shows them, and options such as "
                "--drafter-first-row and --drafter-taps override them",
                seen.hits,
                seen.tries,
            )

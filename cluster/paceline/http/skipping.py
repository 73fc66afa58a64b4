"""Telling the client and the operator what a request held that went unread."""

import logging
from collections.abc import Collection
from heapq import nsmallest
from urllib.parse import quote

from paceline_workers.errors import PacelineError

logger = logging.getLogger(__name__)

HEADER = "X-Paceline-Skipped"
MAX_NAMES, MAX_NAME_LENGTH, MAX_LOGGED = 24, 80, 256


class SkipReporter:
    def __init__(self, strict: bool) -> None:
        self._strict, self._logged = strict, set[str]()

    def headers(self, skipped: Collection[str]) -> dict[str, str]:
        """The names are the client's, so they are escaped, and cut in length and in number."""
        if not skipped:
            return {}
        names = [
            quote(name[:MAX_NAME_LENGTH], safe="")[:MAX_NAME_LENGTH] or "%22%22"
            for name in nsmallest(MAX_NAMES, skipped)
        ]
        listed = ", ".join(names + ["..."] * (len(skipped) > MAX_NAMES))
        if self._strict:
            raise PacelineError(f"strict_requests is on, and these are not supported: {listed}")
        for name in names:
            if name not in self._logged and len(self._logged) < MAX_LOGGED:
                self._logged.add(name)
                logger.warning("Skipping %s in this and later requests: it is not supported", name)
        return {HEADER: listed}

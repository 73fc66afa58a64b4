"""What a key does to its requests: their limits, priority and salt, and the count of their use."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from prometheus_client.metrics_core import Metric

from paceline.config import Settings
from paceline.errors import OverLimit
from paceline.frontend.reply.answer import Answer
from paceline.frontend.request.options import Common
from paceline.http.keys import UNRESTRICTED, Key, KeyRing
from paceline.http.limits import Exchange, Limits
from paceline.serving.metrics import KeyMetrics

logger = logging.getLogger(__name__)

PRIORITY_HEADER = "X-Paceline-Priority"
POLL_SECONDS = 0.5


class Teams:
    """With a file of keys, it lives on the event loop that makes it."""

    def __init__(self, settings: Settings, api_key: str | None, exchange: Exchange) -> None:
        self.ring = KeyRing(api_key, settings.api_keys)
        self.limits, self.metrics = Limits(self.ring, exchange), KeyMetrics()
        self.charged = set["Caller"]()
        if settings.api_keys:
            jobs = self.limits.run(), self._reread(), self._settle()
            self._chores = list(map(asyncio.create_task, jobs))
            if settings.learn and not any(key.shared_cache for key in self.ring.named.values()):
                logger.warning("Nothing will be learned until an API key has shared_cache: true")

    def collect(self) -> list[Metric]:
        if not self.ring.path:
            return []
        return self.metrics.collect(self.ring.named, stale=bool(self.ring.fault))

    async def _reread(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            await asyncio.to_thread(self.ring.reread)

    async def _settle(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            for caller in self.charged:
                caller.settle()


class Caller(ExitStack):
    """One HTTP request under its key. What it takes is given back however its response ends."""

    def __init__(self, teams: Teams, key: Key) -> None:
        super().__init__()
        self.key, self._teams = key, teams
        self._answer: Answer | None = None
        self._settled = 0

    async def admit(self) -> None:
        """Before the body is read, so that a refusal costs little."""
        if self.key.max_concurrent or self.key.tokens_per_minute:
            with self._counting_refusals():
                await self._teams.limits.enter(self.key)
            self.callback(self._teams.limits.leave, self.key)
        self._teams.metrics.running[self.key.name] += 1
        self.callback(self._teams.metrics.running.subtract, [self.key.name])

    def restrict(self, body: Common) -> dict[str, str]:
        """Returns a header for the reply, if it asked for a better priority than it gets."""
        body.cache_salt = self.key.salt(body.cache_salt)
        if self.key is UNRESTRICTED:
            return {}
        asked = body.priority if "priority" in body.model_fields_set else self.key.priority
        body.priority = max(asked, self.key.priority)
        return {} if body.priority == asked else {PRIORITY_HEADER: str(body.priority)}

    def charge(self, answer: Answer) -> None:
        """For its prompts now, and for its output as that comes."""
        with self._counting_refusals():  # Others may have been charged since it was admitted.
            self._teams.limits.check_tokens(self.key)
        self._teams.limits.spend(self.key, answer.prompt_tokens)
        self._answer = answer
        self._teams.charged.add(self)
        self.callback(self._end, answer)

    def settle(self) -> None:
        assert self._answer
        tokens = self._answer.output_tokens - self._settled
        self._settled += tokens
        self._teams.metrics.generated[self.key.name] += tokens
        self._teams.limits.spend(self.key, tokens)

    def _end(self, answer: Answer) -> None:
        self.settle()
        self._teams.charged.remove(self)
        if self._settled or all(each.account.ending != "rejected" for each in answer.completions):
            self._teams.metrics.requests[self.key.name] += 1
            self._teams.metrics.prompted[self.key.name] += answer.prompt_tokens
        else:  # A full queue is not the caller's doing.
            self._teams.limits.spend(self.key, -answer.prompt_tokens)

    @contextmanager
    def _counting_refusals(self) -> Iterator[None]:
        try:
            yield
        except OverLimit as refusal:
            self._teams.metrics.refused[self.key.name, refusal.limit] += 1
            raise

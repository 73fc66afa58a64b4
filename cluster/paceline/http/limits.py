"""One ingress's part in holding each API key to its limits.

A request takes its place first and asks the router afterwards. So of two that race on different
ingresses, the later one always sees the earlier.
"""

import asyncio
import contextlib
import logging
import math
import uuid
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

from paceline.errors import OverLimit
from paceline.http.keys import Key, KeyRing
from paceline.router.ledger import Bucket, Standing, Usage
from paceline.router.router import HEARTBEAT_SECONDS

logger = logging.getLogger(__name__)

Exchange = Callable[[str, Mapping[str, Usage]], Awaitable[Mapping[str, Standing]]]
"""The router's `Ledger.exchange`."""

GRACE_SECONDS = 0.25
"""A client can see one reply end, and send again, before that reply's place is known to be free."""


@dataclass
class _Share:
    requests: int = 0
    elsewhere: int = 0
    unsent: int = 0
    bucket: Bucket = field(default_factory=Bucket)


class Limits:
    """Lives on one event loop. Without a router, it holds keys to their limits by itself."""

    def __init__(self, ring: KeyRing, exchange: Exchange) -> None:
        self._ring, self._exchange, self._id = ring, exchange, uuid.uuid4().hex
        self._shares = defaultdict[str, _Share](_Share)
        self._due, self._next_answered, self._answering = asyncio.Event(), asyncio.Event(), True

    async def enter(self, key: Key) -> None:
        """Takes a place, which `leave` must give back, or raises."""
        if not await self._try_to_enter(key):
            await asyncio.sleep(GRACE_SECONDS)
            if not await self._try_to_enter(key):
                raise OverLimit(key.name, "max_concurrent", key.max_concurrent, seconds=1)

    def leave(self, key: Key) -> None:
        self._shares[key.name].requests -= 1
        self._due.set()

    def check_tokens(self, key: Key) -> None:
        """Raises if the key is known to have none left."""
        if limit := key.tokens_per_minute:
            excess = self._share(key.name).bucket.level - limit
            if excess > 0:
                raise OverLimit(
                    key.name, "tokens_per_minute", limit, math.ceil(60 * excess / limit)
                )

    def spend(self, key: Key, tokens: int) -> None:
        """A negative number gives them back."""
        if tokens and key.tokens_per_minute:
            share = self._share(key.name)
            share.bucket.level += tokens
            share.unsent += tokens
            self._due.set()

    async def run(self) -> None:
        """One message at a time, for all keys, so that a burst of requests shares a few."""
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await self._due.wait()
            self._due.clear()
            answered, self._next_answered = self._next_answered, asyncio.Event()
            await self._ask()
            answered.set()
            if not self._answering:
                self._next_answered.set()
                await asyncio.sleep(HEARTBEAT_SECONDS)

    async def _try_to_enter(self, key: Key) -> bool:
        self.check_tokens(key)
        share, limit = self._share(key.name), key.max_concurrent or math.inf
        if (before := share.requests) >= limit:
            return False
        share.requests += 1
        with contextlib.ExitStack() as place:
            place.callback(self.leave, key)
            if self._answering:
                self._due.set()
                await self._next_answered.wait()
            self.check_tokens(key)
            if admitted := before + share.elsewhere < limit:
                place.pop_all()
        return admitted

    def _share(self, name: str) -> _Share:
        share, key = self._shares[name], self._ring.named.get(name)
        level = share.bucket.level
        share.bucket.per_minute = (key and key.tokens_per_minute) or 0
        share.bucket.level = level
        return share

    async def _ask(self) -> None:
        usages = {}
        for name, share in [(name, self._share(name)) for name in self._shares]:
            level, per_minute = share.bucket.level, share.bucket.per_minute
            if share.requests or share.unsent or level:
                usages[name], share.unsent = (
                    Usage(share.requests, share.unsent, level, per_minute),
                    0,
                )
        try:
            standings = await self._exchange(self._id, usages)
        except Exception as error:
            if self._answering:
                logger.warning("No answer from the router; limits hold per ingress: %r", error)
            self._answering = False
            for share in self._shares.values():
                share.elsewhere = 0
            return
        self._answering = True
        for name, standing in standings.items():
            share = self._shares[name]
            share.elsewhere, share.bucket.level = standing.elsewhere, standing.level + share.unsent

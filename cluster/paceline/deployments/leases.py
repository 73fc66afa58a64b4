"""A target's leases on drafter replicas, and the one link that it keeps to each."""

import asyncio
import contextlib
import itertools
import logging
import ssl
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from functools import cache
from typing import Any

from paceline.deployments.calls import CALL_TIMEOUT_SECONDS, Handle, cancel, send
from paceline_workers.link.client import SocketLink
from paceline_workers.link.lease import Lease
from paceline_workers.link.messages import Link

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5
_warn_once = cache(logger.warning)


class Leases:
    def __init__(self, drafters: Handle, features: str) -> None:
        self.preferred: Sequence[str] = ()
        """The replicas that leases ask for in turn."""
        self._turns = itertools.count()
        self._lease: Any = drafters.options(method_name="lease", stream=True)
        self._holder, self._features = uuid.uuid4().hex, features
        self._links: dict[Lease, SocketLink] = {}
        self._connecting = asyncio.Lock()

    async def hold(self, use: Callable[[Link], None], answering: asyncio.Event) -> None:
        """Until cancelled, keep a lease, and take another whenever its link breaks.

        With one drafter known, the request is already on it, so its first token goes first.
        """
        if [link.alive for link in self._links.values()] == [True]:
            await answering.wait()
        while True:
            async with self._take() as link:
                if link:
                    use(link)
                while link and link.alive:  # noqa: ASYNC110 - the engine's thread finds the break
                    await asyncio.sleep(_RETRY_SECONDS)
            await asyncio.sleep(_RETRY_SECONDS)

    async def first_link(self) -> Link:
        """A link without a lease, which would keep its drafter from ever draining."""
        while True:
            async with self._take() as link:
                if link:
                    return link
            await asyncio.sleep(_RETRY_SECONDS)

    @contextlib.asynccontextmanager
    async def _take(self) -> AsyncIterator[Link | None]:
        prefer = self.preferred[next(self._turns) % len(self.preferred)] if self.preferred else None
        response, link = send(self._lease, self._holder, self._features, prefer=prefer), None
        try:
            try:
                async with asyncio.timeout(CALL_TIMEOUT_SECONDS):
                    lease = await anext(response)
                link = await self._connect(lease)
            except ssl.SSLError as error:
                _warn_once(f"No link to a drafter, because TLS failed: {error}")
            except Exception as error:
                logger.debug("No drafter for now: %r", error)
            yield link
        finally:
            cancel(response)

    async def _connect(self, lease: Lease) -> Link:
        async with self._connecting:
            self._links = {known: link for known, link in self._links.items() if link.alive}
            if lease not in self._links:
                self._links[lease] = await asyncio.to_thread(
                    SocketLink, lease, CALL_TIMEOUT_SECONDS
                )
            return self._links[lease]

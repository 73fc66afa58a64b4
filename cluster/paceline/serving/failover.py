"""When a stream's target is lost, the request is sent again with its tokens so far.

Noise depends only on the seed and the position, so the text goes on as it would have.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncGenerator, Callable, Collection
from contextlib import aclosing
from dataclasses import dataclass, replace

from paceline.errors import Unavailable
from paceline.serving.retries import RetryBudget
from paceline_workers.requests import Commit, Request

logger = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 2.0
SILENCE_SECONDS = 8.0
"""A target that says nothing for this long counts as hung."""
OUTAGE_SECONDS = 300.0
"""How long a request waits for any target to take it."""


@dataclass(frozen=True)
class Alive:
    """What a target says when it takes a request, and whenever it has had no tokens for a while."""

    replica: str
    queued: bool


class EngineFailed(Unavailable):
    """The target's own word that a step broke or hung."""


class Superseded(Unavailable):
    """Every target has another vocabulary than this ingress, so there is none to wait for."""


Attempt = Callable[[Request, Collection[str]], AsyncGenerator[list[Commit] | Alive, None]]
"""Runs a request on a target, if possible not one of those named. Raises Unavailable on a loss."""


async def with_failover(
    request: Request,
    attempt: Attempt,
    targets: Callable[[], set[str]],
    on_loss: Callable[[], object] = lambda: None,
) -> AsyncGenerator[list[Commit], None]:
    output: list[int] = []
    budget = RetryBudget(targets)
    # A target that only stalled may still hold an earlier attempt, so each has its own id.
    names = itertools.chain([request.id], map(f"{request.id}.{{}}".format, itertools.count(1)))
    heard_at = time.monotonic()
    while time.monotonic() - heard_at < OUTAGE_SECONDS:
        if budget.must_wait:
            await asyncio.sleep(0.5)
            continue
        holder: Alive | None = None
        budget.begin_try()
        try:
            async with aclosing(
                attempt(replace(request, id=next(names)), budget.avoid)
            ) as messages:
                while True:
                    async with asyncio.timeout(SILENCE_SECONDS):
                        message = await anext(messages)
                    heard_at = time.monotonic()
                    if isinstance(message, Alive):
                        holder = message
                        continue
                    holder = holder and replace(holder, queued=False)
                    budget.note_progress()
                    output += (token for commit in message for token in commit.tokens)
                    yield message
                    if message[-1].finish_reason:
                        return
        except Superseded:
            raise
        except (Unavailable, TimeoutError, StopAsyncIteration) as loss:
            engine_failed = isinstance(loss, EngineFailed)
            if holder is None:
                await asyncio.sleep(0.2)
                continue
        finally:
            budget.end_try()
        on_loss()
        budget.spend(holder.replica, holder.queued, engine_failed)
        logger.warning(
            "Request %s lost its target after %d tokens, and will resume", request.id, len(output)
        )
        request = replace(request, output=tuple(output), resumed=True)
    raise Unavailable(f"no target took the request within {OUTAGE_SECONDS:.0f} s")

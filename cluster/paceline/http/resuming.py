"""Event ids, by which a client resumes a stream on any ingress.

No ingress remembers a stream. A resumed one is generated again from its seed, checked against
what the client already has, and sent from there.
"""

import json
import logging
import re
import secrets
from array import array
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing
from typing import NamedTuple, Self
from zlib import crc32

from paceline.errors import Diverged
from paceline.frontend.frontend import MAX_COMPLETIONS
from paceline.frontend.reply.completion import Delta
from paceline.frontend.request.fields import Json
from paceline.http.dialects import Reply
from paceline_workers.errors import PacelineError

logger = logging.getLogger(__name__)


class Event(NamedTuple):
    data: Json
    id: str | None = None


class Position(NamedTuple):
    """Where a stream stands after one event. Its id is these numbers and a checksum."""

    reply: int
    created: int
    seed: int
    """From which the seeds are drawn, if the request names none."""
    events: int
    digest: int
    """Of the model, the prompts and the tokens so far."""
    choice: int
    step: int
    """The size of that choice's delta, which this event was written from. 0 for a keep-alive."""
    unsent: int
    """How many more events were written from the same delta."""
    sizes: Sequence[int]
    """Of each choice, with that delta."""

    def write(self, request: int) -> str:
        numbers = "-".join(f"{each:x}" for each in (*self[:-1], *self.sizes))
        return f"{numbers}-{crc32(numbers.encode(), request):x}"

    @classmethod
    def read(cls, text: str, request: int) -> Self:
        count, digits = len(cls._fields) - 1, "[0-9a-f]{1,32}"
        if not re.fullmatch(f"({digits}-){{{count + 1},{count + MAX_COMPLETIONS}}}{digits}", text):
            raise PacelineError(f"Last-Event-ID is not the id of an event: {text!r:.80}")
        numbers = [int(each, 16) for each in text.split("-")[:-1]]
        position = cls._make([*numbers[:count], numbers[count:]])
        if position.write(request) != text:
            raise PacelineError(
                "Last-Event-ID was altered, or is from another request: "
                "to resume a stream, send the same body to the same route, with the same API key"
            )
        return position


class Origin:
    """What a stream is generated from: its request, and a seed that is new unless it resumes."""

    def __init__(self, route: str, key_name: str, body: Json, last_event_id: str | None) -> None:
        if last_event_id and body.get("stream") is not True:
            raise PacelineError("Last-Event-ID needs stream to be true")
        self.request = crc32(json.dumps([route, key_name, body], sort_keys=True).encode())
        self.last = Position.read(last_event_id, self.request) if last_event_id else None
        self.seed = self.last.seed if self.last else secrets.randbits(63)


class Events:
    """A reply's events with their ids, from the start or from where the client left off."""

    def __init__(self, reply: Reply, origin: Origin) -> None:
        self.reply, self._origin = reply, origin
        self._count, self._behind = 0, origin.last
        answer = reply.answer
        model, prompts = crc32(answer.model.encode()), answer.completions[:: answer.options.n]
        starts = [crc32(array("q", each.request.prompt), model) for each in prompts]
        self._digests = array("q", (each for each in starts for _ in range(answer.options.n)))
        self._sizes = [0] * len(self._digests)
        if last := origin.last:
            fits = last.choice < len(last.sizes) == len(self._sizes)
            if not (fits and last.step <= last.sizes[last.choice]):
                raise PacelineError("Last-Event-ID does not fit this request's choices")
            logger.info("Request %s resumes the stream of %032x", answer.id, last.reply)
            answer.id, reply.created, self._count = f"{last.reply:032x}", last.created, last.events

    async def batches(self) -> AsyncGenerator[list[Event], None]:
        """Runs the request. Closing this aborts it."""
        async with aclosing(self.reply.answer.deltas()) as deltas:
            if self._behind:
                yield await self._catch_up(self._behind, deltas)
            async for delta in deltas:
                yield self._events(delta)

    def waiting(self) -> list[Event]:
        return [] if self._behind else self._identified(list(self.reply.waiting()), 0, 0)

    def failure(self, error: Exception) -> Event:
        """It has no id, so the stream can still be resumed from the event before."""
        return Event(self.reply.numbered(self.reply.failure(error), self._count))

    async def _catch_up(self, last: Position, deltas: AsyncIterator[Delta]) -> list[Event]:
        """Deltas are cut and interleaved differently each time. Only their sums are the same."""
        held = [Delta(index) for index in range(len(last.sizes))]
        for choice, size in zip(held, last.sizes, strict=True):
            while choice.size < size and not choice.finish_reason:
                delta = await anext(deltas)
                held[delta.index].extend(delta)
        seen = [choice.take(size) for choice, size in zip(held, last.sizes, strict=True)]
        for delta in seen:
            self._advance(delta)
        if (self._sizes, crc32(self._digests)) != (last.sizes, last.digest):
            raise Diverged(
                "the stream cannot be resumed, because its text came out differently this time. "
                "The model or its template has changed, or rounding decided a near-tie, which "
                "--deterministic prevents. Send the request without Last-Event-ID to start again"
            )
        step = seen[last.choice]
        seen[last.choice] = step.take(step.size - last.step)
        for delta in seen:  # A reply keeps count of its choices, blocks and calls.
            if delta.size:
                list(self.reply.events(delta))
        written = list(self.reply.events(step) if last.step else self.reply.waiting())
        self._behind = None
        events = self._identified(written[len(written) - last.unsent :], last.choice, last.step)
        return events + [event for rest in held if rest.size for event in self._events(rest)]

    def _advance(self, delta: Delta) -> None:
        tokens = array("q", delta.token_ids + [-1] * bool(delta.finish_reason))
        self._digests[delta.index] = crc32(tokens, self._digests[delta.index])
        self._sizes[delta.index] += delta.size

    def _events(self, delta: Delta) -> list[Event]:
        self._advance(delta)
        return self._identified(list(self.reply.events(delta)), delta.index, delta.size)

    def _identified(self, written: Sequence[Json], choice: int, step: int) -> list[Event]:
        reply, origin, events = self.reply, self._origin, []
        stream = int(reply.answer.id, 16), reply.created, origin.seed
        digest, end = crc32(self._digests), self._count + len(written)
        for count, data in enumerate(written, self._count + 1):
            position = Position(*stream, count, digest, choice, step, end - count, self._sizes)
            name = position.write(origin.request) if reply.has_ids else None
            events.append(Event(reply.numbered(data, count - 1), name))
        self._count = end
        return events

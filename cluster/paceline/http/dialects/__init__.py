"""Each dialect is a request body, which starts an answer, and a reply, which writes its deltas."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

from paceline.frontend.frontend import Frontend
from paceline.frontend.reply.answer import Answer
from paceline.frontend.reply.completion import Delta
from paceline.frontend.request.fields import Json
from paceline.frontend.request.options import Common, Options
from paceline.http.errors import describe_error
from paceline.http.store import UserStore
from paceline_workers.errors import PacelineError


class Reply(ABC):
    named_events: ClassVar[bool] = False
    """Whether each event is named by its `type`. If not, the stream ends with [DONE]."""

    def __init__(self, answer: Answer) -> None:
        self.answer, self.created, self.has_ids = answer, int(time.time()), True

    @abstractmethod
    def whole(self, choices: Sequence[Delta]) -> Json: ...

    @abstractmethod
    def events(self, delta: Delta) -> Iterator[Json]: ...

    def waiting(self) -> Iterable[Json]:
        """Events that keep a silent stream alive, if a comment will not do."""
        return ()

    def numbered(self, event: Json, number: int) -> Json:
        """The event as it is sent, after `number` others."""
        return event

    def failure(self, error: Exception) -> Json:
        return describe_error(error)[1]

    def call_id(self, prefix: str, choice: int, number: int) -> str:
        return f"{prefix}_{self.answer.id[:20]}_{choice}_{number}"


class Body(Common, ABC):
    skips: ClassVar[bool] = False
    """Whether what is unknown is skipped. Agents add fields to their dialects every month."""
    never_skipped = frozenset(
        {"n", "response_format", "guided_json", "guided_regex", "guided_choice", "guided_grammar"}
    )

    stream: bool = False
    # Clients send these by habit, and they change nothing.
    user: str | None = None
    metadata: Json | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None
    client_metadata: Json | None = None

    def recall(self, store: UserStore, skipped: set[str]) -> None:
        """Fills in what the body only refers to."""

    @abstractmethod
    async def start(self, frontend: Frontend) -> Reply: ...

    def options(self, **translated: Any) -> Options:
        """`translated` are those that this dialect has names of its own for."""
        given = {
            name: getattr(self, name)
            for name in self.model_fields_set
            if name in Common.model_fields
        }
        for name, value in translated.items():
            if value is not None and given.setdefault(name, value) != value:
                raise PacelineError(f"two fields give {name}, and they disagree; leave one out")
        return Options.read(given)

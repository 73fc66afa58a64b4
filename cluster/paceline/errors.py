"""Why a request may go unserved, beyond being malformed."""

from typing import Self

from paceline_workers.errors import PacelineError


class UnknownModel(PacelineError):
    """The request names a model that this server does not have."""


class UnknownResponse(PacelineError):
    """The request continues a response that is not stored."""


class ContextFull(PacelineError):
    """The prompt does not fit. Agents look for these very words, and then compact their history."""

    @classmethod
    def of(cls, count: int, limit: int, unit: str = "tokens") -> Self:
        excess = f" > {limit - 1} maximum" if unit == "tokens" else ""
        return cls(
            f"prompt is too long: {count} {unit}{excess}. This model's maximum context length is "
            f"{limit} tokens, and the prompt leaves no room for a reply"
        )


class Diverged(PacelineError):
    """A resumed stream's text is not what its client already has."""


class TooLarge(PacelineError):
    """The request's body is over the limit."""


class Overloaded(PacelineError):
    """The queue is full. Trying again later may succeed."""


class OverLimit(PacelineError):
    """The request's API key is at one of its limits, for about so many seconds more."""

    def __init__(self, key_name: str, limit: str, value: int | None, seconds: int) -> None:
        super().__init__(
            f"the API key {key_name!r} is at its limit, {limit}: {value}. Try again in {seconds} s"
        )
        self.limit, self.seconds = limit, seconds


class Unavailable(PacelineError):
    """The target failed, or there is none."""

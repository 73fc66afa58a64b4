"""Why a request may go unserved, beyond being malformed."""

from paceline_workers.errors import PacelineError


class UnknownModel(PacelineError):
    """The request names a model that this server does not have."""


class TooLarge(PacelineError):
    """The request's body is over the limit."""


class Overloaded(PacelineError):
    """The queue is full. Trying again later may succeed."""


class Unavailable(PacelineError):
    """The target failed, or there is none."""

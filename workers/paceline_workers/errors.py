"""The errors that Paceline expects, and reports as a message without a traceback."""

from pydantic import ValidationError


class PacelineError(Exception):
    """A mistake that the user can correct. The message names the cause."""


def describe(error: ValidationError) -> str:
    """The first of Pydantic's complaints, as one line."""
    first = error.errors()[0]
    place = ".".join(str(part) for part in first["loc"])
    message = first["msg"].removeprefix("Value error, ")
    if first["type"] == "extra_forbidden":
        message = "this option is unknown, or not supported yet"
    if first["type"] == "none_required":
        message = "this is not supported"
    return f"{place}: {message}" if place else message

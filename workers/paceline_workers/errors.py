"""The errors that Paceline expects, and reports as a message without a traceback."""

from pydantic import ValidationError


class PacelineError(Exception):
    """A mistake that the user can correct. The message names the cause."""


def describe(error: ValidationError) -> str:
    """The first of Pydantic's complaints, as one line."""
    first = error.errors()[0]
    # A union's members are named in the path too, as in literal['a'].
    place = ".".join(str(part) for part in first["loc"] if "[" not in str(part))
    message = first["msg"].removeprefix("Value error, ")
    if first["type"] == "extra_forbidden":
        message = "this option is unknown, or not supported"
    if first["type"] == "none_required":
        message = "this is not supported"
    return f"{place}: {message}" if place else message

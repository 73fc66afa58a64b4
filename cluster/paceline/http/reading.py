"""Request bodies. FastAPI would read one of any size, and answer a bad one in its own shape."""

import re

import pydantic_core
from starlette.requests import Request

from paceline.errors import TooLarge
from paceline.frontend.request.fields import Json
from paceline_workers.errors import PacelineError

MAX_BODY_BYTES = 8 * 2**20

_HIGH, _LOW = r"\\u[dD][89abAB][0-9a-fA-F]{2}", r"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_HALF_A_PAIR = re.compile(rf"{_HIGH}(?!{_LOW})|{_LOW}(?<!{_HIGH}{_LOW})")


async def read_json(request: Request) -> Json:
    raw = bytearray()
    async for piece in request.stream():
        raw += piece
        if len(raw) > MAX_BODY_BYTES:
            raise TooLarge(f"the request body is over the limit of {MAX_BODY_BYTES} bytes")
    return parse_json(raw, "the request body")


def parse_json(raw: bytes | bytearray, name: str) -> Json:
    try:
        # Windows tools put a byte-order mark before the JSON that they save.
        values = pydantic_core.from_json(_mended(raw.decode("utf-8-sig")), allow_inf_nan=False)
    except ValueError as error:
        raise PacelineError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise PacelineError(f"{name} must be a JSON object")
    return values


def _mended(text: str) -> str:
    """JavaScript leaves half a surrogate pair where it cuts a string. That becomes U+FFFD."""
    if "\\ud" not in text and "\\uD" not in text:
        return text
    # With escaped backslashes spelt otherwise, every backslash begins an escape.
    return _HALF_A_PAIR.sub("\ufffd", text.replace("\\\\", r"\u005c"))

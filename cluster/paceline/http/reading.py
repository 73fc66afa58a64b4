"""Request bodies. FastAPI would read one of any size, and answer a bad one in its own shape."""

import pydantic_core
from starlette.requests import Request

from paceline.errors import TooLarge
from paceline.frontend.request.fields import Json
from paceline_workers.errors import PacelineError

MAX_BODY_BYTES = 8 * 2**20


async def read_json(request: Request) -> Json:
    raw = bytearray()
    async for piece in request.stream():
        raw += piece
        if len(raw) > MAX_BODY_BYTES:
            raise TooLarge(f"the request body is over the limit of {MAX_BODY_BYTES} bytes")
    try:
        # Windows tools put a byte-order mark before the JSON that they save.
        values = pydantic_core.from_json(raw.decode("utf-8-sig"), allow_inf_nan=False)
    except ValueError as error:
        raise PacelineError(f"the request body is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise PacelineError("the request body must be a JSON object")
    return values

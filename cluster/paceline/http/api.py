"""The routes."""

import asyncio
import time
from collections.abc import Sequence
from typing import TypeVar

import pydantic_core
from fastapi import APIRouter, FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response

from paceline.errors import TooLarge
from paceline.frontend.frontend import Frontend
from paceline.frontend.options import Fields
from paceline.http.access import RequireKey
from paceline.http.bodies import Body, ChatBody, CompletionBody, DetokenizeBody
from paceline.http.errors import error_response
from paceline.http.operations import Cluster, operation_routes
from paceline.http.page import page_routes
from paceline.http.replies import ChatReply, Json, TextReply
from paceline.http.streaming import EventStream
from paceline_workers.errors import PacelineError

MAX_BODY_BYTES = 8 * 2**20

B = TypeVar("B", bound=Fields)


def create_app(
    frontend: Frontend, cluster: Cluster, api_key: str | None = None, origins: Sequence[str] = ()
) -> FastAPI:
    model = frontend.models.name
    card = {
        "id": model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "paceline",
        "max_model_len": frontend.models.max_model_len,
    }

    async def respond(
        kind: type[TextReply], prompt: list[int], body: Body, marks: Sequence[int] = ()
    ) -> Response:
        reply = kind(model, frontend.start(prompt, body, body.default_max_tokens, marks), body)
        if not body.stream:
            return JSONResponse(reply.whole(await reply.completion.whole()))
        deltas = reply.completion.deltas()
        include_usage = bool(body.stream_options and body.stream_options.include_usage)
        return EventStream(reply, await anext(deltas), deltas, include_usage)

    v1 = APIRouter(prefix="/v1")

    @v1.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = await _read_body(request, ChatBody)
        messages = [message.model_dump() for message in body.messages]

        def tokenise() -> tuple[list[int], list[int]]:
            prompt = frontend.chat_prompt(messages)
            return prompt, frontend.chat_marks(messages, prompt)

        prompt, marks = await asyncio.to_thread(tokenise)
        return await respond(ChatReply, prompt, body, marks)

    @v1.post("/completions")
    async def completions(request: Request) -> Response:
        body = await _read_body(request, CompletionBody)
        prompt = body.prompt
        if isinstance(prompt, str):
            prompt = await asyncio.to_thread(frontend.text_prompt, prompt)
        return await respond(TextReply, prompt, body)

    @v1.get("/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @v1.get("/models/{name:path}")
    async def one_model(name: str) -> Json:
        frontend.check_model(name)
        return card

    app = FastAPI(openapi_url=None)

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Json:
        body, tokenizer = await _read_body(request, DetokenizeBody), frontend.tokenizer
        frontend.check_model(body.model)
        frontend.check_ids("tokens", body.tokens)
        pieces = tokenizer.pieces(body.tokens)
        spelt = {"pieces": pieces, "token_strs": list(map(tokenizer.spell, body.tokens))}
        return {"prompt": "".join(pieces)} | (spelt if body.return_token_strs else {})

    for routes in (v1, operation_routes(cluster), page_routes()):
        app.include_router(routes)
    for kind in (PacelineError, HTTPException, Exception):
        app.add_exception_handler(kind, error_response)
    if api_key:
        app.add_middleware(RequireKey, api_key)
    if origins:  # Added last, it runs first: a browser's preflight has no key.
        app.add_middleware(CORSMiddleware, origins, allow_methods=["*"], allow_headers=["*"])
    return app


async def _read_body(request: Request, kind: type[B]) -> B:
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
    return kind.read(values)

"""The routes."""

import asyncio
import secrets
import time
from typing import Protocol, TypeVar

import pydantic_core
from fastapi import APIRouter, Depends, FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from paceline.errors import TooLarge, Unavailable
from paceline.frontend.frontend import Frontend
from paceline.http.bodies import Body, ChatBody, CompletionBody
from paceline.http.errors import error_response
from paceline.http.replies import ChatReply, Json, TextReply
from paceline.http.streaming import EventStream
from paceline.router.router import Replica
from paceline_workers.errors import PacelineError

MAX_BODY_BYTES = 8 * 2**20

B = TypeVar("B", bound=Body)


class Cluster(Protocol):
    async def replicas(self) -> list[Replica]: ...

    def healthy(self) -> bool: ...


def create_app(frontend: Frontend, cluster: Cluster, api_key: str | None = None) -> FastAPI:
    model = frontend.models.name
    card = {
        "id": model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "paceline",
        "max_model_len": frontend.models.max_model_len,
    }

    async def authorise(request: Request) -> None:
        given = request.headers.get("Authorization", "").encode("latin-1")
        if api_key and not secrets.compare_digest(given, f"Bearer {api_key}".encode()):
            raise HTTPException(401, "the API key is missing or wrong")

    async def respond(kind: type[TextReply], prompt: list[int], body: Body) -> Response:
        reply = kind(model, frontend.start(prompt, body, body.default_max_tokens), body)
        if not body.stream:
            return JSONResponse(reply.whole(await reply.completion.whole()))
        deltas = reply.completion.deltas()
        include_usage = bool(body.stream_options and body.stream_options.include_usage)
        return EventStream(reply, await anext(deltas), deltas, include_usage)

    v1 = APIRouter(prefix="/v1", dependencies=[Depends(authorise)])

    @v1.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        body = await _read_body(request, ChatBody)
        messages = [message.model_dump() for message in body.messages]
        return await respond(
            ChatReply, await asyncio.to_thread(frontend.chat_prompt, messages), body
        )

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

    @v1.get("/cluster")
    async def replicas() -> Json:
        listing: Json = {"targets": [], "drafters": []}
        for each in await cluster.replicas():
            entry = {"id": each.id, "node": each.node, "pid": each.pid, "requests": each.requests}
            ranks = {"rank_pids": [each.pid, *each.follower_pids]} if each.role == "target" else {}
            listing[f"{each.role}s"].append(entry | ranks)
        return listing

    app = FastAPI(openapi_url=None)
    app.include_router(v1)
    for kind in (PacelineError, HTTPException, Exception):
        app.add_exception_handler(kind, error_response)

    @app.get("/health")
    async def health() -> Json:
        if not cluster.healthy():
            raise Unavailable("the replicas are not ready")
        return {"status": "ok"}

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

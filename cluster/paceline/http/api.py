"""The application, and the routes that generate."""

import asyncio
import time
from functools import cache
from importlib.metadata import version

from fastapi import FastAPI, Request
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response

from paceline.config import Settings
from paceline.frontend.frontend import Frontend
from paceline.frontend.request.fields import Json
from paceline.http import schemas
from paceline.http.access import RequireKey
from paceline.http.dialects import Body, Reply
from paceline.http.dialects.anthropic import MessagesBody
from paceline.http.dialects.chat import ChatBody
from paceline.http.dialects.completions import CompletionBody
from paceline.http.dialects.responses import ResponsesBody
from paceline.http.errors import error_response
from paceline.http.identity import REQUEST_ID_HEADER, Identify
from paceline.http.openapi import described, document
from paceline.http.operations import Cluster, operation_routes
from paceline.http.page import page_routes
from paceline.http.reading import read_json
from paceline.http.resuming import Events, Origin
from paceline.http.skipping import HEADER, SkipReporter
from paceline.http.store import Store, UserStore
from paceline.http.stored import stored_routes
from paceline.http.streaming import EventStream
from paceline.http.teams import PRIORITY_HEADER, Caller, Teams
from paceline.http.tokens import token_routes
from paceline.serving.tracing import Tracing
from paceline_workers.errors import PacelineError

DIALECTS: dict[str, tuple[type[Body], type[BaseModel]]] = {
    "chat/completions": (ChatBody, schemas.ChatCompletion),
    "completions": (CompletionBody, schemas.TextCompletion),
    "responses": (ResponsesBody, schemas.Response),
    "messages": (MessagesBody, schemas.AnthropicMessage),
}


async def _whole(reply: Reply) -> Response:
    choices = await reply.answer.whole()
    return await asyncio.to_thread(lambda: JSONResponse(reply.whole(choices)))


def create_app(
    frontend: Frontend, cluster: Cluster, settings: Settings, teams: Teams, tracing: Tracing | None
) -> FastAPI:
    app = FastAPI(title="Paceline", version=version("paceline"), openapi_url=None)
    created = int(time.time())
    reporter, store = SkipReporter(settings.strict_requests), Store(settings.response_store_bytes)

    def card(name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "paceline",
            "max_model_len": frontend.models.max_model_len,
        } | ({"parent": frontend.models.name} if name in frontend.models.adapters else {})

    def add_dialect(path: str, kind: type[Body], shape: type[BaseModel]) -> None:
        @app.post(f"/v1/{path}", name=path, **described(shape, kind, streams=True))
        async def generate(request: Request) -> Response:
            caller: Caller = request.scope["caller"]
            await caller.admit()
            skipped, values = set[str](), await read_json(request)
            origin = Origin(path, caller.key.name, values, request.headers.get("Last-Event-ID"))
            body = kind.read(values, skipped if kind.skips else None)
            body.recall(UserStore(store, request.headers, body.cache_salt), skipped)
            lowered = caller.restrict(body)
            reply = await body.start(frontend.seeded(origin.seed))
            headers = reporter.headers(skipped | reply.answer.unenforced) | lowered
            caller.charge(reply.answer)
            response = EventStream(Events(reply, origin)) if body.stream else await _whole(reply)
            response.headers.update(headers)
            return response

    for path, (kind, shape) in DIALECTS.items():
        add_dialect(path, kind, shape)

    @app.get("/v1/models", **described(schemas.ModelList))
    async def models() -> Json:
        return {"object": "list", "data": list(map(card, frontend.models.names))}

    @app.get("/v1/models/{name:path}", **described(schemas.ModelCard))
    async def one_model(name: str) -> Json:
        frontend.check_model(name)
        return card(name)

    @app.get("/openapi.json", include_in_schema=False)
    @cache
    def openapi() -> Json:
        return document(app, keyed=teams.ring.required)

    for routes in (
        token_routes(frontend, reporter),
        stored_routes(store),
        operation_routes(cluster),
        page_routes(),
    ):
        app.include_router(routes)
    for failure in (PacelineError, HTTPException, Exception):
        app.add_exception_handler(failure, error_response)
    app.add_middleware(RequireKey, teams)
    app.add_middleware(Identify, tracing)
    if (
        origins := settings.allowed_origins
    ):  # Added last, it runs first: a browser's preflight has no key.
        app.add_middleware(
            CORSMiddleware,
            origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[HEADER, PRIORITY_HEADER, REQUEST_ID_HEADER, "Retry-After"],
        )
    return app

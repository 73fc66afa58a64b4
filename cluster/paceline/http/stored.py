"""The routes that fetch and delete a stored response."""

from fastapi import APIRouter, Request
from starlette.exceptions import HTTPException

from paceline.frontend.request.fields import Json
from paceline.http import schemas
from paceline.http.dialects.response_items import GONE, History
from paceline.http.openapi import described
from paceline.http.store import Store, UserStore
from paceline_workers.errors import PacelineError


def stored_routes(store: Store) -> APIRouter:
    routes = APIRouter()

    def find(request: Request, name: str, cache_salt: str) -> tuple[History, Json]:
        history = History(UserStore(store, request.headers, cache_salt))
        if (response := history.response(name)) is None:
            raise HTTPException(404, f"the response {name[:80]!r} {GONE}")
        return history, response

    @routes.get("/v1/responses/{name}", **described(schemas.Response))
    async def fetch_response(request: Request, name: str, cache_salt: str = "") -> Json:
        if request.query_params.get("stream") == "true":
            raise PacelineError("stream: a stored response only comes whole")
        return find(request, name, cache_salt)[1]

    @routes.delete("/v1/responses/{name}", **described(schemas.DeletedResponse))
    async def delete_response(request: Request, name: str, cache_salt: str = "") -> Json:
        history, response = find(request, name, cache_salt)
        history.delete(response)
        return {"id": name, "object": "response", "deleted": True}

    return routes

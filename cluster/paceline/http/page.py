"""The page at `/`: a few static files."""

from pathlib import Path

from fastapi import APIRouter
from starlette.responses import FileResponse

_FOLDER = Path(__file__).parent / "static"
PAGE_FILES = {"/": _FOLDER / "index.html"} | {
    f"/page/{path.name}": path for path in _FOLDER.iterdir() if path.suffix != ".html"
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def page_routes() -> APIRouter:
    routes = APIRouter(include_in_schema=False)

    def add(route: str, path: Path) -> None:
        routes.add_api_route(route, lambda: FileResponse(path, headers=_HEADERS))

    for route, path in PAGE_FILES.items():
        add(route, path)
    return routes

"""What ties a call to its log lines and to its caller's trace."""

import uuid
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paceline.logs import log_context
from paceline.serving.tracing import Tracing

REQUEST_ID_HEADER = "X-Request-Id"
_MAX_LENGTH = 128


class Identify:
    """Serve's proxy gives a call an id if it has none, and repeats that header in the reply.

    A caller can choose any id, even another's. So it is escaped, and is only ever a label.
    """

    def __init__(self, app: ASGIApp, tracing: Tracing | None) -> None:
        self._app, self._tracing = app, tracing

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        given = headers.get(REQUEST_ID_HEADER) or str(uuid.uuid4())
        request_id = quote(given[:_MAX_LENGTH], safe="/+=@", encoding="latin-1")[:_MAX_LENGTH]
        with log_context(request_id=request_id):
            if self._tracing and scope["method"] == "POST":
                await self._trace(self._tracing, request_id, scope, receive, send)
            else:
                await self._app(scope, receive, send)

    async def _trace(
        self, tracing: Tracing, request_id: str, scope: Scope, receive: Receive, send: Send
    ) -> None:
        with tracing.call(request_id, Headers(scope=scope)) as call:

            async def noting_status(message: Message) -> None:
                if message["type"] == "http.response.start":
                    call.answered(message["status"])
                await send(message)

            try:
                with log_context(**call.log_fields):
                    await self._app(scope, receive, noting_status)
            except Exception:
                call.answered(500)
                raise
            finally:  # Only a route's own path is sent, never whatever a stranger asked for.
                route, caller = scope.get("route"), scope.get("caller")
                call.routed(route and route.path, caller and caller.key.name)

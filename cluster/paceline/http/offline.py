"""The routes that generate, called without a server."""

import logging

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from paceline.config import Settings
from paceline.frontend.frontend import Frontend
from paceline.frontend.request.fields import Json
from paceline.http.api import DIALECTS
from paceline.http.errors import describe_error
from paceline.http.skipping import SkipReporter
from paceline.http.store import Store, UserStore
from paceline_workers.errors import PacelineError

logger = logging.getLogger(__name__)


class OfflineApi:
    """It streams nothing and stores nothing."""

    def __init__(self, frontend: Frontend, settings: Settings) -> None:
        self._frontend, self._reporter = frontend, SkipReporter(settings.strict_requests)

    async def post(self, url: str, values: Json) -> tuple[int, Json]:
        """The status and the body that a server would answer with."""
        path = url.removeprefix("/v1").removeprefix("/")
        try:
            return 200, await self._generate(path, values)
        except Exception as error:
            status, body = describe_error(error, anthropic=path == "messages")
            if status >= 500:
                logger.error("A request failed: %s", error, exc_info=status == 500)
            return status, body

    async def _generate(self, path: str, values: Json) -> Json:
        if path not in DIALECTS:
            raise HTTPException(404, f"the url must be one of /v1/{', /v1/'.join(DIALECTS)}")
        kind, skipped = DIALECTS[path][0], set[str]()
        body = kind.read(values, skipped if kind.skips else None)
        if body.stream:
            raise PacelineError("a request in a batch cannot stream")
        body.recall(UserStore(Store(0), Headers(), body.cache_salt), skipped)
        reply = await body.start(self._frontend)
        self._reporter.headers(skipped | reply.answer.unenforced)
        return reply.whole(await reply.answer.whole())

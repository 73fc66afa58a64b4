"""The Ingress deployment."""

import os
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from paceline.config import API_KEY_VARIABLE, Settings
from paceline.deployments.health import ClusterView
from paceline.deployments.replica import Handle, prepare
from paceline.errors import Unavailable
from paceline.frontend.frontend import Frontend
from paceline.http.api import create_app
from paceline.models import Models
from paceline.router.policy import Wish
from paceline_workers.errors import PacelineError
from paceline_workers.requests import Commit, Request


@serve.ingress()
class Ingress:
    async def __init__(  # type: ignore[misc]  # Serve awaits it, on the replica's event loop.
        self, settings: Settings, models: Models, router: Handle, targets: Handle
    ) -> None:
        prepare()
        self._targets: Any = targets.options(method_name="generate", stream=True)
        self._cluster = ClusterView(settings, router)
        self._frontend = Frontend(models, self._generate)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._frontend, self._cluster, os.environ.get(API_KEY_VARIABLE))

    async def _generate(self, request: Request, wish: Wish) -> AsyncGenerator[list[Commit], None]:
        response = self._targets.remote(request, wish)
        try:
            async for commits in response:
                if isinstance(commits, PacelineError):
                    raise commits
                yield commits
        except (RayError, RayServeException) as error:
            raise Unavailable("the target was lost before it finished the request") from error
        finally:
            response.cancel()  # Serve does not always pass a cancellation on by itself.

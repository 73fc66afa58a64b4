"""The Ingress deployment."""

import contextlib
import os
from collections import Counter
from collections.abc import AsyncGenerator
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from paceline.config import API_KEY_VARIABLE, Settings
from paceline.deployments.replica import Handle, call, prepare
from paceline.errors import Unavailable
from paceline.frontend.frontend import Frontend
from paceline.http.api import create_app
from paceline.models import Models
from paceline.router.policy import Wish
from paceline.router.router import Replica
from paceline_workers.errors import PacelineError
from paceline_workers.requests import Commit, Request


class _Cluster:
    """The replicas as the router last described them; serving does not wait on the router."""

    def __init__(self, settings: Settings, router: Handle) -> None:
        self._wanted = Counter(target=settings.targets, drafter=settings.drafter_replicas)
        self._router = router
        self._replicas: list[Replica] = []
        self._started = False

    async def replicas(self) -> list[Replica]:
        with contextlib.suppress(Exception):
            self._replicas = await call(self._router.replicas)
        return self._replicas

    async def healthy(self) -> bool:
        """First true when every replica is ready, and from then on while there is a target."""
        replicas = await self.replicas()
        ready = Counter[str](replica.role for replica in replicas if replica.ready)
        self._started |= ready >= self._wanted
        return self._started and any(replica.role == "target" for replica in replicas)


@serve.ingress()
class Ingress:
    def __init__(self, settings: Settings, models: Models, router: Handle, targets: Handle) -> None:
        prepare()
        self._targets: Any = targets.options(method_name="generate", stream=True)
        self._cluster = _Cluster(settings, router)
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

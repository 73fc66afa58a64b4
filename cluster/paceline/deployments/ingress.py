"""The Ingress deployment."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing
from functools import partial
from typing import Any

from fastapi import FastAPI
from grpc import RpcError
from ray import serve
from ray.exceptions import RayError
from ray.serve.context import _get_global_client
from ray.serve.exceptions import RayServeException

from paceline.config import API_KEY_VARIABLE, Settings
from paceline.deployments.calls import Handle, call, cancel, send
from paceline.deployments.health import ClusterView
from paceline.deployments.replica import describe, prepare
from paceline.deployments.rollout import fit_of, wait_for_turn
from paceline.deployments.scaling import LOAD
from paceline.errors import Overloaded, Unavailable
from paceline.frontend.frontend import Frontend
from paceline.frontend.reply.account import Account
from paceline.http.access import warn_if_open
from paceline.http.api import create_app
from paceline.http.teams import Teams
from paceline.loading.models import Models
from paceline.router.policy import SpeculationOptions
from paceline.router.router import Replica
from paceline.serving.failover import Alive, Superseded, with_failover
from paceline.serving.metrics import IngressMetrics
from paceline.serving.tracing import Tracing, traced
from paceline_workers.errors import PacelineError
from paceline_workers.requests import Commit, Request

logger = logging.getLogger(__name__)

MAX_STREAMS = 4096


@serve.ingress()
class Ingress:
    async def __init__(  # type: ignore[misc]  # Serve awaits it, on the replica's event loop.
        self, settings: Settings, models: Models, router: Handle, targets: Handle
    ) -> None:
        prepare(settings.log_format)
        self._targets: Any = targets.options(method_name="generate", stream=True)
        self._settings, api_key = settings, os.environ.get(API_KEY_VARIABLE)
        self._teams = Teams(settings, api_key, partial(call, router.exchange))
        self._tracing = Tracing(url) if (url := settings.otlp_traces_endpoint) else None
        self._streams, self._metrics = 0, IngressMetrics()
        self._frontend = Frontend(models, self._generate, self._ended)
        with contextlib.suppress(PacelineError):  # Requests that need it will hear why.
            _ = self._frontend.tokenizer.for_grammars
        self._fit, self._started = fit_of(settings, models), False
        self._cluster = ClusterView(
            settings, router, models.vocabulary, self._describe, self._frontend.set_length
        )
        client = await asyncio.to_thread(_get_global_client)
        warn_if_open(client.http_config.host if client else None, api_key or settings.api_keys)
        await wait_for_turn(router, self._describe)
        await self._cluster.replicas()
        self._started = True

    def __serve_build_asgi_app__(self) -> FastAPI:
        return create_app(self._frontend, self._cluster, self._settings, self._teams, self._tracing)

    async def __del__(self) -> None:
        """Serve awaits this once the replica has drained."""
        if tracing := getattr(self, "_tracing", None):
            await asyncio.to_thread(tracing.close)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {LOAD: self._streams / self._settings.streams_per_ingress}

    async def _generate(
        self, request: Request, speculation: SpeculationOptions
    ) -> AsyncGenerator[list[Commit], None]:
        if self._streams >= MAX_STREAMS:
            raise Overloaded(f"the server already holds its limit of {MAX_STREAMS} streams")
        self._streams += 1
        try:
            with traced(request, partial(self._attempt, speculation)) as attempt:
                losses = self._metrics.count_failover
                stream = with_failover(request, attempt, self._cluster.targets, losses)
                async with aclosing(stream):
                    async for commits in stream:
                        yield commits
        finally:
            self._streams -= 1

    def _ended(self, account: Account) -> None:
        self._metrics.observe(account)
        if self._settings.enable_log_requests:
            prompt = self._frontend.tokenizer.decode(
                account.request.prompt, skip_special_tokens=False
            )
            logger.info("%s text=%r", account, prompt, extra={"fields": account.facts})
        else:
            logger.info("%s", account, extra={"fields": account.facts})

    def _describe(self) -> Replica:
        metrics = self._metrics.collect(self._streams) + self._teams.collect()
        return describe(
            "ingress", self._streams, metrics=metrics, fit=self._fit, serving=self._started
        )

    async def _attempt(
        self, speculation: SpeculationOptions, request: Request, avoid: Collection[str]
    ) -> AsyncGenerator[list[Commit] | Alive, None]:
        live, strangers = self._cluster.targets(), self._cluster.strangers()
        if strangers and not live:
            raise Superseded("the model is being replaced")
        barred = tuple(avoid) if live.difference(avoid) else ()
        avoid = (*avoid, *strangers)
        prefer = await self._cluster.route(request, avoid)
        arguments = request, speculation, self._fit.vocabulary, barred
        response = send(self._targets, *arguments, prefer=prefer, avoid=avoid)
        finished = False
        try:
            async for message in response:
                if isinstance(message, PacelineError):
                    raise message
                finished = isinstance(message, list) and bool(message[-1].finish_reason)
                yield message
        except (RayError, RayServeException, RpcError) as error:
            raise Unavailable("the target was lost before it finished the request") from error
        finally:
            if not finished:
                cancel(response)

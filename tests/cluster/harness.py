"""The front end and HTTP API over an in-process target, on a loopback port and without Ray."""

import asyncio
import contextlib
import json
import socket
import threading
import time
from functools import partial

import httpx2
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from paceline.config import Settings
from paceline.frontend.frontend import Frontend
from paceline.frontend.preflight import resolve_models
from paceline.frontend.request.chat import Chat
from paceline.http.api import create_app
from paceline.http.teams import Teams
from paceline.loading.engines import load_colocated
from paceline.router.router import Replica, Router, plan_load
from paceline.serving.metrics import IngressMetrics, drafter_metrics
from paceline.serving.service import TargetService
from paceline.serving.tracing import Tracing
from paceline_workers.link.local import LocalLink


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


class Measured:
    """Reads the metrics of whatever `http` leads to."""

    api_key = None

    def samples(self):
        key = {"x-api-key": self.api_key} if self.api_key else {}
        families = text_string_to_metric_families(self.http.get("/metrics", headers=key).text)
        return [sample for family in families for sample in family.samples]

    def total(self, metric, **labels):
        named = [each for each in self.samples() if each.name == f"paceline_{metric}"]
        assert named, metric
        return sum(each.value for each in named if labels.items() <= each.labels.items())


class Api(Measured):
    """What tests do with a server, wherever it runs.

    Its `rigged` takes a rig: a function that can be pickled, and makes a context in which the
    target's service is altered.
    """

    def drafting_with(self, link):
        return self.rigged(partial(_drafting_with, link))

    def chat_prompt(self, messages, **fields):
        return self.frontend.prompter.chat(Chat.read({"messages": messages} | fields)).tokens

    def complete(self, prompt, mode="auto", budget=None, **fields):
        """One greedy completion, checked to be the same streamed and not."""
        body = {"prompt": prompt, "temperature": 0, "return_token_ids": True} | fields
        body["speculation"] = {"mode": mode, "budget": budget, "trace": True}
        response = self.http.post("/v1/completions", json=body)
        assert response.status_code == 200, response.text
        whole = response.json()
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = events(self.http.post("/v1/completions", json=body | streaming))
        (choice,), pieces = whole["choices"], [chunk["choices"][0] for chunk in chunks]
        assert "".join(piece["text"] for piece in pieces) == choice["text"]
        assert [token for piece in pieces for token in piece["token_ids"]] == choice["token_ids"]
        assert [piece["finish_reason"] for piece in pieces][::-1] == [choice["finish_reason"]] + [
            None
        ] * (len(pieces) - 1)
        for usage in (last["usage"], whole["usage"]):
            del usage["prompt_tokens_details"]  # The second finds the first one's prefix.
        assert last["usage"] == whole["usage"]
        assert mode == "auto" or last["speculation"] == whole["speculation"]
        summary = whole["speculation"]
        assert whole["usage"]["completion_tokens"] == 1 + summary["rounds"] + summary["accepted"]
        return choice | {"usage": whole["usage"]}, summary


@contextlib.contextmanager
def _drafting_with(link, service):
    usual, service.link = service.link, link
    try:
        yield
    finally:
        service.link = usual


class Server(Api):
    def __init__(self, api_key=None, **settings):
        self.settings, self.api_key = Settings(**settings), api_key
        self.models = resolve_models(self.settings)
        self.engine, self.drafter = load_colocated(self.settings, self.models)
        self.socket = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self.socket.getsockname()[1]}"
        self.http = httpx2.Client(base_url=self.url, timeout=300, trust_env=False)
        self.uvicorn, self.metrics = None, IngressMetrics()
        self.router, self.teams = Router(), []
        self.tracing = (url := self.settings.otlp_traces_endpoint) and Tracing(url)

    def __enter__(self):
        self.thread = threading.Thread(target=asyncio.run, args=[self._serve()], daemon=True)
        self.thread.start()
        eventually(lambda: self.uvicorn and self.uvicorn.started)
        return self

    def __exit__(self, *_):
        self.http.close()
        self.uvicorn.should_exit = True
        self.thread.join()

    async def _serve(self):
        async def plan(load):
            return plan_load(load)

        self.service = TargetService(self.engine, self.settings, plan)
        self.service.link = self.drafter and LocalLink(self.drafter)
        self.frontend = Frontend(self.models, self.service.generate, self.metrics.observe)
        app = self.application()
        self.uvicorn = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
        await self.uvicorn.serve([self.socket])
        self.service.close()

    def application(self):
        """Each call makes another ingress."""
        self.teams.append(Teams(self.settings, self.api_key, self.router.exchange))
        return create_app(self.frontend, self, self.settings, self.teams[-1], self.tracing)

    async def replicas(self):
        target, drafter = self.service, self.drafter
        busy, held = (drafter.busy_seconds, drafter.requests) if drafter else (0, 0)
        return [
            Replica("target", "t", "n", 1, target.requests, True, target.details, target.collect()),
            Replica(
                "drafter",
                "d",
                "n",
                1,
                held,
                True,
                {"busy_seconds": busy},
                drafter_metrics(held, busy),
            ),
            Replica("ingress", "i", "n", 1, target.requests, metrics=self.metrics.collect(0)),
            *(
                Replica("ingress", f"i{index}", "n", 1, 0, metrics=each.collect())
                for index, each in enumerate(self.teams)
                if self.settings.api_keys
            ),
        ]

    measured = replicas

    def healthy(self):
        return self.service.failure is None

    def rigged(self, rig):
        return rig(self.service)


def events(response):
    assert response.text.endswith("data: [DONE]\n\n")
    return [data for _, data in identified(response.text.split("\n"))]


def identified(lines):
    """Each event's id and its data."""
    name = None
    for line in lines:
        if line.startswith("id: "):
            name = line.removeprefix("id: ")
        elif line.startswith("data: {"):
            yield name, json.loads(line.removeprefix("data: "))
            name = None

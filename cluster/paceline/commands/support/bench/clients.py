"""Timing one streamed chat turn, in this process or over HTTP."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from paceline.commands.support.client import Remote, connect
from paceline.config import Settings
from paceline.frontend.frontend import Frontend
from paceline.frontend.request.chat import Chat
from paceline.frontend.request.options import Options
from paceline_workers.errors import PacelineError


@dataclass
class Sample:
    text: str = ""
    tokens: int = 0
    accepted: list[int] = field(default_factory=list)
    """In each round. Empty from a server that does not report them."""
    right: bool | None = None
    began: float = field(default_factory=time.perf_counter)
    first_token_at: float = 0.0
    last_token_at: float = 0.0

    def receive(self, text: str) -> None:
        self.text += text
        self.last_token_at = time.perf_counter()
        self.first_token_at = self.first_token_at or self.last_token_at


Client = Callable[[str, Options], Awaitable[Sample]]


@asynccontextmanager
async def local_client(settings: Settings, routed: bool) -> AsyncIterator[Client]:
    from paceline.serving.local import (
        local_frontend,  # Loads torch, which an HTTP run does without.
    )

    async with local_frontend(settings, routed) as frontend:
        yield partial(_ask_locally, frontend)


async def _ask_locally(frontend: Frontend, prompt: str, options: Options) -> Sample:
    sample = Sample()
    chat = Chat.read({"messages": [{"role": "user", "content": prompt}]})
    answer = await frontend.chat(chat, options)
    async for delta in answer.deltas():
        sample.receive(delta.reasoning + delta.text)
    sample.tokens = answer.output_tokens
    sample.accepted = [each.accepted for each in answer.completions[0].account.rounds]
    return sample


@asynccontextmanager
async def http_client(url: str, model: str | None, api_key: str | None) -> AsyncIterator[Client]:
    async with connect(url, model, api_key) as remote:
        yield partial(_ask_server, remote)


async def _ask_server(remote: Remote, prompt: str, options: Options) -> Sample:
    body: dict[str, Any] = options.model_dump(exclude_unset=True) | {
        "messages": [{"role": "user", "content": prompt}]
    }
    if remote.owner == "paceline":
        body["speculation"]["trace"] = True
    elif options.speculation.asked == Options().speculation.asked:
        body.pop("speculation", None)  # So that `auto` works on servers that refuse the field.
    if remote.owner not in ("paceline", "vllm", "sglang"):
        body.pop("cache_salt", None)
    if remote.owner == "llamacpp":
        body["cache_prompt"] = False
    sample, speculates = Sample(), False
    async for chunk in remote.chat(body):
        for delta in (choice["delta"] for choice in chunk.get("choices", [])):
            sample.receive((delta.get("reasoning_content") or "") + (delta.get("content") or ""))
        if chunk.get("usage"):
            sample.tokens = chunk["usage"]["completion_tokens"]
        if chunk.get("speculation"):
            speculates = True
            sample.accepted = [each["accepted"] for each in chunk["speculation"].get("trace", ())]
    if not sample.tokens:
        raise PacelineError(
            f"{remote.url} reports no usage in its streams, so tokens cannot be counted"
        )
    if "speculation" in body and not speculates:
        raise PacelineError(
            f"{remote.url} ignores the speculation field; measure it with --modes auto"
        )
    return sample

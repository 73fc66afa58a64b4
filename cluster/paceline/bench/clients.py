"""Timing one streamed chat turn, in this process or over HTTP."""

import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import aiohttp

from paceline.config import Settings
from paceline.frontend.frontend import Frontend
from paceline.frontend.options import Options
from paceline_workers.errors import PacelineError


@dataclass
class Sample:
    text: str = ""
    tokens: int = 0
    rounds: int | None = None
    """None from a server that does not report them."""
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
    from paceline.local import local_frontend  # Loads torch, which an HTTP run does without.

    async with local_frontend(settings, routed) as frontend:
        yield partial(_ask_locally, frontend)


async def _ask_locally(frontend: Frontend, prompt: str, options: Options) -> Sample:
    sample = Sample()
    completion = frontend.start(
        frontend.chat_prompt([{"role": "user", "content": prompt}]), options
    )
    async for delta in completion.deltas():
        sample.receive(delta.text)
    sample.tokens, sample.rounds = completion.account.tokens, len(completion.account.rounds)
    return sample


@asynccontextmanager
async def http_client(url: str, model: str | None, api_key: str | None) -> AsyncIterator[Client]:
    base = url.rstrip("/").removesuffix("/v1") + "/v1"
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=600),
    )
    try:
        async with session:
            async with session.get(f"{base}/models") as response:
                if model is None:
                    await _check(response)
                card = (await response.json())["data"][0] if response.ok else {}
            url, owner = f"{base}/chat/completions", card.get("owned_by")
            yield partial(_ask_server, session, url, model or card["id"], owner)
    except (aiohttp.ClientError, TimeoutError) as error:
        raise PacelineError(f"cannot use the server at {url}: {error!s}") from None


async def _ask_server(
    session: aiohttp.ClientSession,
    url: str,
    model: str,
    owner: str | None,
    prompt: str,
    options: Options,
) -> Sample:
    body: dict[str, Any] = options.model_dump(exclude_unset=True) | {
        "model": model,
        "messages": [{"role": "user", "content": prompt}],
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if options.speculation.wish == Options().speculation.wish:
        body.pop("speculation", None)  # So that `auto` works on servers that refuse the field.
    if owner not in ("paceline", "vllm", "sglang"):
        body.pop("cache_salt", None)
    if owner == "llamacpp":
        body["cache_prompt"] = False
    sample = Sample()
    async with session.post(url, json=body) as response:
        await _check(response)
        async for line in response.content:
            payload = line.removeprefix(b"data:").strip()
            if not line.startswith(b"data:") or payload == b"[DONE]":
                continue
            chunk = json.loads(payload)
            if "error" in chunk:
                raise PacelineError(f"{url} ended a stream with an error: {chunk['error']}")
            for choice in chunk.get("choices", []):
                sample.receive(choice["delta"].get("content") or "")
            if chunk.get("usage"):
                sample.tokens = chunk["usage"]["completion_tokens"]
            if chunk.get("speculation"):
                sample.rounds = chunk["speculation"]["rounds"]
    if not sample.tokens:
        raise PacelineError(f"{url} reports no usage in its streams, so tokens cannot be counted")
    if "speculation" in body and sample.rounds is None:
        raise PacelineError(f"{url} ignores the speculation field; measure it with --modes auto")
    return sample


async def _check(response: aiohttp.ClientResponse) -> None:
    if not response.ok:
        body = " ".join((await response.text()).split())[:300]
        raise PacelineError(f"{response.url} answered {response.status}: {body}")

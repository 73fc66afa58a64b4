"""Streaming chats from an OpenAI server, for `bench --url` and `paceline chat`."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp

from paceline.frontend.request.fields import Json
from paceline_workers.errors import PacelineError


@dataclass(frozen=True)
class Remote:
    session: aiohttp.ClientSession
    url: str
    model: str
    owner: str | None

    async def chat(self, body: Json) -> AsyncIterator[Json]:
        streamed = {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        async with self.session.post(self.url, json=body | streamed) as response:
            await _check(response)
            async for line in response.content:
                payload = line.removeprefix(b"data:").strip()
                if line.startswith(b"data:") and payload != b"[DONE]":
                    if "error" in (chunk := json.loads(payload)):
                        raise PacelineError(
                            f"{self.url} ended a stream with an error: {chunk['error']}"
                        )
                    yield chunk


@asynccontextmanager
async def connect(url: str, model: str | None, api_key: str | None) -> AsyncIterator[Remote]:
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
            yield Remote(
                session, f"{base}/chat/completions", model or card["id"], card.get("owned_by")
            )
    except (aiohttp.ClientError, TimeoutError) as error:
        raise PacelineError(f"cannot use the server at {url}: {error!s}") from None


async def _check(response: aiohttp.ClientResponse) -> None:
    if not response.ok:
        body = " ".join((await response.text()).split())[:300]
        raise PacelineError(f"{response.url} answered {response.status}: {body}")

"""Streaming chats from an OpenAI server, for `bench --url` and `paceline chat`."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp

from paceline.frontend.request.fields import Json
from paceline_workers.errors import PacelineError

RETRY_SECONDS, MAX_RETRIES = 1.0, 120
SILENT_SECONDS = 60.0
"""A live ingress sends keep-alives, but a machine that is lost closes no connection."""


@dataclass(frozen=True)
class Remote:
    session: aiohttp.ClientSession
    url: str
    model: str
    owner: str | None

    async def chat(self, body: Json, resume: bool = False) -> AsyncIterator[Json]:
        """With `resume`, a stream that breaks is asked for again, from its last event."""
        streamed = {"model": self.model, "stream": True, "stream_options": {"include_usage": True}}
        headers: dict[str, str] = {}
        begun, retries = False, 0
        while True:
            try:
                async with self.session.post(
                    self.url, json=body | streamed, headers=headers
                ) as response:
                    if begun and (response.status == 429 or response.status >= 500):
                        response.raise_for_status()
                    await _check(response)
                    begun = True
                    async for name, chunk in _events(response, resume):
                        headers["Last-Event-ID"], retries = name, 0
                        resume = resume and bool(name)
                        yield chunk
                    return
            except (aiohttp.ClientError, TimeoutError):
                if not (resume and begun and retries < MAX_RETRIES):
                    raise
            retries += 1
            await asyncio.sleep(RETRY_SECONDS)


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


async def _events(
    response: aiohttp.ClientResponse, resumable: bool
) -> AsyncIterator[tuple[str, Json]]:
    """Each chunk, with its id."""
    name, ended, patience = "", False, SILENT_SECONDS if resumable else None
    while line := await asyncio.wait_for(response.content.readline(), patience):
        field, _, value = line.decode(errors="replace").strip().partition(":")
        if field == "id":
            name = value.strip()
        elif field == "data" and value.strip() == "[DONE]":
            ended = True
        elif field == "data" and line.endswith(b"\n"):
            if "error" in (chunk := json.loads(value)):
                raise PacelineError(
                    f"{response.url} ended a stream with an error: {chunk['error']}"
                )
            yield name, chunk
    if resumable and not ended:
        raise aiohttp.ClientPayloadError("the stream was cut off")

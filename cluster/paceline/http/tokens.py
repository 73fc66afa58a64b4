"""The routes that only tokenise."""

import asyncio

from fastapi import APIRouter, Request
from pydantic import Field
from starlette.responses import JSONResponse, Response

from paceline.frontend.frontend import Frontend
from paceline.frontend.request.chat import Chat
from paceline.frontend.request.fields import Fields, Json
from paceline.http import schemas
from paceline.http.dialects.anthropic import MessagesBody
from paceline.http.openapi import described
from paceline.http.reading import read_json
from paceline.http.skipping import SkipReporter

MAX_TOKENS = 2**20


class _Spelt(Fields):
    model: str | None = None
    return_token_strs: bool = False


class TokenizeText(_Spelt):
    prompt: str
    add_special_tokens: bool = True


class TokenizeChat(_Spelt, Chat):
    pass


class Detokenize(_Spelt):
    tokens: list[int] = Field(max_length=MAX_TOKENS, fail_fast=True)


def token_routes(frontend: Frontend, reporter: SkipReporter) -> APIRouter:
    routes, prompter, tokenizer = APIRouter(), frontend.prompter, frontend.tokenizer

    def encode(values: Json) -> Json:
        body = TokenizeChat.read(values) if "messages" in values else TokenizeText.read(values)
        frontend.check_model(body.model)
        if isinstance(body, TokenizeChat):
            tokens = prompter.chat(body).tokens
        else:
            tokens = prompter.encode(body.prompt, body.add_special_tokens)
        spelt = {"token_strs": list(map(tokenizer.spell, tokens))} if body.return_token_strs else {}
        return {
            "count": len(tokens),
            "max_model_len": frontend.models.max_model_len,
            "tokens": tokens,
        } | spelt

    def decode(values: Json) -> Json:
        body = Detokenize.read(values)
        frontend.check_model(body.model)
        prompter.check_ids("tokens", body.tokens)
        text = {"prompt": tokenizer.decode(body.tokens, skip_special_tokens=False)}
        if not body.return_token_strs:
            return text
        return text | {
            "token_strs": list(map(tokenizer.spell, body.tokens)),
            "pieces": tokenizer.pieces(body.tokens),
        }

    def count(values: Json, skipped: set[str]) -> Json:
        body = MessagesBody.read(values, skipped)
        frontend.check_model(body.model)
        return {"input_tokens": len(prompter.chat(body.chat()).tokens)}

    @routes.post("/tokenize", **described(schemas.Tokens, TokenizeText, TokenizeChat))
    async def tokenize(request: Request) -> Json:
        return await asyncio.to_thread(encode, await read_json(request))

    @routes.post("/detokenize", **described(schemas.Detokenized, Detokenize))
    async def detokenize(request: Request) -> Json:
        return await asyncio.to_thread(decode, await read_json(request))

    @routes.post("/v1/messages/count_tokens", **described(schemas.TokenCount, MessagesBody))
    async def count_tokens(request: Request) -> Response:
        skipped = set[str]()
        counted = await asyncio.to_thread(count, await read_json(request), skipped)
        return JSONResponse(counted, headers=reporter.headers(skipped))

    return routes

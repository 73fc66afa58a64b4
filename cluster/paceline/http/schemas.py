"""The shapes of replies, for the OpenAPI document. Tests hold the real ones to these."""

from typing import Any, Literal

from pydantic import BaseModel

from paceline.frontend.request.fields import Json


class Fault(BaseModel):
    type: str
    message: str
    code: str | None = None


class Failure(BaseModel):
    error: Fault


class TracedRound(BaseModel):
    start: int
    anchor: int
    tokens: list[int]
    parents: list[int]
    accepted: int


class SpeculationSummary(BaseModel):
    rounds: int
    drafted: int
    accepted: int
    rounds_by_mode: dict[str, int]
    trace: list[TracedRound] | None = None


class _Generated(BaseModel):
    id: str
    model: str
    speculation: SpeculationSummary


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]
    completion_tokens_details: dict[str, int]


class _Choice(BaseModel):
    index: int
    finish_reason: Literal["stop", "length", "tool_calls"]
    stop_reason: str | int | None
    logprobs: dict[str, list[Any]] | None
    token_ids: list[int] | None = None


class TextChoice(_Choice):
    text: str


class TextCompletion(_Generated):
    object: Literal["text_completion"]
    created: int
    choices: list[TextChoice]
    usage: Usage


class MadeCall(BaseModel):
    id: str
    type: Literal["function"]
    function: dict[Literal["name", "arguments"], str]


class AssistantMessage(BaseModel):
    role: Literal["assistant"]
    content: str | None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[MadeCall] | None = None


class ChatChoice(_Choice):
    message: AssistantMessage


class ChatCompletion(_Generated):
    object: Literal["chat.completion"]
    created: int
    choices: list[ChatChoice]
    usage: Usage


class OutputItem(BaseModel):
    id: str
    type: Literal["message", "reasoning", "function_call", "custom_tool_call"]
    content: list[Json] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None


class Response(_Generated):
    object: Literal["response"]
    created_at: int
    status: Literal["completed", "incomplete"]
    output: list[OutputItem]
    usage: dict[str, int | dict[str, int]]


class DeletedResponse(BaseModel):
    id: str
    object: Literal["response"]
    deleted: Literal[True]


class ContentBlock(BaseModel):
    type: Literal["text", "thinking", "tool_use"]
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Json | None = None


class AnthropicMessage(_Generated):
    type: Literal["message"]
    role: Literal["assistant"]
    content: list[ContentBlock]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"]
    stop_sequence: str | None
    usage: dict[str, int]


class TokenCount(BaseModel):
    input_tokens: int


class Tokens(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None = None


class Detokenized(BaseModel):
    prompt: str
    token_strs: list[str] | None = None
    pieces: list[str] | None = None


class ModelCard(BaseModel):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    parent: str | None = None


class ModelList(BaseModel):
    object: Literal["list"]
    data: list[ModelCard]


class Health(BaseModel):
    status: Literal["ok"]


class ListedReplica(BaseModel):
    id: str
    node: str
    pid: int
    requests: int
    serving: bool


class Cluster(BaseModel):
    targets: list[ListedReplica]
    drafters: list[ListedReplica]
    ingresses: list[ListedReplica]
    routers: list[ListedReplica]

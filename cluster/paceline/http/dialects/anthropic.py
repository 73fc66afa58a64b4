"""Anthropic's `/v1/messages`."""

from base64 import b64decode, b64encode
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self, get_args

import pydantic_core
from pydantic import Field, ValidationInfo, field_validator, model_validator

from paceline.frontend.frontend import Frontend
from paceline.frontend.reply.answer import Answer
from paceline.frontend.reply.completion import Delta
from paceline.frontend.request.chat import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Chat,
    Effort,
    Name,
    Templated,
    without_stamp,
)
from paceline.frontend.request.fields import (
    HINT,
    Content,
    Fields,
    Json,
    Record,
    Schema,
    only,
    refuse_media,
    skip,
)
from paceline.frontend.request.options import Stops
from paceline.http.dialects import Body
from paceline.http.dialects.blocks import Block, BlockReply
from paceline.http.errors import describe_error
from paceline_workers.errors import PacelineError

_Kind = Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"]
_OUR_SIGNATURE = "paceline:"


class PastBlock(Record):
    type: _Kind
    text: str = ""
    thinking: str = ""
    signature: str = ""
    id: str = ""
    name: str | None = None
    input: Json = Field(default_factory=dict)
    tool_use_id: str = ""
    content: Content = ""
    is_error: bool = False

    @model_validator(mode="after")
    def _restore_thinking(self) -> Self:
        """What was omitted travels in the signature, so that the model and the cache keep it."""
        if not self.thinking and self.signature.startswith(_OUR_SIGNATURE):
            self.thinking = b64decode(self.signature.removeprefix(_OUR_SIGNATURE)).decode()
        return self


class Turn(Record):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[PastBlock], only(*get_args(_Kind))] = Field(
        default_factory=list, fail_fast=True
    )

    @field_validator("content", mode="before", json_schema_input_type=str | list[PastBlock])
    @classmethod
    def _as_blocks(cls, value: Any) -> Any:
        for block in value if isinstance(value, list) else ():
            refuse_media(isinstance(block, dict) and block.get("type"))
        return [{"type": "text", "text": value}] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.role != "system" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        return self

    def messages(self) -> Iterator[Json]:
        def blocks(kind: str) -> list[PastBlock]:
            return [block for block in self.content if block.type == kind]

        for result in blocks("tool_result"):
            text = f"Error: {result.content}" if result.is_error else result.content
            yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": text}
        if len(blocks("tool_result")) < max(len(self.content), self.role != "system"):
            yield {
                "role": self.role,
                "content": "\n".join(block.text for block in blocks("text")),
                "reasoning": "\n".join(block.thinking for block in blocks("thinking")) or None,
                "tool_calls": [
                    {"id": use.id, "function": {"name": use.name, "arguments": use.input}}
                    for use in blocks("tool_use")
                ],
            }


class CustomTool(Fields):
    type: Literal["custom"] = "custom"
    name: Name
    description: str | None = None
    parameters: Schema = Field(alias="input_schema")
    strict: bool = False
    cache_control: Json | None = None
    eager_input_streaming: bool = False
    defer_loading: Annotated[Literal[False], HINT] = False


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Name | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: int | None = Field(None, ge=0)
    display: Annotated[Literal["summarized", "updates", "titles", "omitted"], HINT] = "summarized"


class OutputFormat(Fields):
    type: Literal["json_schema"]
    json_schema: Schema = Field(alias="schema")


class OutputConfig(Fields):
    effort: Annotated[Effort | None, HINT] = None
    format: OutputFormat | None = None


class Edit(Record):
    type: str
    keep: Any = None

    @model_validator(mode="after")
    def _not_applied(self, info: ValidationInfo) -> Self:
        shortens = self.type.startswith(("clear_tool_uses", "compact"))
        if self.keep != "all" and (shortens or not skip(info, self.type)):
            raise ValueError(f"{self.type} is not supported: this server never shortens a prompt")
        return self


class ContextManagement(Fields):
    edits: list[Edit] = Field(default_factory=list)


class Thread(Record):
    """None is kept. To continue one, a client would send only its newest turn."""

    type: str = ""

    @model_validator(mode="after")
    def _not_kept(self, info: ValidationInfo) -> Self:
        if self.type == "continue" or not skip(info):
            raise ValueError("this server keeps no threads: send the whole conversation")
        return self


class MessagesBody(Body, Templated):
    skips, never_skipped = True, Body.never_skipped | {"compaction"}

    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Content = ""
    stop_sequences: Stops | None = None
    tools: Annotated[list[CustomTool], only("custom")] = Field(
        default_factory=list, max_length=MAX_TOOLS, fail_fast=True
    )
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = Field(
        None, description="`output_config.format`, as it was."
    )
    thread: Thread | None = None
    context_management: ContextManagement | None = None
    cache_control: Json | None = Field(None, description="Every prefix is cached in any case.")

    async def start(self, frontend: Frontend) -> "MessagesReply":
        if self.output_format and self.output_config.format:
            raise PacelineError("give output_format or output_config.format, not both")
        wanted = self.output_format or self.output_config.format
        shape = wanted and {"json": wanted.json_schema}
        options = self.options(stop=self.stop_sequences, structured_outputs=shape)
        answer = await frontend.chat(self.chat(), options)
        return MessagesReply(answer, show_thinking=self.thinking.display != "omitted")

    def chat(self) -> Chat:
        text = without_stamp(self.system)
        system = [{"role": "system", "content": text}] if text else []
        choice, kept = self.tool_choice, {"name", "description", "parameters", "strict"}
        choices = {"any": "required", "tool": {"function": {"name": choice.name}}}
        thinks = {"enable_thinking": self.thinking.type != "disabled"}
        last = self.messages[-1]
        calls = any(block.type == "tool_use" for block in last.content)
        return Chat.read(
            {
                "messages": system + [each for turn in self.messages for each in turn.messages()],
                "continue_final_message": last.role == "assistant" and not calls,
                "tools": [{"function": tool.model_dump(include=kept)} for tool in self.tools],
                "tool_choice": choices.get(choice.type, choice.type),
                "parallel_tool_calls": not choice.disable_parallel_tool_use,
                "reasoning_effort": self.output_config.effort,
                "thinking_token_budget": self.thinking.budget_tokens,
                "chat_template_kwargs": thinks | self.chat_template_kwargs,
            }
        )


_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesReply(BlockReply):
    def __init__(self, answer: Answer, show_thinking: bool) -> None:
        super().__init__(answer)
        self._show_thinking = show_thinking

    def failure(self, error: Exception) -> Json:
        return describe_error(error, anthropic=True)[1]

    def _message(self, last: Delta | None) -> Json:
        answer = self.answer
        return {
            "id": f"msg_{answer.id}",
            "type": "message",
            "role": "assistant",
            "model": answer.model,
            "content": list(map(self._block, self.blocks)),
            **_ending(last),
            "usage": {
                "input_tokens": answer.prompt_tokens - answer.cached_tokens,
                "cache_read_input_tokens": answer.cached_tokens,
                "cache_creation_input_tokens": 0,
                "output_tokens": answer.output_tokens,
            },
        } | ({"speculation": answer.speculation} if last else {})

    def _begin(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message(None)}

    def _open(self, block: Block) -> Iterator[Json]:
        yield {
            "type": "content_block_start",
            "index": block.index,
            "content_block": self._block(block),
        }

    def _add(self, block: Block, text: str) -> Iterator[Json]:
        if block.kind != "reasoning" or self._show_thinking:
            kind, key = _DELTAS[block.kind]
            yield {
                "type": "content_block_delta",
                "index": block.index,
                "delta": {"type": kind, key: text},
            }

    def _close(self, block: Block) -> Iterator[Json]:
        if signature := self._signature(block):
            delta = {"type": "signature_delta", "signature": signature}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def _end(self, last: Delta) -> Iterator[Json]:
        totals = {key: self._message(last)[key] for key in ("usage", "speculation")}
        yield {"type": "message_delta", "delta": _ending(last)} | totals
        yield {"type": "message_stop"}

    def _signature(self, block: Block) -> str:
        omitted = block.kind == "reasoning" and block.text and not self._show_thinking
        return _OUR_SIGNATURE + b64encode(block.text.encode()).decode() if omitted else ""

    def _block(self, block: Block) -> Json:
        if block.kind == "call":
            use = {
                "type": "tool_use",
                "id": self.call_id("toolu", 0, block.index),
                "name": block.name,
            }
            return use | {"input": pydantic_core.from_json(block.text or "{}", allow_partial=True)}
        if block.kind == "reasoning":
            return {
                "type": "thinking",
                "thinking": block.text * self._show_thinking,
                "signature": self._signature(block),
            }
        return {"type": "text", "text": block.text}


def _ending(last: Delta | None) -> Json:
    if last and isinstance(last.stop_reason, str):
        return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
    reasons = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
    return {
        "stop_reason": reasons.get(last.finish_reason or "") if last else None,
        "stop_sequence": None,
    }

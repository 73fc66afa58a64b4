"""`/v1/responses`, without stored state."""

import itertools
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import Field, field_validator

from paceline.frontend.frontend import Frontend
from paceline.frontend.reply.answer import Answer
from paceline.frontend.reply.completion import Delta
from paceline.frontend.request.chat import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Chat,
    Effort,
    Function,
    Name,
    Templated,
)
from paceline.frontend.request.fields import Content, Fields, Json, Record
from paceline.http.dialects import Body
from paceline.http.dialects.blocks import Block, BlockReply
from paceline.http.dialects.openai import NamedSchema
from paceline.http.errors import describe_error


class Item(Record):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    call_id: str = ""
    name: str | None = None
    arguments: str = ""
    output: Content | None = None


class FlatTool(Function):
    type: Literal["function"]


class ChosenTool(Fields):
    type: Literal["function"]
    name: Name


class Format(NamedSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextOptions(Fields):
    format: Format = Format()
    verbosity: Literal["medium"] = "medium"


class Reasoning(Fields):
    effort: Effort | None = None
    summary: str | None = Field(None, description="The reasoning itself is given.")


class ResponsesBody(Body, Templated):
    input: list[Item] = Field(max_length=MAX_MESSAGES, fail_fast=True)
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: list[FlatTool] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | ChosenTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    include: list[Literal["reasoning.encrypted_content"]] = Field(
        default_factory=list, description="Reasoning comes back as plain text."
    )
    top_logprobs: Literal[0] = 0
    stream_options: dict[Literal["include_obfuscation"], Literal[False]] | None = None
    store: Literal[False] = False
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"
    previous_response_id: None = Field(None, description="Nothing is stored: send the whole input.")

    @field_validator("input", mode="before", json_schema_input_type=str | list[Item])
    @classmethod
    def _one_turn(cls, value: Any) -> Any:
        return [{"role": "user", "content": value}] if isinstance(value, str) else value

    async def start(self, frontend: Frontend) -> "ResponsesReply":
        choice: Any = self.tool_choice
        chat = {
            "messages": self._messages(),
            "tools": [{"function": tool.model_dump(exclude={"type"})} for tool in self.tools],
            "tool_choice": choice
            if isinstance(choice, str)
            else {"function": {"name": choice.name}},
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        shape = self.text.format.structured(self.text.format.type)
        options = self.options(max_tokens=self.max_output_tokens, structured_outputs=shape)
        return ResponsesReply(await frontend.chat(Chat.read(chat), options), self)

    def _messages(self) -> list[Json]:
        """The items for an assistant's reasoning, text and calls become one message."""
        messages: list[Json] = (
            [{"role": "system", "content": self.instructions}] if self.instructions else []
        )
        for item in self.input:
            if item.type == "function_call_output":
                messages.append(
                    {"role": "tool", "tool_call_id": item.call_id, "content": item.output}
                )
            elif item.type == "message" and item.role != "assistant":
                messages.append({"role": item.role, "content": item.content})
            else:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append(
                        {"role": "assistant", "content": "", "reasoning": None, "tool_calls": []}
                    )
                turn = messages[-1]
                if item.type == "function_call":
                    function = {"name": item.name, "arguments": item.arguments}
                    turn["tool_calls"].append({"id": item.call_id, "function": function})
                elif item.content:
                    key = "content" if item.type == "message" else "reasoning"
                    turn[key] = "\n".join(filter(None, [turn[key], item.content]))
        return messages


_STREAMS = {
    "content": "output_text",
    "reasoning": "reasoning_text",
    "call": "function_call_arguments",
}
_ECHOED = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "tool_choice",
    "tools",
    "text",
    "store",
}


class ResponsesReply(BlockReply):
    def __init__(self, answer: Answer, body: ResponsesBody) -> None:
        super().__init__(answer)
        self._echoed = body.model_dump(include=_ECHOED, by_alias=True, exclude_none=True)
        self._numbers = itertools.count()

    def failure(self, error: Exception) -> Json:
        fault = {"code": "server_error", "message": describe_error(error)[1]["error"]["message"]}
        return self._event(
            "failed", response=self._message(None) | {"status": "failed", "error": fault}
        )

    def _message(self, last: Delta | None) -> Json:
        answer, cut = self.answer, last and last.finish_reason == "length"
        sampling = answer.completions[0].request.sampling
        usage = {
            "input_tokens": answer.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": answer.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": answer.output_tokens,
            "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
            "total_tokens": answer.prompt_tokens + answer.output_tokens,
        }
        return self._echoed | {
            "id": f"resp_{answer.id}",
            "object": "response",
            "created_at": self.created,
            "model": answer.model,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "status": "incomplete" if cut else "completed" if last else "in_progress",
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": [self._item(block, done=True) for block in self.blocks],
            "usage": usage if last else None,
            "speculation": answer.speculation if last else None,
        }

    def _begin(self) -> Iterator[Json]:
        for stage in ("created", "in_progress"):
            yield self._event(stage, response=self._message(None))

    def _open(self, block: Block) -> Iterator[Json]:
        yield self._event(
            "output_item.added", output_index=block.index, item=self._item(block, done=False)
        )
        if block.kind != "call":
            yield self._event("content_part.added", **self._place(block), part=self._part(block))

    def _add(self, block: Block, text: str) -> Iterator[Json]:
        yield self._event(
            f"{_STREAMS[block.kind]}.delta", **self._place(block), delta=text, logprobs=[]
        )

    def _close(self, block: Block) -> Iterator[Json]:
        done, place = f"{_STREAMS[block.kind]}.done", self._place(block)
        if block.kind == "call":
            yield self._event(done, **place, name=block.name, arguments=block.text)
        else:
            yield self._event(done, **place, text=block.text, logprobs=[])
            yield self._event("content_part.done", **place, part=self._part(block))
        yield self._event(
            "output_item.done", output_index=block.index, item=self._item(block, done=True)
        )

    def _end(self, last: Delta) -> Iterator[Json]:
        response = self._message(last)
        yield self._event(response["status"], response=response)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _place(self, block: Block) -> Json:
        return {
            "item_id": self.call_id("item", 0, block.index),
            "output_index": block.index,
            "content_index": 0,
        }

    def _part(self, block: Block) -> Json:
        notes: Json = {"annotations": []} if block.kind == "content" else {}
        return {"type": _STREAMS[block.kind], "text": block.text} | notes

    def _item(self, block: Block, done: bool) -> Json:
        item = {
            "id": self._place(block)["item_id"],
            "status": "completed" if done else "in_progress",
        }
        if block.kind == "call":
            call = {"call_id": self.call_id("call", 0, block.index), "name": block.name}
            return item | {"type": "function_call", "arguments": block.text} | call
        item["content"] = [self._part(block)] if done else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

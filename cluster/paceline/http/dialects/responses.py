"""`/v1/responses`."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, PrivateAttr, ValidationInfo, field_validator

from paceline.frontend.frontend import Frontend
from paceline.frontend.reply.answer import Answer
from paceline.frontend.reply.completion import Delta
from paceline.frontend.request.chat import MAX_TOOLS, Chat, Effort, Name, Templated
from paceline.frontend.request.fields import HINT, Fields, Json, Record, skip
from paceline.http.dialects import Body
from paceline.http.dialects.blocks import Block, BlockReply
from paceline.http.dialects.openai import NamedSchema
from paceline.http.dialects.response_items import History, Item, Items, as_messages
from paceline.http.dialects.response_tools import (
    Callee,
    FreeformStream,
    Toolbox,
    Tools,
    freeform_input,
)
from paceline.http.errors import describe_error
from paceline.http.store import UserStore
from paceline_workers.errors import PacelineError


class ChosenTool(Fields):
    type: Literal["function", "custom"]
    name: Name
    namespace: Name | None = None


class AllowedTool(Record):
    type: str
    name: str = ""
    namespace: str | None = None


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: list[AllowedTool] = Field(max_length=MAX_TOOLS, fail_fast=True)


class Format(NamedSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextOptions(Fields):
    format: Format = Format()
    verbosity: Annotated[Literal["medium"], HINT] = "medium"


class Reasoning(Fields):
    effort: Annotated[Effort | None, HINT] = None
    summary: str | None = Field(None, description="The reasoning itself is given.")


class StreamOptions(Fields):
    include_obfuscation: Annotated[Literal[False], HINT] = False


class ResponsesBody(Body, Templated):
    skips = True
    never_skipped = Body.never_skipped | {"conversation", "prompt", "context_management"}

    input: Items = Field(default_factory=list)
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Tools = Field(default_factory=list)
    tool_choice: (
        Literal["auto", "none", "required"]
        | Annotated[ChosenTool | AllowedTools, Field(discriminator="type")]
    ) = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    include: list[str] = Field(
        default_factory=list, description="Reasoning comes back as plain text in any case."
    )
    top_logprobs: Literal[0] = 0
    stream_options: StreamOptions | None = None
    store: bool = True
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"
    previous_response_id: str | None = None
    _history: History | None = PrivateAttr(None)

    @field_validator("input", mode="before", json_schema_input_type=str | list[Item])
    @classmethod
    def _one_turn(cls, value: Any) -> Any:
        return [{"role": "user", "content": value}] if isinstance(value, str) else value

    @field_validator("include")
    @classmethod
    def _nothing_to_add(cls, names: list[str], info: ValidationInfo) -> list[str]:
        for name in set(names) - {"reasoning.encrypted_content"}:
            if name.endswith("logprobs") or not skip(info, name):
                raise ValueError(f"{name} is not supported")
        return names

    def recall(self, store: UserStore, skipped: set[str]) -> None:
        self._history = History(store)
        self.input = self._history.resolve(self.previous_response_id, self.input, skipped)
        if self.store and not store.enabled:
            skipped |= {"store"} & self.model_fields_set
            self.store = False

    def remember(self, response: Json) -> None:
        if self.store and self._history:
            self._history.save(self.input, response)

    async def start(self, frontend: Frontend) -> "ResponsesReply":
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if not (messages := system + as_messages(self.input)):
            raise PacelineError("input: there is no message to answer")
        toolbox = Toolbox(self.tools, (tool for item in self.input for tool in item.tools))
        chat = {
            "messages": messages,
            **self._offered(toolbox),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        shape = self.text.format.structured(self.text.format.type)
        options = self.options(max_tokens=self.max_output_tokens, structured_outputs=shape)
        return ResponsesReply(await frontend.chat(Chat.read(chat), options), self, toolbox)

    def _offered(self, toolbox: Toolbox) -> Json:
        def flat_name(tool: ChosenTool | AllowedTool) -> str:
            return toolbox.find(Callee(tool.name, tool.namespace).flat_name).flat_name

        choice: Any = self.tool_choice
        allowed = None
        if isinstance(choice, AllowedTools):
            choice, allowed = choice.mode, set(map(flat_name, choice.tools))
        elif isinstance(choice, ChosenTool):
            choice = {"function": {"name": flat_name(choice)}}
        return {"tools": toolbox.functions(allowed), "tool_choice": choice}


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
    "previous_response_id",
}


class ResponsesReply(BlockReply):
    def __init__(self, answer: Answer, body: ResponsesBody, toolbox: Toolbox) -> None:
        super().__init__(answer)
        self._remember, self._toolbox = body.remember, toolbox
        self._input = FreeformStream()
        self._echoed = body.model_dump(include=_ECHOED, by_alias=True, exclude_none=True)

    def numbered(self, event: Json, number: int) -> Json:
        return event | {"sequence_number": number}

    def waiting(self) -> Iterator[Json]:
        """Codex gives up after five minutes without an event, and a comment is not one."""
        if not self._begun:
            self._begun = True
            yield from self._begin()
        elif not self.blocks:
            yield self._event("in_progress", response=self._message(None))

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
        stream = _STREAMS[block.kind]
        if self._is_freeform(block):
            stream, text = "custom_tool_call_input", self._input.more(block.text, text)
        if text:
            yield self._event(f"{stream}.delta", **self._place(block), delta=text, logprobs=[])

    def _close(self, block: Block) -> Iterator[Json]:
        done, place = f"{_STREAMS[block.kind]}.done", self._place(block)
        if self._is_freeform(block):
            self._input = FreeformStream()
            text = freeform_input(block.text)
            yield self._event("custom_tool_call_input.done", **place, input=text)
        elif block.kind == "call":
            name = self._toolbox.find(block.name).name
            yield self._event(done, **place, name=name, arguments=block.text)
        else:
            yield self._event(done, **place, text=block.text, logprobs=[])
            yield self._event("content_part.done", **place, part=self._part(block))
        yield self._event(
            "output_item.done", output_index=block.index, item=self._item(block, done=True)
        )

    def _end(self, last: Delta) -> Iterator[Json]:
        response = self._message(last)
        self._remember(response)
        yield self._event(response["status"], response=response)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", **fields}

    def _is_freeform(self, block: Block) -> bool:
        return block.kind == "call" and self._toolbox.find(block.name).freeform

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
            "status": "in_progress" if not done else "incomplete" if block.broken else "completed",
        }
        if block.kind == "call":
            callee = self._toolbox.find(block.name)
            item |= {"call_id": self.call_id("call", 0, block.index), "name": callee.name}
            item |= {"namespace": callee.namespace} if callee.namespace else {}
            if callee.freeform:
                return item | {"type": "custom_tool_call", "input": freeform_input(block.text)}
            return item | {"type": "function_call", "arguments": block.text}
        item["content"] = [self._part(block)] if done else []
        if block.kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

"""A conversation and its tools, in OpenAI's form. The other dialects are translated into this."""

import contextlib
import re
from typing import Annotated, Any, Literal, Self

import pydantic_core
from pydantic import AliasChoices, BeforeValidator, Field, model_validator

from paceline.frontend.request.fields import Content, Fields, Json, Record, Schema

MAX_MESSAGES, MAX_TOOLS = 8192, 512
Name = Annotated[str, Field(pattern=r"^[a-zA-Z0-9_.:/-]{1,128}$")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
# A template's variable of one of these names would replace what the request itself says.
_RESERVED = {
    *("messages", "conversations", "tools", "chat_template", "add_generation_prompt"),
    *("continue_final_message", "return_assistant_tokens_mask"),
}
_STAMP = re.compile(r"^x-anthropic-billing-header:(?: *\w+=[^;\s]*;?)* *\n*", re.MULTILINE)


def without_stamp(system: str) -> str:
    """Claude Code's differs in each request, and comes first, so no prefix would be found again."""
    return _STAMP.sub("", system)


def _parsed(value: Any) -> Any:
    """Those of a call that was cut off stay text, or that one turn would spoil its whole chat."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            parsed = pydantic_core.from_json(value.strip() or "{}", allow_inf_nan=False)
            return parsed if isinstance(parsed, dict) else value
    return value


class PastFunction(Record):
    name: str
    arguments: Annotated[str | Json, BeforeValidator(_parsed)] = Field(default_factory=dict)


class PastCall(Record):
    id: str = ""
    type: Literal["function"] = "function"
    function: PastFunction


class Message(Record):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=AliasChoices("reasoning", "reasoning_content")
    )
    tool_calls: list[PastCall] = Field(default_factory=list)
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError("only an assistant's message has tool_calls")
        if self.role in ("system", "developer"):  # A gateway may have changed the dialect.
            self.content = without_stamp(self.content)
        return self


class Function(Fields):
    name: Name
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function
    cache_control: Json | None = None


class _Named(Fields):
    name: Name


class NamedTool(Fields):
    type: Literal["function"] = "function"
    function: _Named


class Templated(Fields):
    chat_template_kwargs: Json = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if taken := _RESERVED & self.chat_template_kwargs.keys():
            raise ValueError(f"chat_template_kwargs may not set {min(taken)}")
        return self


class Chat(Templated):
    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field(default_factory=list, max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    thinking_token_budget: int | None = Field(None, ge=0)
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @model_validator(mode="after")
    def _check_tools(self) -> Self:
        names = [tool.function.name for tool in self.tools]
        if len(set(names)) < len(names):
            raise ValueError(f"two tools are named {max(names, key=names.count)}")
        if self.must_call and not self.callable:
            raise ValueError("tool_choice asks for a tool that is not among the tools")
        if self.continue_final_message and self.add_generation_prompt:
            if "add_generation_prompt" in self.model_fields_set:
                raise ValueError(
                    "continue_final_message and add_generation_prompt cannot both be true"
                )
            self.add_generation_prompt = False
        return self

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def callable(self) -> list[Function]:
        functions, choice = [tool.function for tool in self.tools], self.tool_choice
        if isinstance(choice, NamedTool):
            return [each for each in functions if each.name == choice.function.name]
        return [] if choice == "none" else functions

    @property
    def one_call(self) -> bool:
        return isinstance(self.tool_choice, NamedTool) or not self.parallel_tool_calls

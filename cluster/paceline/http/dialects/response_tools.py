"""The Responses API's kinds of tool. The model sees each as a plain function."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Annotated, Literal, NamedTuple, Self

import pydantic_core
from pydantic import Field, ValidationInfo, model_validator

from paceline.frontend.request.chat import MAX_TOOLS, Function, Name
from paceline.frontend.request.fields import Fields, Json, only, skip
from paceline_workers.errors import PacelineError

_ONE_STRING = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class FlatTool(Function):
    type: Literal["function"]

    def function(self) -> Json:
        return self.model_dump(exclude={"type"})


class InputFormat(Fields):
    type: Literal["text", "grammar"] = "text"
    syntax: str | None = None
    definition: str | None = Field(None, description="The model is shown it, but not held to it.")

    @model_validator(mode="after")
    def _not_enforced(self, info: ValidationInfo) -> Self:
        if self.type == "grammar":
            skip(info, "grammar")
        return self


class FreeformTool(Fields):
    """OpenAI's custom tool, which takes any text."""

    type: Literal["custom"]
    name: Name
    description: str | None = None
    format: InputFormat = InputFormat()

    def function(self) -> Json:
        shape = self.format
        rule = shape.definition and f"`input` must fit this {shape.syntax} grammar:"
        description = _paragraphs(self.description, rule, shape.definition)
        return {"name": self.name, "description": description, "parameters": _ONE_STRING}


class Namespace(Fields):
    type: Literal["namespace"]
    name: Name
    description: str | None = None
    tools: Annotated[
        list[Annotated[FlatTool | FreeformTool, Field(discriminator="type")]],
        Field(max_length=MAX_TOOLS, fail_fast=True),
        only("function", "custom"),
    ]


Tool = FlatTool | FreeformTool | Namespace
Tools = Annotated[
    list[Annotated[Tool, Field(discriminator="type")]],
    Field(max_length=MAX_TOOLS, fail_fast=True),
    only("function", "custom", "namespace"),
]


class Callee(NamedTuple):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    freeform: bool = False

    @property
    def flat_name(self) -> str:
        return f"{self.namespace.rstrip('_')}__{self.name}" if self.namespace else self.name


class Toolbox:
    def __init__(self, tools: Iterable[Tool], added: Iterable[Tool]) -> None:
        """A tool that the conversation has `added` replaces any of the same name."""
        later = {each[0].flat_name: each for each in _flattened(added)}
        self._listed = [each for each in _flattened(tools) if each[0].flat_name not in later]
        self._listed += later.values()
        if len(self._listed) > MAX_TOOLS:
            raise PacelineError(f"tools: {len(self._listed)} are over the limit of {MAX_TOOLS}")

    def functions(self, allowed: set[str] | None = None) -> list[Json]:
        return [
            {"function": function | {"name": callee.flat_name}}
            for callee, function in self._listed
            if allowed is None or callee.flat_name in allowed or callee.namespace in allowed
        ]

    def find(self, name: str) -> Callee:
        """By its flat name, or by its own if no other tool has that: instructions use those."""
        callees = [callee for callee, _ in self._listed]
        found = [each for each in callees if each.flat_name == name]
        found = found or [each for each in callees if each.name == name]
        return found[0] if len(found) == 1 else Callee(name)


def freeform_input(arguments: str) -> str:
    """As much of a custom tool's text as the arguments so far hold."""
    with suppress(ValueError):
        match pydantic_core.from_json(arguments, allow_partial="trailing-strings"):
            case {"input": str(text)}:
                return text
        # A model may misname the one argument, which shows only once the arguments are whole.
        values = pydantic_core.from_json(arguments).values()
        return max((each for each in values if isinstance(each, str)), key=len, default="")
    return ""


class FreeformStream:
    """Within the text, only what is new is decoded. The parser never cuts an escape in two."""

    def __init__(self) -> None:
        self._sent, self._inside = 0, False

    def more(self, arguments: str, added: str) -> str:
        """What `added`, with which `arguments` now end, adds to the text."""
        if self._inside and '"' not in added.replace("\\\\", "").replace('\\"', ""):
            text: str = pydantic_core.from_json(f'"{added}"')
        else:
            text = freeform_input(arguments)[self._sent :]
            self._inside = len(freeform_input(arguments + "a")) > self._sent + len(text)
        self._sent += len(text)
        return text


def _flattened(tools: Iterable[Tool]) -> Iterator[tuple[Callee, Json]]:
    for tool in tools:
        if not isinstance(tool, Namespace):
            yield Callee(tool.name, None, tool.type == "custom"), tool.function()
            continue
        for at, member in enumerate(tool.tools):
            function = member.function()
            if at == 0:
                function["description"] = _paragraphs(tool.description, function["description"])
            yield Callee(member.name, tool.name, member.type == "custom"), function


def _paragraphs(*texts: str | None) -> str | None:
    return "\n\n".join(filter(None, texts)) or None

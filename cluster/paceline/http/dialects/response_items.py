"""The Responses API's conversation: a list of items, some of which an ingress has stored."""

import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, get_args

import pydantic_core
from pydantic import Field, model_validator

from paceline.errors import TooLarge, UnknownResponse
from paceline.frontend.request.chat import MAX_MESSAGES
from paceline.frontend.request.fields import Content, Json, Record, only
from paceline.http.dialects.response_tools import Callee, Tools
from paceline.http.reading import MAX_BODY_BYTES
from paceline.http.store import UserStore
from paceline_workers.errors import PacelineError

_Kind = Literal[
    "message",
    "reasoning",
    "function_call",
    "function_call_output",
    "custom_tool_call",
    "custom_tool_call_output",
    "additional_tools",
    "item_reference",
]
MAX_RECALLED_BYTES = 2 * MAX_BODY_BYTES
_OUR_ITEM = re.compile(r"item_[0-9a-f]{20}_0_\d+")
GONE = (
    "is not stored: it made room for newer ones, was made with store false or under another API "
    "key or cache_salt, or is on another ingress"
)


class Item(Record):
    type: _Kind = "message"
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    call_id: str = ""
    name: str | None = None
    namespace: str | None = None
    arguments: str | Json = ""
    input: str = ""
    output: Content | None = None
    tools: Tools = Field(default_factory=list)

    @model_validator(mode="before")
    @classmethod
    def _bare_reference(cls, values: Any) -> Any:
        bare = isinstance(values, dict) and not (values.get("type") or values.get("role"))
        return values | {"type": "item_reference"} if bare and values.get("id") else values

    def call(self) -> Json:
        name = self.name and Callee(self.name, self.namespace).flat_name
        arguments = self.arguments if self.type == "function_call" else {"input": self.input}
        return {"id": self.call_id, "function": {"name": name, "arguments": arguments}}


Items = Annotated[
    list[Item], Field(max_length=MAX_MESSAGES, fail_fast=True), only(*get_args(_Kind))
]


def as_messages(items: Iterable[Item]) -> list[Json]:
    """The items for an assistant's reasoning, text and calls become one message."""
    messages: list[Json] = []
    for item in items:
        if item.type.endswith("_output"):
            result = {"tool_call_id": item.call_id, "content": item.output or ""}
            messages.append({"role": "tool"} | result)
        elif item.type == "message" and item.role != "assistant":
            messages.append({"role": item.role, "content": item.content})
        elif item.type != "additional_tools":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append(
                    {"role": "assistant", "content": "", "reasoning": None, "tool_calls": []}
                )
            turn = messages[-1]
            if item.type.endswith("_call"):
                turn["tool_calls"].append(item.call())
            elif item.content:
                key = "content" if item.type == "message" else "reasoning"
                turn[key] = "\n".join(filter(None, [turn[key], item.content]))
    return messages


class History:
    """A response is stored with all the items before it, so it needs no older entry.

    Each item of its output is also an entry. A client that refers to one keeps only that alive.
    """

    def __init__(self, store: UserStore) -> None:
        self._store, self._bytes_read = store, 0

    def resolve(self, previous: str | None, items: Sequence[Item], skipped: set[str]) -> list[Item]:
        """The whole conversation, with each reference replaced by its item."""
        whole: list[Item] = []
        if previous:
            if (entry := self._read("response", previous)) is None:
                raise UnknownResponse(f"previous_response_id: {previous!r} {GONE}")
            whole += map(Item.read, [*entry["input"], *entry["response"]["output"]])
        for item in items:
            if item.type != "item_reference":
                whole.append(item)
            elif not _OUR_ITEM.fullmatch(item.id):  # Another provider's, which was never here.
                skipped.add("input.item_reference")
            elif stored := self._read("item", item.id):
                whole.append(Item.read(stored))
            else:
                raise PacelineError(f"input: the item {item.id!r} {GONE}")
        return whole

    def response(self, name: str) -> Json | None:
        entry = self._read("response", name)
        return entry["response"] if entry else None

    def save(self, items: Sequence[Item], response: Json) -> None:
        before = [item.model_dump(exclude_defaults=True) for item in items]
        self._write("response", response["id"], {"input": before, "response": response})
        for item in response["output"]:
            self._write("item", item["id"], item)

    def delete(self, response: Json) -> None:
        self._store.delete(f"response {response['id']}")
        for item in response["output"]:
            self._store.delete(f"item {item['id']}")

    def _write(self, kind: str, name: str, value: Json) -> None:
        self._store.put(f"{kind} {name}", pydantic_core.to_json(value))

    def _read(self, kind: str, name: str) -> Json | None:
        if (entry := self._store.get(f"{kind} {name}")) is None:
            return None
        self._bytes_read += len(entry)
        if self._bytes_read > MAX_RECALLED_BYTES:
            raise TooLarge(f"the stored input is over the limit of {MAX_RECALLED_BYTES} bytes")
        value: Json = pydantic_core.from_json(entry)
        return value

"""Reading one tool call, in any syntax, and giving out its arguments as they are written."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import pydantic_core

from paceline.frontend.reply.reader import NEWLINE, NOTHING, Reader, Step
from paceline.frontend.reply.schema_types import allowed_types, types_of
from paceline.frontend.reply.syntax import CallSyntax, Pairs
from paceline.frontend.reply.values import (
    PYTHON_WORDS,
    JsonReader,
    Malformed,
    Write,
    dumped,
    escaping,
    expect,
)
from paceline.frontend.request.chat import Function

_ARGUMENTS, _OTHER_KEYS = ("arguments", "parameters"), ("name", "type", "id")
_STARTS = {
    "object": ("{",),
    "array": ("[",),
    "string": ('"',),
    "boolean": ("true", "false", "True", "False"),
    "null": ("null", "None"),
    "integer number": tuple("-0123456789"),
}


class CallReader:
    """Text is a call once it has a name and its arguments begin. After that there is no way back.

    If it then goes wrong, its arguments stay unfinished, and the rest is left unread.
    """

    def __init__(
        self,
        reader: Reader,
        syntax: CallSyntax,
        tools: Mapping[str, Function],
        on_open: Callable[[str], object],
        on_text: Write,
    ) -> None:
        self.opened = self.whole = False
        self._reader, self._syntax, self._tools = reader, syntax, tools
        self._on_open, self._on_text = on_open, on_text
        self._name, self._loose = "", False
        self._held: list[str] = []

    def read(self, before: str) -> Step[bool]:
        """Whether `before` and a call came next. If not, nothing is consumed."""
        reader, syntax = self._reader, self._syntax
        reader.mark()
        with contextlib.suppress(ValueError):
            yield from expect(reader, before)
            head = yield from reader.take(*syntax.heads)
            self._loose = not head
            name = head.word if head else (yield from expect(reader, *syntax.loose_heads))
            if syntax.envelope:
                yield from self._envelope()
            else:
                self._named(name)
                yield from self._pairs(syntax.pairs) if syntax.pairs else self._object()
                self.whole = True
        if not self.opened:
            reader.rewind()
            return False
        if not (self.whole and syntax.tail and (yield from reader.take(syntax.tail))):
            reader.drop_stump()
        return True

    def _named(self, name: object) -> None:
        if not (name and isinstance(name, str)) or (self._loose and name not in self._tools):
            raise Malformed
        self._name = name

    def _write(self, text: str) -> None:
        """The arguments are held if they come before the name."""
        self._held.append(text)
        if self._name:
            if not self.opened:
                self.opened = True
                self._reader.unmark()
                self._on_open(self._name)
            self._on_text("".join(self._held))
            self._held.clear()

    def _object(self) -> Step[None]:
        if not (yield from self._reader.find("{")):
            raise Malformed
        yield from JsonReader(self._reader, self._write, self._syntax.quote).value()

    def _envelope(self) -> Step[None]:
        reader = self._reader
        yield from expect(reader, "{")
        while True:
            key = yield from self._whole_value()
            if self._loose and key not in _ARGUMENTS + _OTHER_KEYS:
                raise Malformed
            yield from expect(reader, ":")
            if key not in _ARGUMENTS or self.whole:
                value = yield from self._whole_value()
                if key == "name" and not self._name:
                    self._named(value)
            else:
                yield from self._encoded() if (yield from reader.find('"')) else self._object()
                self.whole = True
            if not (yield from reader.take(",")):
                break
        yield from expect(reader, "}")
        self._write("" if self.whole else "{}")
        self.whole = True

    def _encoded(self) -> Step[None]:
        """Arguments in a string, as in OpenAI's API."""
        arguments = pydantic_core.from_json((yield from self._whole_value()))
        if not isinstance(arguments, dict):
            raise Malformed
        self._write(dumped(arguments))

    def _whole_value(self) -> Step[Any]:
        pieces: list[str] = []
        yield from JsonReader(self._reader, pieces.append).value()
        return pydantic_core.from_json("".join(pieces))

    def _pairs(self, pairs: Pairs) -> Step[None]:
        tool = self._tools.get(self._name)
        schema = (tool and tool.parameters) or {}
        properties = schema.get("properties")
        while not (yield from self._reader.take(pairs.end)):
            key = yield from expect(self._reader, pairs.key)
            self._write(f"{', ' if self.opened else '{'}{dumped(key)}: ")
            if pairs.key.endswith("\n") and (yield from self._reader.peek(1)) == "\n":
                self._reader.advance(1)
            own = properties.get(key) if isinstance(properties, dict) else None
            yield from self._value(pairs, allowed_types(own, schema))
            yield from expect(self._reader, pairs.after_value)
        self._write("}" if self.opened else "{}")

    def _value(self, pairs: Pairs, types: set[str]) -> Step[None]:
        """Only a value that may yet be either a string or JSON is held until it ends."""
        looks = yield from self._looks_like()
        if self._reader.ran_out:
            raise Malformed
        if not looks or ("string" in types and not looks & types - {"string"}):
            self._write('"')
            yield from self._raw(pairs, escaping(self._write))
            self._write('"')
        elif "string" not in types and looks & types & {"object", "array"}:
            yield from JsonReader(self._reader, self._write).value()
        else:
            pieces: list[str] = []
            yield from self._raw(pairs, pieces.append)
            self._write(typed("".join(pieces), types))

    def _looks_like(self) -> Step[set[str]]:
        for types, starts in _STARTS.items():
            for start in starts:
                if (yield from self._reader.find(start)):
                    return set(types.split())
        return set()

    def _raw(self, pairs: Pairs, write: Write) -> Step[None]:
        """A value may hold its own closing tag, so what follows that must fit too."""
        closer, next_call = pairs.after_value, self._syntax.call_after_value
        ends = (closer + pairs.key, closer + pairs.end, next_call)
        lead = NEWLINE if closer.startswith("\n") else NOTHING
        if (yield from self._reader.until(ends, lead, write)) in (None, next_call):
            raise Malformed


def typed(raw: str, types: set[str]) -> str:
    """The JSON for a raw value."""
    with contextlib.suppress(ValueError):
        value = pydantic_core.from_json(PYTHON_WORDS.get(raw.strip(), raw))
        if "string" not in types or types & types_of(value) - {"string"}:
            return dumped(value)
    return dumped(raw)

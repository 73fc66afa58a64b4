"""The values of a call's arguments, written out as JSON while they are read.

What is written is always the start of valid JSON, spelt as `json.dumps` would.
"""

import json
import re
from collections.abc import Callable
from typing import Any

import pydantic_core

from paceline.frontend.reply.reader import BLANKS, NOTHING, Reader, Step

Write = Callable[[str], object]

MAX_DEPTH = 100
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
BARE_KEY = re.compile(r'[^:{}<"]{0,256}')
_SCALAR = re.compile(r"[\w.+-]{0,512}")


class Malformed(ValueError):
    pass


def dumped(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def escaping(write: Write) -> Write:
    return lambda text: text and write(dumped(text)[1:-1])


class JsonReader:
    """Its methods raise ValueError where the text goes wrong, and leave that part unread."""

    def __init__(self, reader: Reader, write: Write, quote: str = "") -> None:
        self._reader, self._write, self._quote = reader, write, quote

    def value(self, depth: int = 0) -> Step[None]:
        reader = self._reader
        yield from reader.skip(BLANKS)
        if depth > MAX_DEPTH:
            raise Malformed
        if (yield from reader.take("{")):
            yield from self._items("{", "}", depth)
        elif (yield from reader.take("[")):
            yield from self._items("[", "]", depth)
        elif not (yield from self._string()):
            word = yield from reader.span(_SCALAR)
            self._write(dumped(pydantic_core.from_json(PYTHON_WORDS.get(word, word))))
            reader.advance(len(word))

    def _items(self, opener: str, closer: str, depth: int) -> Step[None]:
        self._write(opener)
        first = True
        while True:
            yield from self._reader.skip(BLANKS)
            if (yield from self._reader.take(closer)):
                break
            if not first:
                yield from expect(self._reader, ",")
                self._write(", ")
            if opener == "{":
                yield from self._key()
            yield from self.value(depth + 1)
            first = False
        self._write(closer)

    def _key(self) -> Step[None]:
        reader = self._reader
        yield from reader.skip(BLANKS)
        if not (yield from self._string()):
            key = (yield from reader.span(BARE_KEY)) if self._quote else ""
            if not key or (yield from reader.peek(1, len(key))) != ":":
                raise Malformed
            self._write(dumped(reader.advance(len(key)).strip()))
        yield from expect(reader, ":")
        self._write(": ")

    def _string(self) -> Step[bool]:
        reader, write = self._reader, escaping(self._write)
        for quote in filter(None, ('"', self._quote)):
            if (yield from reader.take(quote)):
                self._write('"')
                stops = (quote,) if quote == self._quote else (quote, "\\")
                while (yield from reader.until(stops, NOTHING, write)) == "\\":
                    write((yield from self._escape()))
                yield from expect(reader, quote)
                self._write('"')
                return True
        return False

    def _escape(self) -> Step[str]:
        length = 6 if (yield from self._reader.peek(2)) == "\\u" else 2
        if re.match(r"\\u[dD][89abAB]", (yield from self._reader.peek(length))):
            length = 12  # A surrogate pair.
        text: str = pydantic_core.from_json(f'"{(yield from self._reader.peek(length))}"')
        self._reader.advance(length)
        return text


def expect(reader: Reader, *forms: str) -> Step[str]:
    """Consumes one of `forms`, and returns the word in its slot."""
    if not (found := (yield from reader.take(*forms))):
        raise Malformed
    return found.word

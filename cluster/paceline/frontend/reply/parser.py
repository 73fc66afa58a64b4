"""Splitting a reply into reasoning, content and tool calls, the same however it is cut."""

from functools import partial
from typing import Literal, NamedTuple

from paceline.frontend.reply.calls import CallReader
from paceline.frontend.reply.reader import BLANKS, NEWLINES, Reader, Step
from paceline.frontend.reply.syntax import CallSyntax, Reading

Kind = Literal["content", "reasoning", "call", "arguments"]


class Part(NamedTuple):
    kind: Kind
    text: str
    """Of a call, its name. The arguments that follow are its own."""


class ReplyParser:
    def __init__(self, reading: Reading) -> None:
        self.reasoning, self.done = reading.reasoning == "open", False
        self.calls = self.broken_calls = 0
        self._reading, self._reader = reading, Reader()
        self._parts: list[Part] = []
        self._steps = self._reply()
        syntaxes, thinking = reading.syntaxes, reading.thinking
        heads = [each.opening or head for each in syntaxes for head in each.heads]
        loose = [head for each in syntaxes for head in each.loose_heads if head]
        self._after_content = (*thinking.marks, *dict.fromkeys(heads), *loose)
        # Models sometimes go straight from their reasoning to a call.
        self._after_reasoning = (thinking.closer, *(() if reading.calls.alone else heads))

    def feed(self, text: str) -> list[Part]:
        self._reader.feed(text)
        next(self._steps, None)
        parts, self._parts = self._parts, []
        return parts

    def finish(self) -> list[Part]:
        self._reader.ended = True
        return self.feed("")

    def _write(self, kind: Kind, text: str) -> None:
        if text:
            self._parts.append(Part(kind, text))

    def _reply(self) -> Step[None]:
        reader, thinking = self._reader, self._reading.thinking
        may_think = self._reading.reasoning == "maybe"
        while not self.done and (yield from reader.peek(1)):
            if self.reasoning or (may_think and (yield from reader.take(thinking.opener))):
                may_think = False
                yield from self._thought()
            elif mark := (yield from self._mark()):
                may_think = mark == thinking.turn
            else:
                may_think = False
                if not (yield from self._calls()):
                    yield from self._content()

    def _mark(self) -> Step[str]:
        for mark in self._reading.thinking.marks:
            if (yield from self._reader.take(mark)):
                return mark
        return ""

    def _thought(self) -> Step[None]:
        self.reasoning = True
        yield from self._reader.skip(NEWLINES)
        ends, write = self._after_reasoning, partial(self._write, "reasoning")
        while self.reasoning and (yield from self._reader.peek(1)):
            end = yield from self._reader.until(ends, NEWLINES, write)
            if end == self._reading.thinking.closer:
                self.reasoning = False
                yield from self._reader.take(end)
                yield from self._reader.skip(NEWLINES)
            elif not (end and (yield from self._calls())):
                write(self._reader.advance(1))

    def _content(self) -> Step[None]:
        """Up to the next mark or possible call. Its first character is known to begin neither."""
        write = partial(self._write, "content")
        while (yield from self._reader.peek(1)):
            write(self._reader.advance(1))
            if (yield from self._reader.until(self._after_content, BLANKS, write)):
                break

    def _calls(self) -> Step[bool]:
        """Whether any came next."""
        reader = self._reader
        for syntax in self._reading.syntaxes:
            if (yield from self._call(syntax, syntax.opening)):
                while not self.done and (yield from self._call(syntax, syntax.between)):
                    pass
                if not self.done:
                    if not (yield from reader.take(syntax.closing or syntax.between)):
                        reader.drop_stump()
                    yield from reader.skip(BLANKS)
                return True
        return False

    def _call(self, syntax: CallSyntax, before: str) -> Step[bool]:
        write = partial(self._write, "arguments")
        call = CallReader(self._reader, syntax, self._reading.tools, self._open, write)
        if not (yield from call.read(before)):
            return False
        self.broken_calls += not call.whole
        self.done = self._reading.one_call
        return True

    def _open(self, name: str) -> None:
        self.reasoning = False
        self.calls += 1
        self._write("call", name)

"""Splitting a reply into reasoning, content and tool calls, the same however it is cut."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from paceline.frontend.reply.syntax import (
    CALL,
    END_CALL,
    END_THINK,
    THINK,
    Call,
    Reading,
    read_call,
)

_BARE_OPENINGS = ('{"name"', '{"type"')


class Text(NamedTuple):
    kind: Literal["content", "reasoning"]
    text: str


Part = Text | Call
_Step = Iterator[Part]


class ReplyParser:
    """Each state takes what it can of the unread text, and either moves on or waits for more.

    A call is given out whole, once it has closed and parsed. One that never does is content.
    """

    def __init__(self, reading: Reading) -> None:
        self.calls = 0
        self._reading, self._unread = reading, ""
        self._gap, self._strip, self._searched = "", "", 0
        self._body = self._bare_start if reading.bare_calls and reading.tools else self._content
        self._state: Callable[[], _Step] = self._body
        if reading.reasoning == "maybe":
            self._state = self._start
        elif reading.reasoning == "open":
            self._state, self._strip = self._reasoning, "\n"

    @property
    def reasoning(self) -> bool:
        return self._state == self._reasoning

    @property
    def done(self) -> bool:
        return self._reading.one_call and self.calls > 0

    def feed(self, text: str) -> list[Part]:
        self._unread += text
        parts: list[Part] = []
        before = None
        while self._state != before and not self.done:
            if self._strip:
                self._unread = self._unread.lstrip(self._strip)
                if not self._unread:
                    break
                self._strip = ""
            before = self._state
            parts += before()
        return [part for part in parts if isinstance(part, Call) or part.text]

    def finish(self) -> list[Part]:
        rest = self._gap + self._unread
        if self.done or not rest:
            return []
        return [Text("reasoning" if self.reasoning else "content", rest)]

    def _start(self) -> _Step:
        text = self._unread.lstrip()
        if text.startswith(THINK):
            self._state, self._unread, self._strip = self._reasoning, text[len(THINK) :], "\n"
        elif not THINK.startswith(text):
            self._state = self._body
        yield from ()

    def _reasoning(self) -> _Step:
        """Models sometimes go straight to a call."""
        tagged = self._reading.tools and not self._reading.bare_calls
        text, closed = self._take_until((END_THINK, CALL) if tagged else (END_THINK,), "\n")
        yield Text("reasoning", text)
        if closed:
            self._unread, self._gap = self._unread.removeprefix(END_THINK), ""
            self._state, self._strip = self._body, "\n"

    def _content(self) -> _Step:
        if self._reading.bare_calls or not self._reading.tools:
            text, self._unread = self._unread, ""
        else:
            text, opened = self._take_until((CALL,), " \n")
            if opened:
                self._state, self._searched = self._call, 0
        yield Text("content", text)

    def _bare_start(self) -> _Step:
        squeezed = "".join(self._unread.split())
        if squeezed.startswith(_BARE_OPENINGS):
            self._state, self._searched = self._call, 0
        elif not any(opening.startswith(squeezed) for opening in _BARE_OPENINGS):
            self._state = self._content
        yield from ()

    def _call(self) -> _Step:
        """An argument may itself hold the closing text, so each one is tried in turn."""
        bare, tools = self._reading.bare_calls, self._reading.tools
        closing = "}" if bare else END_CALL
        while (at := self._unread.find(closing, self._searched)) >= 0:
            self._searched = end = at + len(closing)
            call = read_call(self._unread[:end] if bare else self._unread[len(CALL) : at], tools)
            start = 0 if call or bare else self._unread.rfind(CALL, 0, at)
            if start:  # What came before was malformed, or only spoke of the tag.
                call = read_call(self._unread[start + len(CALL) : at], tools)
            if call and (call.name in tools or not (bare or start)):
                if start:
                    yield Text("content", self._gap + self._unread[:start].rstrip(" \n"))
                self.calls += 1
                self._unread, self._gap = self._unread[end:], ""
                self._state, self._strip = self._body, " \n;" if bare else " \n"
                yield call
                return

    def _take_until(self, tags: tuple[str, ...], blanks: str) -> tuple[str, bool]:
        """The text that is surely neither a tag nor the blanks before it, and whether one came."""
        text = self._gap + self._unread
        at = min((text.index(tag) for tag in tags if tag in text), default=-1)
        if not (found := at >= 0):
            ends = range(max(0, len(text) - max(map(len, tags))), len(text) + 1)
            at = next(end for end in ends if any(tag.startswith(text[end:]) for tag in tags))
        sure = text[:at].rstrip(blanks)
        self._gap, self._unread = text[len(sure) : at], text[at:]
        return sure, found

"""Reading text that is still being written."""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import NamedTuple, TypeVar

T = TypeVar("T")
Step = Generator[None, None, T]
"""Yields when it needs more text. So its result never depends on how the text was cut."""

# Each has a limit, which bounds the text that is held back and read again.
BLANKS, NEWLINES, NEWLINE, NOTHING = map(re.compile, (r"\s{0,64}", r"\n{0,64}", r"\n?", ""))
_WORD = re.compile(r"[\w.:/-]{0,128}")
SLOTS = {"{name}": _WORD, "{id}": _WORD, "{key}": re.compile(r"[^<>\n]{0,256}")}


class Found(NamedTuple):
    length: int
    word: str
    """What stood for the form's first slot."""


class Reader:
    def __init__(self) -> None:
        self.ended = False
        self.ran_out = False
        """Whether the text ended in the middle of something that was looked for."""
        self._text, self._at = "", 0
        self._since_mark: list[str] | None = None

    def feed(self, text: str) -> None:
        self._text, self._at = self._text[self._at :] + text, 0

    def advance(self, count: int) -> str:
        text = self._ahead(count, 0)
        self._at += len(text)
        if self._since_mark is not None:
            self._since_mark.append(text)
        return text

    def mark(self) -> None:
        self._since_mark = []

    def unmark(self) -> None:
        self._since_mark = None

    def rewind(self) -> None:
        if read := "".join(self._since_mark or ()):
            if len(read) <= self._at:
                self._at -= len(read)
            else:
                self._text, self._at = read + self._text[self._at :], 0
        self._since_mark, self.ran_out = None, False

    def drop_stump(self) -> None:
        """The start of a tag or a number, which the end of the text cut off."""
        if self.ran_out:
            self._at = len(self._text)

    def peek(self, count: int, ahead: int = 0) -> Step[str]:
        while self._at + ahead + count > len(self._text) and not self._runs_out():
            yield
        return self._ahead(count, ahead)

    def span(self, pattern: re.Pattern[str], ahead: int = 0) -> Step[str]:
        """The longest run of `pattern`, which must also match nothing."""
        while True:
            found = pattern.match(self._text, self._at + ahead)
            assert found
            if pattern is NOTHING or found.end() < len(self._text) or self._runs_out():
                return found[0]
            yield

    def skip(self, pattern: re.Pattern[str] = BLANKS) -> Step[None]:
        while self.advance(len((yield from self.span(pattern)))):
            pass

    def find(self, form: str, lead: re.Pattern[str] = BLANKS) -> Step[Found | None]:
        """Whether `form` comes next, after any `lead`. Nothing is consumed."""
        ahead, word = 0, ""
        for piece in _pieces(form):
            ahead += len((yield from self.span(lead, ahead)))
            if slot := SLOTS.get(piece):
                if not (piece := (yield from self.span(slot, ahead))):
                    return None
                word = word or piece
            else:
                while (seen := self._ahead(len(piece), ahead)) != piece:
                    if not piece.startswith(seen) or self._runs_out():
                        return None
                    yield
            ahead, lead = ahead + len(piece), BLANKS
        return Found(ahead, word)

    def take(self, *forms: str, lead: re.Pattern[str] = BLANKS) -> Step[Found | None]:
        """Consumes the first of `forms` that comes next."""
        for form in forms:
            if found := (yield from self.find(form, lead)):
                self.advance(found.length)
                return found
        return None

    def until(
        self, forms: tuple[str, ...], lead: re.Pattern[str], write: Callable[[str], object]
    ) -> Step[str | None]:
        """Writes the text before the next of `forms` and its `lead`, and returns that form.

        If the text ends first, whatever might have begun one is left unread.
        """
        starts = _starts(forms, lead)
        while True:
            start = starts.search(self._text, self._at) if forms else None
            write(self.advance((start.start() if start else len(self._text)) - self._at))
            self.ran_out = False
            if not (yield from self.peek(1)):
                return None
            if start and start[0]:
                for form in forms:
                    if (yield from self.find(form, lead)):
                        return form
                if self.ran_out:
                    return None
                write(self.advance(1))

    def _ahead(self, count: int, ahead: int) -> str:
        return self._text[self._at + ahead : self._at + ahead + count]

    def _runs_out(self) -> bool:
        self.ran_out = self.ended
        return self.ended


@cache
def _pieces(form: str) -> list[str]:
    return re.sub("|".join(map(re.escape, SLOTS)), r" \g<0> ", form).split()


@cache
def _starts(forms: tuple[str, ...], lead: re.Pattern[str]) -> re.Pattern[str]:
    firsts = (re.escape(form.strip()[0]) for form in forms)
    return re.compile(f"{lead.pattern}(?:{'|'.join(firsts)}|\\Z)")

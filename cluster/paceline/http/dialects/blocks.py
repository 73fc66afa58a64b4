"""For dialects whose reply is a list of blocks, each streamed as a start, some text and an end."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

from paceline.frontend.reply.answer import Answer
from paceline.frontend.reply.completion import Delta
from paceline.frontend.reply.syntax import Call
from paceline.frontend.request.fields import Json
from paceline.http.dialects import Reply


@dataclass
class Block:
    index: int
    kind: Literal["content", "reasoning", "call"]
    name: str = ""
    text: str = ""
    """Of a call, its arguments."""

    @property
    def broken(self) -> bool:
        """Whether it is a call whose arguments have not ended."""
        return self.kind == "call" and not Call(self.name, self.text).whole


class BlockReply(Reply):
    named_events = True

    def __init__(self, answer: Answer) -> None:
        super().__init__(answer)
        self.blocks: list[Block] = []
        self._begun = False

    def whole(self, choices: Sequence[Delta]) -> Json:
        for _ in self.events(choices[0]):
            pass
        return self._message(choices[0])

    def events(self, delta: Delta) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            yield from self._begin()
        for kind, parts in groupby(delta.parts, lambda part: part.kind):
            text = "".join(part.text for part in parts)
            if kind == "call":
                yield from self._next(Block(len(self.blocks), "call", text))
                continue
            if kind != "arguments" and not (self.blocks and self.blocks[-1].kind == kind):
                yield from self._next(Block(len(self.blocks), kind))
            self.blocks[-1].text += text
            yield from self._add(self.blocks[-1], text)
        if delta.finish_reason:
            yield from self._close_last()
            yield from self._end(delta)

    def _next(self, block: Block) -> Iterator[Json]:
        yield from self._close_last()
        self.blocks.append(block)
        yield from self._open(block)

    def _close_last(self) -> Iterator[Json]:
        for block in self.blocks[-1:]:
            yield from self._close(block)

    @abstractmethod
    def _message(self, last: Delta | None) -> Json:
        """The whole reply so far."""

    @abstractmethod
    def _begin(self) -> Iterator[Json]: ...

    @abstractmethod
    def _open(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _add(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _close(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _end(self, last: Delta) -> Iterator[Json]: ...

"""What a chat template does, learnt by rendering it."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, get_args

from paceline.frontend.prompt.repairs import with_arguments
from paceline.frontend.reply.syntax import CALL_SYNTAXES, HERMES, TAG, THINKINGS, CallSyntax
from paceline.frontend.reply.values import dumped
from paceline.frontend.request.chat import Effort
from paceline.frontend.request.fields import Json
from paceline_workers.errors import PacelineError

Render = Callable[[list[Json], bool, Json], str]
"""Of the messages, whether a reply is to follow, and the template's other variables."""

_MARK = re.compile(r"PROBE\d+END")
_NAME, _KEY, _VALUE, _ID = "PROBE1END", "query", "PROBE0END", "a1b2c3d4e"
_SCHEMA = {"type": "object", "properties": {_KEY: {"type": "string", "description": "Any."}}}
_TOOL = {
    "type": "function",
    "function": {"name": _NAME, "description": _NAME, "parameters": _SCHEMA},
}
_QUESTION = {"role": "user", "content": "Hi"}


class _Spelling(NamedTuple):
    """How a template wants a message that calls."""

    encodes: bool = False
    """Whether arguments are JSON text."""
    blank: str | None = ""
    """The content, if it says nothing."""

    def spell(self, message: Json) -> Json:
        if "tool_calls" not in message:
            return message
        if self.encodes:
            message = with_arguments(message, lambda a: a if isinstance(a, str) else dumped(a))
        return message | {"content": message["content"] or self.blank}


class Template:
    def __init__(self, source: str, render: Render) -> None:
        self._render = render
        shown = (t for t in THINKINGS if _tags_in(t.closer + t.turn) <= _tags_in(source))
        self.thinking = next(shown, None)
        found = min(self._probe_calls(), key=lambda each: each[0], default=None)
        _, self.calls, self.spelling = found or (0, _described(source), _Spelling())
        """`calls` is None if the template has no syntax that we know."""
        self._lists_tools = _NAME in self._try([_QUESTION], True, {"tools": [_TOOL]})

    @property
    def tags(self) -> set[str]:
        """Those of reasoning and calls, unless the same tags also part messages."""
        calls, thinking = self.calls or HERMES, self.thinking or THINKINGS[-1]
        forms = () if thinking.turn else (thinking.opener, thinking.closer, *calls.forms)
        return _tags_in(" ".join(forms))

    def takes(self, tools: list[Json], variables: Json) -> bool:
        """Whether it shows tools, and can render these."""
        return self._lists_tools and bool(
            self._try([_QUESTION], True, variables | {"tools": tools})
        )

    def nearest_effort(self, asked: Effort, variables: Json) -> str:
        """Some refuse all but their own few levels. Of two that are as near, the higher wins."""
        levels = get_args(Effort)
        others = sorted(levels[:0:-1], key=lambda e: abs(levels.index(e) - levels.index(asked)))
        for effort in (asked, *others):
            if self._try([_QUESTION], True, variables | {"reasoning_effort": effort}):
                return effort
        return asked

    def outline(
        self, messages: list[Json], reply: bool, variables: Json
    ) -> tuple[list[Json], Callable[[list[Json]], bool]]:
        """The messages with a short mark for each text, and a test of whether all are rendered.

        None may move ahead of the user's first, or each turn would change the prompt's start.
        """
        numbers = itertools.count(2)
        marks = [_NAME] if "tools" in variables else []
        variables = variables | {"tools": [_TOOL]} if marks else variables

        def mark() -> str:
            marks.append(text := f"PROBE{next(numbers)}END")
            return text

        def marked(message: Json) -> Json:
            continued = message is messages[-1] and not reply
            if message["content"].strip() or continued:
                message = message | {"content": mark()}
            return with_arguments(
                message, lambda a: mark() if isinstance(a, str) else {_KEY: mark()}
            )

        outline = list(map(marked, messages))
        asked = (m["content"] for m in outline if m["role"] == "user" and m["content"].strip())
        first = next(asked, None)

        def from_first(found: list[str]) -> set[str]:
            return set(itertools.dropwhile(lambda each: each != first, found))

        def keeps(outline: list[Json]) -> bool:
            text = self._try(list(map(self.spelling.spell, outline)), reply, variables)
            found = _MARK.findall(text)
            return bool(text) and {*marks} <= {*found} and from_first(marks) <= from_first(found)

        return outline, keeps

    def reasoning_after(self, prompt: str, begun: str) -> Literal["no", "maybe", "open"]:
        """`begun` is the start of the reply, if the prompt ends with one."""
        if not self.thinking:
            return "no"
        end, opener, closer = prompt.rstrip(), self.thinking.opener.rstrip(), self.thinking.closer
        if end.endswith(opener) or begun.rfind(opener) > begun.rfind(closer):
            return "open"
        return "no" if begun or end.endswith(closer) else "maybe"

    def _try(self, messages: list[Json], reply: bool, variables: Json) -> str:
        try:
            return self._render(messages, reply, variables)
        except PacelineError:
            return ""

    def _probe_calls(self) -> Iterator[tuple[int, CallSyntax, _Spelling]]:
        """Each syntax that a past call comes out in, after the length of that prompt."""
        function = {"name": _NAME, "arguments": {_KEY: _VALUE}}
        call = {"id": _ID, "type": "function", "function": function}
        calling = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "tool_call_id": _ID, "content": "Done"}
        for spelling in itertools.starmap(_Spelling, itertools.product((False, True), ("", None))):
            text = self._try([_QUESTION, spelling.spell(calling), result], True, {"tools": [_TOOL]})
            squeezed = "".join(text.split())
            for syntax in CALL_SYNTAXES.values():
                if any(start in squeezed for start in _starts_of_probe(syntax)):
                    yield len(squeezed), syntax, spelling


def _tags_in(source: str) -> set[str]:
    return set(TAG.findall(source))


def _starts_of_probe(syntax: CallSyntax) -> Iterator[str]:
    """Without blanks, and up to its value."""
    if syntax.pairs:
        arguments = syntax.pairs.key.format(key=_KEY) + _VALUE
    else:
        arguments = f"{{{_KEY}:{syntax.quote}{_VALUE}" if syntax.quote else dumped({_KEY: _VALUE})
    name = dumped(_NAME) if syntax.envelope else _NAME
    for head in syntax.heads or syntax.loose_heads:
        text = syntax.written(name, arguments, head, _ID)
        yield "".join(text.partition(_VALUE)[0].split()) + _VALUE


def _described(source: str) -> CallSyntax | None:
    """Some templates tell the model how to call, but write no past calls in that way."""
    if HERMES.head.strip() in source:
        return HERMES
    return CALL_SYNTAXES["llama"] if "ipython" in source and "parameters" in source else None

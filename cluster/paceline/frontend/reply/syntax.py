"""How each family of models writes its reasoning and its tool calls.

The parser and the grammars are both made from these forms. A form is literal text, but its blanks
are optional, and `{name}`, `{key}` and `{id}` stand for words.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import pydantic_core

from paceline.frontend.request.chat import Function

TAG = re.compile(r"(<[^<>\s=]+>|\[[A-Z_/]+\])")
"""What a tokenizer may have one special token for."""


@dataclass(frozen=True)
class Pairs:
    """Arguments in tags of their own. Strings are written raw, and all else as JSON."""

    key: str
    after_value: str
    end: str


@dataclass(frozen=True)
class CallSyntax:
    """Calls are `opening`, then a head, the arguments and `tail` for each, then `closing`."""

    heads: tuple[str, ...]
    tail: str = ""
    opening: str = ""
    between: str = ""
    closing: str = ""
    loose_heads: tuple[str, ...] = ()
    """Ordinary text may look like these, so they count only with the name of a tool."""
    envelope: str = ""
    """If the name and the arguments are in one JSON object, the key of the arguments."""
    has_id: bool = False
    """Whether that object ends with an id."""
    pairs: Pairs | None = None
    quote: str = ""
    """What encloses raw strings, in a JSON whose keys are bare and sorted."""
    alone: bool = False
    """Whether a reply either calls or talks."""

    @property
    def head(self) -> str:
        return (self.heads + self.loose_heads)[0]

    @property
    def tag(self) -> str:
        """The first, if there is any."""
        return "".join(TAG.findall(self.opening + self.head)[:1])

    @property
    def call_after_value(self) -> str:
        """In a raw value, this shows that the model forgot to close it."""
        return f"{self.pairs.end} {self.tail} {self.tag}" if self.pairs else ""

    @property
    def forms(self) -> tuple[str, ...]:
        pairs = vars(self.pairs).values() if self.pairs else ()
        return (self.opening, *self.heads, *pairs, self.quote, self.tail, self.closing)

    def written(self, name: str, arguments: str, head: str = "", call_id: str = "call00001") -> str:
        """One call, from the texts of its parts."""
        if self.envelope:
            arguments = f'{{"name": {name}, "{self.envelope}": {arguments}}}'
        head = (head or self.head).format(name=name, id=call_id)
        return self.opening + head + arguments + self.tail + self.closing


HERMES = CallSyntax(("<tool_call>\n",), "\n</tool_call>", between="\n", envelope="arguments")
_DEEPSEEK = CallSyntax(
    ("<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>",),
    "<｜tool▁call▁end｜>",
    opening="<｜tool▁calls▁begin｜>",
    closing="<｜tool▁calls▁end｜>",
)
_TO, _COMMENTARY = " to=functions.{name}", "<|channel|>commentary"
CALL_SYNTAXES = {
    "hermes": HERMES,
    "qwen3-coder": CallSyntax(
        ("<tool_call>\n<function={name}>\n",),
        "\n</tool_call>",
        between="\n",
        loose_heads=("<function={name}>\n",),
        pairs=Pairs("<parameter={key}>\n", "\n</parameter>\n", "</function>"),
    ),
    "glm": CallSyntax(
        ("<tool_call>{name}\n",),
        between="\n",
        pairs=Pairs("<arg_key>{key}</arg_key>\n<arg_value>", "</arg_value>\n", "</tool_call>"),
    ),
    "mistral": CallSyntax(("[TOOL_CALLS]{name}[ARGS]",)),
    "mistral-small": CallSyntax(("[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]",)),
    "mistral-nemo": CallSyntax(
        ("",),
        opening="[TOOL_CALLS] [",
        between=", ",
        closing="]",
        envelope="arguments",
        has_id=True,
    ),
    "deepseek-v3.1": _DEEPSEEK,
    "deepseek-r1": replace(
        _DEEPSEEK,
        heads=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n",),
        tail="\n```" + _DEEPSEEK.tail,
        between="\n",
    ),
    "gemma": CallSyntax(("<|tool_call>call:{name}",), "<tool_call|>", quote='<|"|>'),
    "harmony": CallSyntax(
        tuple(
            f"{address}{kind}<|message|>"
            for channel in (_COMMENTARY, "<|channel|>analysis")
            for address in (channel + _TO, _TO + channel)
            for kind in (" <|constrain|>json", " json", "")
        ),
        "<|call|>",
        between="<|start|>assistant",
        alone=True,
    ),
    "llama": CallSyntax((), between="; ", loose_heads=("",), envelope="parameters", alone=True),
}


@dataclass(frozen=True)
class Thinking:
    opener: str
    closer: str
    turn: str = ""
    """What follows `closer`, if reasoning is a message of its own."""
    answer: str = ""
    """The header of the message that then answers."""
    others: tuple[str, ...] = ()
    """Whatever else stands between the messages that are content."""

    @property
    def marks(self) -> tuple[str, ...]:
        """What is dropped from the content."""
        return (self.turn, self.answer, self.closer, *self.others) if self.turn else ()


THINKINGS = (
    Thinking(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        "<|start|>assistant",
        "<|channel|>final<|message|>",
        (
            f"{_COMMENTARY}<|message|>",
            "<|channel|>final <|constrain|>json<|message|>",
            "<|return|>",
        ),
    ),
    Thinking("<|channel>thought\n", "<channel|>"),
    Thinking("[THINK]", "[/THINK]"),
    Thinking("<think>", "</think>"),
)


class Call(NamedTuple):
    name: str
    arguments: str
    """A JSON object. If the call was cut off or went wrong, it is only the start of one."""

    @property
    def whole(self) -> bool:
        try:
            return isinstance(pydantic_core.from_json(self.arguments), dict)
        except ValueError:
            return False


@dataclass(frozen=True)
class Reading:
    """What to look for in one reply."""

    reasoning: Literal["no", "maybe", "open"]
    tools: Mapping[str, Function]
    calls: CallSyntax = HERMES
    thinking: Thinking = THINKINGS[-1]
    one_call: bool = False

    @cached_property
    def syntaxes(self) -> list[CallSyntax]:
        """Its own, and those that start with the same tag, since models mix them up."""
        others = (each for each in CALL_SYNTAXES.values() if each != self.calls)
        kin = [each for each in others if each.tag == self.calls.tag]
        return [self.calls, *kin] if self.tools else []

    @cached_property
    def tags(self) -> set[str]:
        """The parser must see these, even if they are special tokens."""
        forms = [*self.thinking.marks, *(form for each in self.syntaxes for form in each.forms)]
        if self.reasoning != "no":
            forms += self.thinking.opener, self.thinking.closer
        return set(TAG.findall(" ".join(forms)))

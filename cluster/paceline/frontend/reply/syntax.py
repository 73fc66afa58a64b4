"""How each family of models writes its reasoning and its tool calls."""

import contextlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import pydantic_core

from paceline.frontend.request.chat import Function
from paceline.frontend.request.fields import Json

THINK, END_THINK, CALL, END_CALL = TAGS = "<think>", "</think>", "<tool_call>", "</tool_call>"

_QWEN_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_QWEN_ARGUMENT = re.compile(
    r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|\Z))", re.DOTALL
)
_LAGUNA_FUNCTION = re.compile(r"([\w.:/-]+)\s*(<arg_key>.*</arg_value>|)", re.DOTALL)
_LAGUNA_ARGUMENT = re.compile(
    r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>(?=\s*(?:<arg_key>|\Z))", re.DOTALL
)
_TWO_CALLS = re.compile(r"</tool_call>\s*<tool_call>")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class Call(NamedTuple):
    name: str
    arguments: str
    """A JSON object."""


@dataclass(frozen=True)
class Reading:
    """What to look for in one reply."""

    reasoning: Literal["no", "maybe", "open"]
    tools: Mapping[str, Function]
    bare_calls: bool = False
    """As in Llama 3: a reply that calls is JSON objects and nothing else."""
    one_call: bool = False


@dataclass(frozen=True)
class Syntax:
    """Read from the chat template, since a fine-tune need not keep its family's."""

    reasons: bool
    calls: Literal["tagged", "bare"] | None
    """None if the template has no syntax that we know."""

    @classmethod
    def of(cls, template: str) -> "Syntax":
        reasons = END_THINK in template
        if CALL in template:
            return cls(reasons, "tagged")
        return cls(reasons, "bare" if "ipython" in template and "parameters" in template else None)

    def reasoning_after(self, prompt: str, begun: str) -> Literal["no", "maybe", "open"]:
        """`begun` is the start of the reply, if the prompt ends with one."""
        end = prompt.rstrip()
        if self.reasons and (end.endswith(THINK) or begun.rfind(THINK) > begun.rfind(END_THINK)):
            return "open"
        return "maybe" if self.reasons and not begun and not end.endswith(END_THINK) else "no"


def read_call(body: str, tools: Mapping[str, Function]) -> Call | None:
    """What stands between the tags, in any of the three forms."""
    body = body.strip()
    with contextlib.suppress(ValueError):
        if body.startswith("{"):
            value = pydantic_core.from_json(body)
            return _call(value.get("name"), value.get("arguments", value.get("parameters", {})))
        if _TWO_CALLS.search(body):  # The first left a value open.
            return None
        for function, argument in (
            (_QWEN_FUNCTION, _QWEN_ARGUMENT),
            (_LAGUNA_FUNCTION, _LAGUNA_ARGUMENT),
        ):
            if (found := function.fullmatch(body)) and not argument.sub("", found[2]).strip():
                schema = (tools[found[1]].parameters if found[1] in tools else None) or {}
                pairs = argument.findall(found[2])
                return _call(found[1], {key: _typed(raw, key, schema) for key, raw in pairs})
    return None


def _call(name: object, arguments: object) -> Call | None:
    if isinstance(arguments, str):
        arguments = pydantic_core.from_json(arguments)
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        return None
    return Call(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))


def _typed(raw: str, key: str, schema: Json) -> Any:
    """Strings are written raw and all else as JSON, so only the schema can tell 7 from "7"."""
    properties = schema.get("properties")
    types = _types(properties.get(key) if isinstance(properties, dict) else None, schema)
    try:
        value = pydantic_core.from_json(_PYTHON_WORDS.get(raw.strip(), raw), allow_inf_nan=False)
    except ValueError:
        return raw
    return raw if "string" in types and not types & _types_of(value) - {"string"} else value


def _types(schema: Any, root: Json) -> set[str]:
    types: set[str] = set()
    pending, followed = [schema], set()
    while pending:
        if not isinstance(node := pending.pop(), dict):
            continue
        types.update(map(str, _listed(node.get("type"))))
        for value in _listed(node.get("enum")) + _listed(node.get("const")):
            types |= _types_of(value)
        pending += (
            each for name in ("anyOf", "oneOf", "allOf") for each in _listed(node.get(name))
        )
        if isinstance(reference := node.get("$ref"), str) and reference not in followed:
            followed.add(reference)
            target: Any = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            pending.append(target)
    return types


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _types_of(value: object) -> set[str]:
    names = {bool: "boolean", int: "integer number", float: "number", str: "string"}
    return set((names | {list: "array", dict: "object"}).get(type(value), "null").split())

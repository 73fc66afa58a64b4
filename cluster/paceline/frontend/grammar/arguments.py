"""A tool's schema as a grammar, for the syntaxes that write strings raw."""

import json
import re
from collections.abc import Callable
from typing import Any

from llguidance import regex_to_lark

from paceline.frontend.grammar.lark import ANY_TEXT, Lark, either, json_part, literal
from paceline.frontend.reply.calls import typed
from paceline.frontend.reply.reader import SLOTS
from paceline.frontend.reply.schema_types import allowed_types
from paceline.frontend.reply.syntax import CallSyntax, Pairs
from paceline.frontend.reply.values import BARE_KEY, dumped
from paceline.frontend.request.fields import Json

MAX_VALUES, MAX_DEPTH = 256, 8
MAX_MIN_LENGTH = 16
"""From about 64, llguidance runs out of room to keep a closer out of such a string."""
_LONG = 2**20
_DEFINITIONS = ("$defs", "definitions")
_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_OBJECT = {"type", "properties", "required", "additionalProperties"}
_PYTHON = {"boolean": ("True", "False"), "null": ("None",)}


class NeedsJson(Exception):
    """Only a JSON grammar can enforce this part of a schema."""


class RawArguments:
    """For one tool. It may allow less than the schema does, but if it is strict, never more."""

    def __init__(self, lark: Lark, syntax: CallSyntax, schema: Json, strict: bool) -> None:
        self._lark, self._syntax, self._schema, self._strict = lark, syntax, schema, strict
        self._values = 0

    def grammar(self) -> str:
        """Raises NeedsJson."""
        schema = self._plain(self._schema)
        if not (pairs := self._syntax.pairs):
            return self._object(schema, 0)
        if schema in ({"type": "object"}, {"type": "object", "additionalProperties": True}):
            listed = f"{self._pair(pairs, {})}*"
        else:
            items = self._members(schema, SLOTS["{key}"], lambda k, v: self._pair(pairs, v, key=k))
            listed = " ".join(item if needed else f"{item}?" for item, needed in items)
        return f"{listed} {self._lark.form(pairs.end)}"

    def _pair(self, pairs: Pairs, schema: Any, **key: str) -> str:
        """A line break beside a value is not part of it, so it must be there."""
        before = self._lark.form(pairs.key.rstrip(), **key) + ' "\\n"' * pairs.key.endswith("\n")
        closer = pairs.after_value.rstrip()
        values = []
        for each in self._choices(schema, 0):
            if "const" in each:
                raw = value if isinstance(value := each["const"], str) else dumped(value)
                if typed(raw, allowed_types(schema, self._schema)) != dumped(value):
                    raise NeedsJson
                values.append(self._ended(literal(raw), closer))
            elif each.get("type", "string") == "string":
                values.append(self._string(each, closer))
            else:
                words = map(literal, _PYTHON.get(each["type"], ()))
                values.append(f"{either([self._json(each), *words])} {self._lark.form(closer)}")
        return self._lark.rule(f'{before} {either(values)} "\\n"?')

    def _quoted(self, schema: Any, depth: int) -> str:
        quote = self._syntax.quote
        try:
            values = []
            for each in self._choices(schema, depth):
                if isinstance(value := each.get("const"), str):
                    values.append(f"{self._lark.tag(quote)} {self._ended(literal(value), quote)}")
                elif "const" in each:
                    values.append(literal(dumped(value)))
                elif each.get("type", "string") == "string":
                    values.append(f"{self._lark.tag(quote)} {self._string(each, quote)}")
                elif each["type"] == "object":
                    values.append(self._object(each, depth))
                elif each["type"] == "array" and each.keys() == {"type", "items"}:
                    item = self._quoted(each["items"], depth + 1)
                    values.append(f'"[" ({item} ("," {item})*)? "]"')
                else:
                    values.append(self._json(each))
            return self._lark.rule(either(values))
        except NeedsJson:  # The parser takes JSON anywhere in this syntax.
            return self._json(schema)

    def _object(self, schema: Json, depth: int) -> str:
        def pair(key: str, value: Any) -> str:
            return self._lark.rule(f"{literal(key + ':')} {self._quoted(value, depth + 1)}")

        items = self._members(schema, BARE_KEY, pair)
        later = [f'"," {item}' if needed else f'("," {item})?' for item, needed in items]
        firsts = []
        for at, (item, needed) in enumerate(items):
            firsts.append(" ".join([item, *later[at + 1 :]]))
            if needed:
                return f'"{{" {either(firsts)} "}}"'
        return f'"{{" {either(firsts) + "?" if firsts else ""} "}}"'

    def _members(
        self, schema: Json, keys: re.Pattern[str], pair: Callable[[str, Any], str]
    ) -> list[tuple[str, bool]]:
        """Each property, and whether it is required."""
        properties, required = schema.get("properties", {}), schema.get("required", [])
        free = "properties" not in schema and schema.get("additionalProperties") is not False
        writable = all(key and key == key.strip() and keys.fullmatch(key) for key in properties)
        if free or not writable or {*required} - properties.keys():
            raise NeedsJson
        self._only(schema, _OBJECT)
        names = sorted(properties, key=str.lower) if self._syntax.quote else properties
        return [(pair(key, properties[key]), key in required) for key in names]

    def _choices(self, schema: Any, depth: int) -> list[Json]:
        """Schemas of one type or one value each, which together allow what this does."""
        self._values += 1
        if self._values > MAX_VALUES or depth > MAX_DEPTH:
            raise NeedsJson
        schema = self._plain(schema)
        if schema.keys() == {"$ref"}:
            return self._choices(self._defined(schema["$ref"]), depth + 1)
        if schema.keys() == {"anyOf"}:
            return [one for each in schema["anyOf"] for one in self._choices(each, depth + 1)]
        if "enum" in schema or "const" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            if not values:
                raise NeedsJson
            self._only(schema, {"type", "const" if "const" in schema else "enum"})
            return [{"const": value} for value in values]
        if isinstance(types := schema.get("type"), list):
            return [schema | {"type": each} for each in types]
        if not types:
            self._only(schema, set())
        return [schema]

    def _only(self, schema: Json, enforced: set[str]) -> None:
        if self._strict and schema.keys() - enforced:
            raise NeedsJson

    def _string(self, schema: Json, closer: str) -> str:
        limits = [ANY_TEXT]
        if {"minLength", "maxLength"} & schema.keys():
            least, most = schema.get("minLength", 0), min(schema.get("maxLength", _LONG), _LONG)
            if least > min(most, MAX_MIN_LENGTH):
                raise NeedsJson
            limits.append(f"/(?s:.{{{least:.0f},{most:.0f}}})/")
        if pattern := _whole_pattern(schema.get("pattern")):
            limits.append(f"/{pattern}/")
        self._only(schema, {"type", "minLength", "maxLength", *(["pattern"] if pattern else [])})
        ends = (closer, *filter(None, [self._syntax.call_after_value]))
        holding = "|".join(r"\s*".join(map(_escaped, end.split())) for end in ends)
        text = " & ".join([*limits, f"~/(?s:.*({holding}).*)/"])
        return self._ended(f"({text})", closer, exact=len(limits) > 1)

    def _ended(self, text: str, closer: str, exact: bool = True) -> str:
        """A closer that is spelt out is in the text's lexeme, since the lexer never goes back."""
        gap = ('"\\n"' if exact else '"\\n"?') * closer.startswith("\n")
        tag = self._lark.tag(closer.strip())
        if tag.startswith("<"):
            return f"{self._lark.rule(f'{text} {gap}', 'TEXT')} {tag}"
        return self._lark.rule(f"{text} {gap} {tag}", options="[lazy]")

    def _json(self, schema: Any) -> str:
        if not isinstance(schema, dict):
            raise NeedsJson
        if '"$ref"' in json.dumps(schema):
            for reference in re.findall(r'"\$ref": "([^"]*)"', json.dumps(self._schema)):
                self._defined(reference)
            schema = {
                key: self._schema[key] for key in _DEFINITIONS if key in self._schema
            } | schema
        return self._lark.part(json_part(schema, lenient=not self._strict))

    def _defined(self, reference: str) -> Any:
        match reference.split("/"):
            case ["#", "$defs" | "definitions" as where, name] if name in self._schema.get(
                where, ()
            ):
                return self._schema[where][name]
        raise NeedsJson

    def _plain(self, schema: Any) -> Json:
        if not isinstance(schema, dict):
            raise NeedsJson
        return {k: v for k, v in schema.items() if k not in _NOTES and k not in _DEFINITIONS}


def _escaped(text: str) -> str:
    return re.sub(r"[|/\[\]]", r"\\\g<0>", text)


def _whole_pattern(pattern: str | None) -> str | None:
    """A schema's pattern is searched for. None if it is not plain where that one is anchored."""
    found = pattern and re.fullmatch(r"(\^?)((?:\\.|\[\^|[^\\^$])*)(\$?)", pattern)
    if not found or ((found[1] or found[3]) and "|" in re.sub(r"\\.|\([^()]*\)", "", found[2])):
        return None
    before, after = ("" if anchor else "(?s:.*)" for anchor in (found[1], found[3]))
    return f"{before}({regex_to_lark(found[2], 'dw')}){after}"

"""Schemas as zod and pydantic write them, in the keywords that llguidance can enforce.

But for `uniqueItems`, a rewritten schema allows nothing that the original forbids. What cannot be
rewritten stays as it is, and llguidance refuses it by name.
"""

import json
import re
from itertools import permutations
from typing import Any

from paceline.frontend.request.fields import Json
from paceline_workers.errors import PacelineError

_HOLD_ONE = {"items", "additionalItems", "additionalProperties"}
_HOLD_A_LIST = {"items", "prefixItems", "anyOf", "allOf", "oneOf"}
_HOLD_A_TABLE = {"properties", "patternProperties", "$defs", "definitions"}
_NOTES = {"title", "description", "examples", "default", "id", "deprecated"}

_NATIVE_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname"}
_NATIVE_FORMATS |= {"ipv4", "ipv6", "uuid", "uri"}
_SIMPLER_FORMATS = {"url": "uri", "multi-host-uri": "uri", "uri-reference": "uri"}
_SIMPLER_FORMATS |= {"ipvanyaddress": "ipv4"}
_UUID = "^[0-9a-f]{8}-[0-9a-f]{4}-%s[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_BASE64 = "^([A-Za-z0-9#]{4})*([A-Za-z0-9#]{2}==|[A-Za-z0-9#]{3}=)?$"
_FORMAT_PATTERNS = {
    "uuid": _UUID % "[1-8]",
    **{f"uuid{version}": _UUID % version for version in range(1, 9)},
    "base64": _BASE64.replace("#", "+/"),
    "base64url": _BASE64.replace("#", "_-"),
    "fraction": "^-?[0-9]+(/[1-9][0-9]*)?$",
}
_LABEL, _WORD = "[A-Za-z0-9]([A-Za-z0-9-]{0,30}[A-Za-z0-9])?", "[A-Za-z0-9_+-]+"
# These libraries' own patterns that look ahead, each with a narrower one that does not.
_WITHOUT_LOOKAHEAD = {
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"
    r"[A-Za-z]{2,}$": rf"^{_WORD}(['.]{_WORD})*@({_LABEL}\.)+[A-Za-z]{{2,}}$",
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?"
    r"(\d+([.,]\d+)?S)?)?)$": "^P",  # Its format, `duration`, says the rest.
    r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$": r"^[+-]?\d+(\.\d+)?$",
}
_LOOKAHEAD = re.compile(r"\^\(\?=((?:\\.|\[(?:\\.|[^\]\\])*\]|[^()\[\\])*)\)")
_LARGEST, _MOST_ORDERED, _MOST_AHEAD = 2**53, 5, 8
MAX_REPEATED_BYTES = 2**20


def enforceable(schema: Json) -> tuple[Json, set[str]]:
    """With the keywords that had to be left out."""
    rewriter = _Rewriter(schema)
    rewritten = rewriter.rewrite(schema)
    return schema if rewritten is False else rewritten, rewriter.skipped


class _Rewriter:
    def __init__(self, root: Json) -> None:
        self._root, self._repeated, self.skipped = root, 0, set[str]()

    def rewrite(self, schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema
        if schema.get("not") == {}:  # Zod's `never` and `undefined`.
            return False
        node = {key: self._inside(key, value) for key, value in schema.items()}
        for step in (_format, _pattern, _bounds, _tagged_union, self._keys, self._unique):
            step(node)
        return node

    def _inside(self, key: str, value: Any) -> Any:
        if key in _HOLD_A_LIST and isinstance(value, list):
            return list(map(self.rewrite, value))
        if key in _HOLD_A_TABLE and isinstance(value, dict):
            return {name: self.rewrite(each) for name, each in value.items()}
        return self.rewrite(value) if key in _HOLD_ONE else value

    def _resolved(self, schema: Any) -> Json:
        """One reference is followed, and notes are left out."""
        if not isinstance(schema, dict):
            return {} if schema is True else {"not": {}}
        own = {key: value for key, value in schema.items() if key not in _NOTES}
        match str(own.get("$ref")).split("/"):
            case ["#", table, name] if len(own) == 1 and isinstance(self._root.get(table), dict):
                if isinstance(found := self._root[table].get(name), dict):
                    return {key: value for key, value in found.items() if key not in _NOTES}
        return own

    def _keys(self, node: Json) -> None:
        """A record's or dict's `propertyNames`, as the properties that it allows."""
        if "propertyNames" not in node:
            return
        keys = self._resolved(node["propertyNames"])
        if keys.get("type") == "string":
            del keys["type"]
        if keys:
            if node.get("properties") or node.get("patternProperties"):
                return
            value = node.get("additionalProperties", True)
            if names := _members(keys):
                self._repeat(names, 1)
                self._repeat(value, len(names) - 1)
                node["properties"] = {name: value for name in names if isinstance(name, str)}
            elif pattern := _key_pattern(keys):
                self._repeat(pattern, 1)
                node["patternProperties"] = {pattern: value}
            else:
                return
            node["additionalProperties"] = False
        del node["propertyNames"]

    def _unique(self, node: Json) -> None:
        """No grammar remembers what it has written, so only a few members can be kept apart."""
        if not node.pop("uniqueItems", False):
            return
        members = _members(self._resolved(node.get("items")))
        if not 0 < len(members) <= _MOST_ORDERED or node.keys() & {"enum", "prefixItems"}:
            self.skipped.add("uniqueItems")
            return
        sizes = range(len(members) + 1)
        node["enum"] = [list(order) for size in sizes for order in permutations(members, size)]
        self._repeat(members, len(node["enum"]))

    def _repeat(self, value: Any, times: int) -> None:
        self._repeated += len(json.dumps(value)) * times
        if self._repeated > MAX_REPEATED_BYTES:
            raise PacelineError(
                f"the schema's records and sets spell out to over {MAX_REPEATED_BYTES} bytes"
            )


def _members(schema: Json) -> list[Any]:
    """Every value that it allows, if it only lists them."""
    if schema == {"type": "boolean"}:
        return [True, False]
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    return listed if isinstance(listed, list) and len(schema.keys() - {"type"}) == 1 else []


def _key_pattern(keys: Json) -> str | None:
    match keys:
        case {"pattern": str(pattern), **others} if others.keys() <= {"format"}:
            return pattern
        case {"format": str(name), **others} if not others:
            return _FORMAT_PATTERNS.get(name)
        case _ if keys.keys() <= {"minLength", "maxLength"}:
            return rf"^[\s\S]{{{keys.get('minLength', 0)},{keys.get('maxLength', '')}}}$"
    return None


def _format(node: Json) -> None:
    """To JSON Schema, a format that it does not know is only a note. Zod adds a pattern too."""
    if not isinstance(name := node.get("format"), str) or name in _NATIVE_FORMATS:
        return
    del node["format"]
    if name in _SIMPLER_FORMATS:
        node["format"] = _SIMPLER_FORMATS[name]
    elif name in _FORMAT_PATTERNS:
        node.setdefault("pattern", _FORMAT_PATTERNS[name])


def _pattern(node: Json) -> None:
    """`^(?=A)B` is both `^A` and `^B`."""
    if not isinstance(pattern := node.get("pattern"), str) or "allOf" in node:
        return
    pattern, ahead = _WITHOUT_LOOKAHEAD.get(pattern, pattern), list[Json]()
    while len(ahead) < _MOST_AHEAD and "|" not in pattern and (found := _LOOKAHEAD.match(pattern)):
        ahead.append({"pattern": f"^(?:{found[1]})"})
        pattern = "^" + pattern[found.end() :]
    node.update({"pattern": pattern} | ({"allOf": ahead} if ahead else {}))


def _bounds(node: Json) -> None:
    """Those of `float32` and `float64` are too wide to spell."""
    for low, high in (("minimum", "maximum"), ("exclusiveMinimum", "exclusiveMaximum")):
        if isinstance(node.get(low), int | float):
            node[low] = max(node[low], -_LARGEST)
        if isinstance(node.get(high), int | float):
            node[high] = min(node[high], _LARGEST)


def _tagged_union(node: Json) -> None:
    """Pydantic needs the tag even if it has a default, and with it no two choices overlap."""
    match node:
        case {"discriminator": {"propertyName": str(tag)}, "oneOf": list(choices)}:
            node["oneOf"] = [{"allOf": [each, {"required": [tag]}]} for each in choices]

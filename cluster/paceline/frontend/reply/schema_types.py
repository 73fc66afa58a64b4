"""The JSON types that a schema allows. Where strings are raw, only they tell 7 from "7"."""

from typing import Any

from paceline.frontend.request.fields import Json


def allowed_types(schema: Any, root: Json) -> set[str]:
    types: set[str] = set()
    pending, followed = [schema], set()
    while pending:
        if not isinstance(node := pending.pop(), dict):
            continue
        types.update(map(str, _listed(node.get("type"))))
        for value in _listed(node.get("enum")) + _listed(node.get("const")):
            types |= types_of(value)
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


def types_of(value: object) -> set[str]:
    names = {bool: "boolean", int: "integer number", float: "number", str: "string"}
    return set((names | {list: "array", dict: "object"}).get(type(value), "null").split())

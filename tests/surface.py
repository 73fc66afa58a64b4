"""Describes what users of a release rely on, and finds where a later tree breaks it.

To pin a release, run this from the root of its installed checkout:

    python -m tests.surface > tests/data/surface/COMMIT.yaml

Signatures, commands and routes are all described as JSON schemas, so one comparison serves.
"""

import dataclasses
import inspect
import math
import pkgutil

import typer
import yaml
from prometheus_client.parser import text_string_to_metric_families
from pydantic import BaseModel, TypeAdapter

import paceline
from paceline.cli import app
from paceline.config import ENGINE_SETTINGS
from tests.cluster.harness import Server
from tests.support import TINY

NAMED_IN_CONFIGS = ("paceline.app:build", "paceline.deployments.scaling:by_load")
UNDOCUMENTED_ROUTES = ("/", "/openapi.json")
FLOORS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
CEILINGS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")


def surface():
    exported = {name: getattr(paceline, name) for name in paceline.__all__}
    exported |= {name: pkgutil.resolve_name(name) for name in NAMED_IN_CONFIGS}
    commands = typer.main.get_command(app).commands
    with Server(model=TINY, drafter="lookup", dtype="float32", max_model_len=64) as server:
        routes, metrics = _routes(server.http), _metrics(server.http)
    return _object(
        python=_object(**{name: _exported(each) for name, each in exported.items()}),
        llm_settings={"enum": list(ENGINE_SETTINGS)},
        commands=_object(**{name: _command(each) for name, each in commands.items()}),
        routes=routes,
        metrics=metrics,
    )


def _object(**properties):
    return {"properties": properties}


def _exported(value):
    if not inspect.isclass(value):
        return signature(value)
    members = {
        name: signature(member) if inspect.isroutine(member) else {}
        for owner in reversed(value.__mro__)
        if owner.__module__.startswith("paceline")
        for name in vars(owner)
        if not name.startswith(("_", "model_")) or name in ("__init__", "__enter__", "__exit__")
        for member in [getattr(value, name)]
    }
    if issubclass(value, BaseModel) or dataclasses.is_dataclass(value):
        schema = TypeAdapter(value).json_schema()
        members["fields"] = _plain(schema, schema, output=not issubclass(value, BaseModel))
    return _object(**members)


def signature(function):
    arguments, positional, required = {}, [], []
    for each in inspect.signature(function).parameters.values():
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            arguments["*" if each.kind == each.VAR_POSITIONAL else "**"] = {}
            continue
        if each.kind != each.KEYWORD_ONLY:
            positional.append(each.name)
        if each.default is each.empty:
            required.append(each.name)
        arguments[each.name] = {} if each.default is each.empty else {"default": repr(each.default)}
    return {"properties": arguments, "positional": positional, "required": required}


def _command(command):
    flags = {flag: _flag(each) for each in command.params for flag in each.opts}
    flags |= {flag: {} for each in command.params for flag in each.secondary_opts}
    return {
        "properties": flags,
        "positional": [each.name for each in command.params if each.param_type_name == "argument"],
        "required": [each.opts[0] for each in command.params if each.required],
    }


def _flag(flag):
    schema = TypeAdapter(flag.type_descriptor.annotation).json_schema()
    if flag.multiple:  # It may still be given once.
        arrays = [each for each in _forms(schema) if "items" in each]
        schema = {"anyOf": [*_forms(schema), *(each["items"] for each in arrays)]}
    facts = {"minimum": flag.min, "maximum": flag.max, "variable": flag.envvar}
    given = {key: value for key, value in facts.items() if value is not None}
    return _plain(schema, schema, output=False) | given | {"default": str(flag.default)}


def _routes(http):
    document = http.get("/openapi.json").json()
    routes = {f"GET {path}": {} for path in UNDOCUMENTED_ROUTES if http.get(path).is_success}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            parts = {
                "request": operation.get("requestBody"),
                "reply": operation["responses"]["200"],
            }
            routes[f"{method.upper()} {path}"] = _object(
                **{
                    name: _plain(content["schema"], document, output=name == "reply")
                    for name, part in parts.items()
                    if part and (content := part["content"].get("application/json"))
                }
            )
    return _object(**routes)


def _metrics(http):
    """A new label would split every series that a dashboard reads, so labels are exact."""
    families = text_string_to_metric_families(http.get("/metrics").text)
    return _object(
        **{
            sample.name: {"type": family.type, "labels": sorted(sample.labels)}
            for family in families
            for sample in family.samples
        }
    )


def _plain(schema, document, output):
    """Without references or prose. An output may gain fields that are always there."""
    schema = dict(schema) if isinstance(schema, dict) else {}
    if reference := schema.pop("$ref", None):
        found = document
        for step in reference.split("/")[1:]:
            found = found[step]
        schema = found | schema
    if "const" in schema:
        schema["enum"] = [schema["const"]]
    kept = ("type", "enum", "pattern", "default", *FLOORS, *CEILINGS, *["required"] * (not output))
    plain = {key: schema[key] for key in kept if key in schema}
    if fields := schema.get("properties"):
        plain["properties"] = {
            name: _plain(each, document, output) for name, each in fields.items()
        }
    for key in ("items", "additionalProperties"):
        if inner := _plain(schema[key], document, output) if key in schema else None:
            plain[key] = inner
    if choices := schema.get("anyOf") or schema.get("oneOf"):
        plain["anyOf"] = [_plain(each, document, output) for each in choices]
    return plain


def breaks(old, new, place=""):
    """Each way in which `new` refuses or changes something that `old` offered."""
    found = []
    now = new.get("default", "nothing")
    if isinstance(now, dict):  # A new field brings its own default.
        added = _fields(new) - _fields(old)
        now = {name: value for name, value in now.items() if name not in added}
    if "default" in old and now != old["default"]:
        found.append(f"{place}: the default was {old['default']} and is {now}")
    for was in _forms(old):
        # A form that no longer fits is reported against the nearest of its type.
        attempts = [
            (each.get("type") != was.get("type"), list(_form_breaks(was, each, place)))
            for each in _forms(new)
        ]
        if all(faults for _, faults in attempts):
            found += min(attempts, key=lambda each: (each[0], len(each[1])))[1]
    return list(dict.fromkeys(found))


def _fields(schema):
    return {name for form in _forms(schema) for name in form.get("properties", ())}


def _forms(schema):
    if "anyOf" in schema:
        return [form for each in schema["anyOf"] for form in _forms(each)]
    return [schema]


def _form_breaks(old, new, place):
    kind = old.get("type", "everything")
    if new.get("type", kind) != kind and (kind, new["type"]) != ("integer", "number"):
        yield f"{place}: no longer takes {kind}"
        return
    if "enum" in new:
        for choice in old.get("enum", ["every value"]):
            if choice not in new["enum"]:
                yield f"{place}: no longer takes {choice}"
    for sign, keys in ((1, FLOORS), (-1, CEILINGS)):
        listed = old.get("enum", ()) if kind == "integer" else ()
        furthest = sign * min((sign * each for each in listed), default=-math.inf)
        for key in keys:
            if key in new and sign * new[key] > sign * old.get(key, furthest):
                yield f"{place}: {key} narrowed to {new[key]}"
    if new.get("pattern") not in (None, old.get("pattern")):
        yield f"{place}: the pattern changed"
    for key in ("labels", "variable"):
        if key in old and new.get(key) != old[key]:
            yield f"{place}: {key} changed from {old[key]} to {new.get(key)}"
    if (order := old.get("positional")) and new.get("positional", [])[: len(order)] != order:
        yield f"{place}: no longer starts with {', '.join(order)}"
    for name in new.get("required", ()):
        if name not in old.get("required", ()):
            yield f"{place}: now requires {name}"
    for name, was in old.get("properties", {}).items():
        inner = f"{place} {name}".lstrip()
        now = new.get("properties", {}).get(name)
        yield from [f"{inner}: gone"] if now is None else breaks(was, now, inner)
    for key in ("items", "additionalProperties"):
        if key in old or key in new:
            yield from breaks(old.get(key, {}), new.get(key, {}), f"{place}[]")


def _shared(node, seen):
    """YAML writes a part once if its repeats are the same object."""
    if not isinstance(node, dict):
        return node
    made = {key: _shared(value, seen) for key, value in node.items()}
    return seen.setdefault(repr(made), made) if len(repr(made)) > 80 else made


if __name__ == "__main__":
    print("# Written by tests/surface.py. Never edit it.")
    options = {"default_flow_style": None, "sort_keys": False, "width": 100}
    print(yaml.safe_dump(_shared(surface(), {}), **options), end="")

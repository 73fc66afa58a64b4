"""The OpenAPI document, from the classes that read requests and those that describe replies."""

from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from paceline.frontend.request.fields import Fields, Json
from paceline.http.schemas import Failure

_PLACE = "#/components/schemas/{model}"
_BODIES: set[type[Fields]] = set()


def described(reply: type[BaseModel], *bodies: type[Fields], streams: bool = False) -> Json:
    """A route's arguments."""
    events: Json = {"content": {"text/event-stream": {}}} if streams else {}
    responses: Json = {
        "200": {"model": reply} | events,
        "4XX": {"model": Failure},
        "503": {"model": Failure},
    }
    _BODIES.update(bodies)
    choices = [{"$ref": _PLACE.format(model=body.__name__)} for body in bodies]
    schema = choices[0] if len(choices) == 1 else {"anyOf": choices}
    content = {"application/json": {"schema": schema}}
    extra = {"requestBody": {"required": True, "content": content}} if bodies else None
    return {"responses": responses, "openapi_extra": extra, "response_model": None}


class _NullIsDefault(GenerateJsonSchema):
    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        inner = super().default_schema(schema)
        if {"type": "null"} in inner.get("anyOf", ()):
            return inner
        notes = {name: inner.pop(name) for name in ("default",) if name in inner}
        return {"anyOf": [inner, {"type": "null"}]} | notes


def document(app: FastAPI, keyed: bool) -> Json:
    made: dict[str, Any] = app.openapi()
    bodies = sorted(_BODIES, key=lambda body: body.__name__)
    _, schemas = models_json_schema(
        [(body, "validation") for body in bodies],
        ref_template=_PLACE,
        schema_generator=_NullIsDefault,
    )
    made["components"]["schemas"] |= schemas["$defs"]
    if keyed:
        made["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        made["security"] = [{"key": []}]
        for probe in ("/health", "/live"):
            made["paths"][probe]["get"]["security"] = []
    return made

"""Reading JSON objects that clients send."""

import json
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    model_validator,
)

from paceline_workers.errors import PacelineError, describe

Json = dict[str, Any]

MAX_SCHEMA_BYTES, MAX_SCHEMA_DEPTH = 2**18, 64


class Fields(BaseModel):
    """A JSON object in which a null means the default, and an unknown field is refused."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        if isinstance(values, dict):
            return {name: value for name, value in values.items() if value is not None}
        return values

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise PacelineError(describe(error)) from None


class Record(Fields):
    """A piece of a past conversation. Clients send these back with notes of their own added."""

    model_config = ConfigDict(extra="ignore")


def _check_schema(schema: Json) -> Json:
    if len(json.dumps(schema, allow_nan=False)) > MAX_SCHEMA_BYTES:
        raise ValueError(f"the schema is over the limit of {MAX_SCHEMA_BYTES} bytes")
    level: list[Any] = [schema]
    for _ in range(MAX_SCHEMA_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for values in inner for value in values if isinstance(value, dict | list)]
    if level:
        raise ValueError(f"the schema nests deeper than the limit of {MAX_SCHEMA_DEPTH}")
    return schema


Schema = Annotated[Json, AfterValidator(_check_schema)]


class _TextPart(Record):
    type: str = "text"
    text: str


def join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        match part:
            case {
                "type": "text" | "input_text" | "output_text" | "reasoning_text",
                "text": str(text),
            }:
                texts.append(text)
            case {"type": "refusal", "refusal": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind != "text":
                raise ValueError(f"this server reads only text, not parts of type {kind!r}")
            case _:
                raise ValueError('a part must be like {"type": "text", "text": "..."}')
    return "\n".join(texts)


Content = Annotated[str, BeforeValidator(join_parts, json_schema_input_type=str | list[_TextPart])]

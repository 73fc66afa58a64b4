"""Reading JSON objects that clients send."""

import json
import re
from collections.abc import Mapping
from itertools import filterfalse
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)
from pydantic_core import PydanticUseDefault

from paceline_workers.errors import PacelineError, describe

Json = dict[str, Any]

MAX_SCHEMA_BYTES, MAX_SCHEMA_DEPTH = 2**18, 64
_MEDIA = re.compile("image|audio|video|file|document|^search_result")


def skip(info: ValidationInfo, name: str = "") -> bool:
    """Whether `name`, within the field being read, may go unread. If so, that is noted."""
    if info.context is not None:
        info.context.add(".".join(filter(None, [info.field_name, name])))
    return info.context is not None


class Fields(BaseModel):
    """A JSON object in which a null means the default, and an unknown field is refused."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    never_skipped: ClassVar[frozenset[str]] = frozenset()
    """Options that are not supported, and would change the answer."""

    @model_validator(mode="before")
    @classmethod
    def _drop_unread(cls, values: Any, info: ValidationInfo) -> Any:
        if not isinstance(values, dict):
            return values
        given = {name: value for name, value in values.items() if value is not None}
        if info.context is None or cls.model_config["extra"] == "ignore":
            return given
        known = cls.never_skipped | {each.alias or name for name, each in cls.model_fields.items()}
        return {name: each for name, each in given.items() if name in known or not skip(info, name)}

    @classmethod
    def read(cls, values: Mapping[str, Any], skipped: set[str] | None = None) -> Self:
        """With `skipped`, whatever is unknown is left out at any depth, and named there."""
        try:
            return cls.model_validate(values, context=skipped)
        except ValidationError as error:
            raise PacelineError(describe(error)) from None


class Record(Fields):
    """A piece of a past conversation. Clients send these back with notes of their own added."""

    model_config = ConfigDict(extra="ignore")


def only(*kinds: str) -> BeforeValidator:
    """For a list of objects with a `type`, in which those of any other type are skipped."""

    def keep(entries: Any, info: ValidationInfo) -> Any:
        def unread(entry: Any) -> bool:
            kind = entry.get("type") if isinstance(entry, dict) else None
            return isinstance(kind, str) and kind not in kinds and skip(info, kind)

        return list(filterfalse(unread, entries)) if isinstance(entries, list) else entries

    return BeforeValidator(keep)


def _or_default(value: Any, check: ValidatorFunctionWrapHandler, info: ValidationInfo) -> Any:
    try:
        return check(value)
    except ValidationError:
        if skip(info):
            raise PydanticUseDefault from None
        raise


HINT = WrapValidator(_or_default)
"""For a field that only advises, so that a value which is not supported may be skipped."""


def refuse_media(kind: Any) -> None:
    """To skip these would be to answer another question than was asked."""
    if isinstance(kind, str) and _MEDIA.search(kind):
        raise ValueError(f"this server reads only text, not parts of type {kind!r}")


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


def join_parts(content: Any, info: ValidationInfo) -> Any:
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
            case {"type": "tool_reference", "tool_name": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind != "text":
                if _MEDIA.search(kind) or not skip(info, kind):
                    raise ValueError(f"this server reads only text, not parts of type {kind!r}")
            case _:
                raise ValueError('a part must be like {"type": "text", "text": "..."}')
    return "\n".join(texts)


Content = Annotated[str, BeforeValidator(join_parts, json_schema_input_type=str | list[_TextPart])]

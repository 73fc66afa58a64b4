"""Whatever a rewritten schema lets a model write is valid for the library that made it."""

import enum
import json
import random
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import Field

from paceline.frontend.grammar.lark import json_part
from paceline.frontend.grammar.schemas import enforceable
from paceline_workers.errors import PacelineError
from tests.cluster.scripted import HELLO, Scripted

BYTES = LLTokenizer("byte")


def matcher(schema):
    return LLMatcher(
        BYTES, json.dumps({"grammars": [json_part(enforceable(schema)[0])]}), log_level=0
    )


def accepts(schema, value):
    reader = matcher(schema)
    return reader.consume_tokens(list(json.dumps(value).encode())) and reader.is_accepting()


def samples(schema, count=12):
    """Random walks that lean towards punctuation, and so end."""
    chance, first = random.Random(0), matcher(schema)
    for _ in range(count):
        writer, text = first.deep_copy(), b""
        while not writer.is_accepting():
            bias = writer.compute_logit_bias()
            assert not writer.is_error(), writer.get_error()
            allowed = [byte for byte in range(32, 127) if bias[byte]]
            weights = [9 if chr(b) in '"]},' else 0.001 if chr(b) == "\\" else 1 for b in allowed]
            writer.consume_tokens(chosen := chance.choices(allowed, weights))
            text += bytes(chosen)
        yield text.decode()


class Colour(enum.StrEnum):
    RED, BLUE = "red", "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    format: Path


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


@pytest.mark.parametrize(
    ("kind", "example"),
    [
        (set[int], [2, 1]),
        (set[Colour], ["blue", "red"]),
        (Annotated[frozenset[bool], Field(min_length=2)], [True, False]),
        (Path, "/tmp/a b"),
        (pydantic.SecretStr, "x"),
        (pydantic.Base64Bytes, "YQ=="),
        (pydantic.UUID4, "0f8fad5b-d9cb-469f-a165-70867728950e"),
        (pydantic.IPvAnyAddress, "10.0.0.1"),
        (
            Annotated[Fraction, pydantic.WithJsonSchema({"type": "string", "format": "fraction"})],
            "1/3",
        ),
        (dict[Colour, int], {"blue": 1}),
        (dict[UUID, bool], {"0f8fad5b-d9cb-469f-a165-70867728950e": True}),
        (dict[Annotated[str, Field(min_length=2, max_length=3)], int], {"ab": 1, "cde": 2}),
        (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "cat", "format": "a"}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_pydantic(kind, example):
    model = pydantic.create_model("Model", value=(kind, ...))
    schema = model.model_json_schema()
    assert accepts(schema, {"value": example})
    for text in samples(schema):
        model.model_validate_json(text)
        if not enforceable(schema)[1]:
            jsonschema.validate(json.loads(text), schema)


def record(**keys):
    values = {"additionalProperties": {"type": "boolean"}}
    return {"type": "object", "propertyNames": {"type": "string", **keys}} | values


def string(name, pattern):
    return {"type": "string", "format": name, "pattern": pattern}


EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"  # noqa: E501


@pytest.mark.parametrize(
    ("schema", "example"),
    [
        (record(), {"any key": True}),
        (record(enum=["a", "b"]) | {"required": ["a", "b"]}, {"a": True, "b": False}),
        (record(pattern="^[a-z]+$"), {"x": True, "yz": False}),
        (record(minLength=1), {"x": True}),
        (string("starts_with", r"^a\..*"), "a.b"),
        (string("email", EMAIL), "a.b@example.org"),
        (string("password", r"^(?=.*\d)(?=.*[(a-z]).{4,6}$"), "1abc"),
        (string("decimal", r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), "-1.50"),
        ({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}, -12.5),
        ({"anyOf": [{"not": {}}, {"type": "null"}]}, None),
        ({"const": {"format": "path", "not": {}}}, {"format": "path", "not": {}}),
        ({"type": "array", "items": {"$ref": "#/definitions/a"}}, [{"k": True}]),
    ],
    ids=lambda value: str(value)[:60],
)
def test_zod(schema, example):
    whole = {"type": "object", "properties": {"v": schema}, "required": ["v"]}
    whole |= {"additionalProperties": False, "definitions": {"a": record()}}
    before = json.dumps(whole)
    assert accepts(whole, {"v": example})
    for text in samples(whole):
        jsonschema.validate(json.loads(text), whole)
    assert (json.dumps(whole), enforceable(whole)[1]) == (before, set())


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"not": {"type": "string"}}, "not"),
        ({"not": {}}, "not"),
        (record(format="date"), "propertyNames"),
        (record(pattern="^a", maxLength=3), "propertyNames"),
        (record(pattern="^a") | {"properties": {"b": {}}}, "propertyNames"),
        ({"type": "string", "pattern": "^(?!a)"}, "look-around"),
        ({"type": "string", "pattern": "^(?=a)ab|c"}, "look-around"),
    ],
)
def test_what_cannot_be_rewritten_is_refused_by_name(schema, named):
    assert named in matcher(schema).get_error()


def test_a_schema_that_would_grow_without_end_is_refused():
    schema = {}
    for _ in range(30):
        schema = record(enum=["a", "b", "c"]) | {"additionalProperties": schema}
    with pytest.raises(PacelineError, match="spell out to over"):
        enforceable(schema)


@pytest.fixture(scope="module")
def server(serve):
    with Scripted(serve, "qwen3") as server:
        yield server


def test_a_keyword_that_is_not_enforced_is_named(server):
    for items, named in (({"type": "integer"}, "uniqueItems"), ({"enum": [1, 2]}, None)):
        shape = {"json": {"type": "array", "items": items, "uniqueItems": True}}
        body = {"messages": HELLO, "max_tokens": 1, "structured_outputs": shape}
        response = server.http.post("/v1/chat/completions", json=body)
        assert (response.status_code, response.headers.get("X-Paceline-Skipped")) == (200, named)


PROPERTIES = {"say": {"enum": ["a , b"]}, "ok": {"type": "boolean"}}
OK = {"properties": PROPERTIES, "required": ["ok"], "type": "object", "additionalProperties": False}


def continuing(begun, shape):
    messages = [*HELLO, {"role": "assistant", "content": begun}]
    return {"messages": messages, "continue_final_message": True, "structured_outputs": shape}


@pytest.mark.parametrize(
    ("begun", "rest", "shape"),
    [
        ('{"ok":', " true}", {"json": OK}),
        ('{"ok": true}', "", {"json": OK}),
        ('```json\n{\n  "say" : "a , ', 'b", "ok": false}', {"json": OK}),
        ("<think>Hm.</think>\n{", '"ok": true}', {"json": OK}),
        ('{"a": [1', ", 2]}", {"json_object": True}),
        ("Here it is:", '{"ok": true}', {"json": OK}),
        ("12", "34", {"regex": "[0-9]{4}"}),
        ("I say ", "no", {"choice": ["yes", "no"]}),
    ],
)
def test_a_continued_message_counts_towards_the_schema(server, begun, rest, shape):
    with server.saying(rest + "5" * 9):
        assert server.chat(**continuing(begun, shape)) == ("", rest, [], "stop")


def test_a_continued_message_is_drafted_for_or_refused(server):
    with server.saying('b", "ok": false}'):
        asked = continuing('{"say": "a , ', {"json": OK})
        assert server.chat("tree", 7, **asked) == server.chat("chain", 7, **asked)
    response = server.http.post("/v1/chat/completions", json=continuing('{"no"', {"json": OK}))
    assert response.status_code == 400
    assert "does not fit the schema" in response.text

"""Forced and strict calls in each family's syntax, with its tags spelt out and as tokens."""

import asyncio
import json
import random
import shutil
from pathlib import Path

import jsonschema
import pytest
import tokenizers
from llguidance import LLMatcher

from paceline.frontend.grammar import build
from paceline.frontend.prompt.tokenizer import Tokenizer
from paceline.frontend.reply.completion import Delta
from paceline.frontend.reply.parser import ReplyParser
from paceline.frontend.reply.syntax import TAG, Reading
from paceline.frontend.request.chat import Function
from paceline.frontend.request.options import StructuredOutputs
from paceline_workers.checkpoints.targets import read_target_config
from tests.cluster.families import FAMILIES, WRITE
from tests.support import TINY

SHORT = {"type": "string", "minLength": 1, "maxLength": 3}
POINT = {"type": "object", "properties": {"x": SHORT, "y": {"type": "boolean"}}}
PROPERTIES = {
    "code": {"type": "string", "pattern": "^[a-c]{2}(1|2)$"},
    "either": {"anyOf": [SHORT, {"type": "null"}]},
    "kind": {"enum": ["7", "a b", True, None]},
    "n": {"type": ["integer", "boolean"], "minimum": 3, "maximum": 20},
    "point": {"$ref": "#/$defs/point"},
    "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "maxItems": 2},
}
SCHEMAS = {
    "write": WRITE["parameters"],
    "write_all": {
        "properties": PROPERTIES,
        "required": ["kind"],
        "$defs": {"point": POINT | {"additionalProperties": False}},
        "additionalProperties": False,
    },
    "day": {
        "properties": {"d": {"type": "string", "format": "date"}},
        "additionalProperties": False,
    },
    "nothing": {"additionalProperties": False},
}
TOOLS = {name: Function(name=name, parameters=each, strict=True) for name, each in SCHEMAS.items()}


@pytest.fixture(scope="module", params=["spelt", "tokens"])
def tokenizer(request, tmp_path_factory):
    folder = shutil.copytree(TINY, tmp_path_factory.mktemp("model") / "m")
    if request.param == "tokens":
        tags = set(TAG.findall(" ".join(family.reply for family in FAMILIES.values())))
        vocabulary = tokenizers.Tokenizer.from_file(path := str(folder / "tokenizer.json"))
        vocabulary.add_special_tokens(sorted(tags - {"<b>", "</parameter>", "</function>"}))
        vocabulary.save(path)
    return Tokenizer(read_target_config(Path(folder)))


def matcher_for(tokenizer, name, must_call, shape=None, reasoning="maybe", tools=TOOLS, **options):
    reading = Reading(reasoning, tools, *FAMILIES[name].syntaxes, **options)
    grammar = asyncio.run(build.reply_grammar(tokenizer, shape, reading, must_call))
    matcher = LLMatcher(tokenizer.for_grammars, grammar, log_level=0)
    assert not matcher.get_error()
    return matcher, reading


def allows(matcher, tokenizer, text):
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(tokenizer.encode(text, False)) and matcher.is_accepting()


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("must_call", [True, False])
def test_a_model_may_call_in_its_own_way_and_only_within_the_schema(tokenizer, name, must_call):
    family, (matcher, _) = FAMILIES[name], matcher_for(tokenizer, name, must_call)
    reply = family.reply.removeprefix("<think>So.</think>")
    assert allows(matcher, tokenizer, family.reply)
    for right, wrong in (("write", "read"), ("20", "-2"), ("7", "8"), ("mode", "made")):
        assert not allows(matcher, tokenizer, reply.replace(right, wrong))
    talk = "So.".join(family.thought) + family.syntaxes[1].answer + "No."
    assert allows(matcher, tokenizer, talk) != must_call


def test_a_call_without_its_opening_tag_is_held_to_the_schema(tokenizer):
    matcher, _ = matcher_for(tokenizer, "qwen3-coder", False)
    text = FAMILIES["qwen3-coder"].reply.replace("<tool_call>\n", "")
    assert allows(matcher, tokenizer, text)
    assert not allows(matcher, tokenizer, text.replace("7", "8"))


@pytest.mark.parametrize("name", ["qwen3-coder", "glm"])
@pytest.mark.parametrize(
    "text",
    [
        {"type": "string", "format": "uri", "x-note": 1},
        {"type": "string", "pattern": "^(?!x)", "maxLength": 2**53},
        {"type": "string", "minLength": 1, "maxLength": 2**31},
        {"type": "string", "minLength": 8, "maxLength": 500},
        {"oneOf": [{"type": "string"}, {"type": "integer"}]},
        {"type": "text", "required": True},
        {},
    ],
    ids=range(7),
)
@pytest.mark.parametrize("tokenizer", ["tokens"], indirect=True)
def test_a_loose_tool_keeps_the_syntax_whatever_its_schema(tokenizer, name, text):
    properties = WRITE["parameters"]["properties"] | {"text": text}
    tools = {"write": Function(name="write", parameters={"properties": properties})}
    matcher, _ = matcher_for(tokenizer, name, True, tools=tools)
    assert allows(matcher, tokenizer, FAMILIES[name].reply)


def test_a_format_follows_the_header_of_the_answer(tokenizer):
    matcher, _ = matcher_for(tokenizer, "harmony", False, StructuredOutputs(choice=["a"]))
    thought = "So.".join(FAMILIES["harmony"].thought)
    assert allows(matcher, tokenizer, f"{thought}<|channel|>final<|message|>a")
    assert not allows(matcher, tokenizer, f"{thought}a")


@pytest.mark.parametrize("name", ["qwen3-coder", "glm", "gemma", "mistral-nemo", "harmony"])
def test_whatever_the_grammar_allows_is_parsed_as_a_valid_call(tokenizer, name):
    start, reading = matcher_for(tokenizer, name, True, reasoning="no", one_call=True)
    rng, called = random.Random(0), set()
    for _ in range(50):
        matcher, tokens = start.deep_copy(), []
        while not matcher.is_accepting() and len(tokens) < 150:
            bias = matcher.compute_logit_bias()
            tokens.append(rng.choice([token for token, ok in enumerate(bias) if ok]))
            assert matcher.consume_token(tokens[-1])
        parser = ReplyParser(reading)
        reply = Delta(0, parser.feed(tokenizer.decode(tokens, False)) + parser.finish())
        if matcher.is_accepting():
            ((tool, arguments),) = reply.calls
            jsonschema.validate(json.loads(arguments), SCHEMAS[tool])
            assert not reply.text
            called.add(tool)
    assert called >= {"write_all", "day", "nothing"}

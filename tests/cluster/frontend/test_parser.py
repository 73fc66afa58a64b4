"""Reasoning and tool calls, in each family's syntax and however the text is cut."""

import json
from itertools import groupby, pairwise

import pydantic_core
import pytest
from hypothesis import given, settings, strategies

from paceline.frontend.reply.completion import Delta
from paceline.frontend.reply.parser import Part, ReplyParser
from paceline.frontend.reply.syntax import Call, Reading
from paceline.frontend.request.chat import Function
from tests.cluster.families import ARGUMENTS, FAMILIES, WRITE

PROPERTIES = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "b": {"type": "boolean"},
    "maybe": {"anyOf": [{"$ref": "#/$defs/word"}, {"type": "null"}]},
    "loop": {"$ref": "#/properties/loop"},
}
TOOLS = {
    "f": Function(
        name="f", parameters={"properties": PROPERTIES, "$defs": {"word": {"enum": ["1"]}}}
    )
}


def parse(pieces, reasoning="no", tools=TOOLS, family="hermes", **options):
    parser = ReplyParser(Reading(reasoning, tools, *FAMILIES[family].syntaxes, **options))
    parts = [part for piece in pieces for part in parser.feed(piece)] + parser.finish()
    calls, joined = Delta(0, parts).calls, []
    assert (parser.calls, parser.broken_calls) == (len(calls), sum(not c.whole for c in calls))
    for kind, run in groupby(parts, lambda part: part.kind):
        if kind != "arguments":
            text = "".join(part.text for part in run)
            joined.append(calls.pop(0) if kind == "call" else Part(kind, text))
    return joined


def call(**arguments):
    return Call("f", json.dumps(arguments, ensure_ascii=False))


def qwen(**values):
    pairs = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function=f>\n{pairs}</function>\n</tool_call>"


JSON = '<tool_call>\n{"name": "f", "arguments": {"s": "é</tool_call>"}}\n</tool_call>'
BARE = '{"name": "f", "parameters": {"s": "}"}}'
PAIRS = "".join(f"<arg_key>{key}</arg_key>\n<arg_value>7</arg_value>\n" for key in "sn")
LAGUNA = f"<tool_call>f\n{PAIRS}</tool_call>"
UNCLOSED = qwen(s="a").replace("</parameter>", "")
USE, HI = Part("reasoning", "Use f."), Part("content", "Hi")
CASES = [
    (
        f"<think>\nUse f.\n</think>\n\nHi\n{JSON}\n{JSON}",
        {"reasoning": "maybe"},
        [USE, HI, *[call(s="é</tool_call>")] * 2],
    ),
    ("Use f.</think>Hi", {"reasoning": "open"}, [USE, HI]),
    ("Use f.", {"reasoning": "open"}, [USE]),
    (f"Use f.\n{qwen()}", {"reasoning": "open"}, [USE, call()]),
    (f"Hi <tool_call>\n{qwen()}", {}, [Part("content", "Hi <tool_call>"), call()]),
    (
        UNCLOSED + qwen(s="b</parameter>c"),
        {},
        [
            Call("f", '{"s": "a\\n'),
            Part("content", "</function>\n</tool_call>"),
            call(s="b</parameter>c"),
        ],
    ),
    (" <thin <think> \n", {"reasoning": "maybe"}, [Part("content", " <thin <think> \n")]),
    (JSON, {"tools": {}}, [Part("content", JSON)]),
    (f"Hi {JSON[:-3]}", {}, [HI, call(s="é</tool_call>")]),
    (f"Hi {JSON[:20]}", {}, [Part("content", f"Hi {JSON[:20]}")]),
    (
        "A <tool_call> is</think>Hi",
        {"reasoning": "open"},
        [Part("reasoning", "A <tool_call> is"), HI],
    ),
    ("Hi\n" + qwen(n=1).removeprefix("<tool_call>"), {}, [HI, call(n=1)]),
    ("<function=f></function>Hi", {}, [call(), HI]),
    ("<function=g></function>", {}, [Part("content", "<function=g></function>")]),
    ('<tool_call>{"arguments":{"n":[1.50,{}]},"name":"f"}</tool_call>', {}, [call(n=[1.5, {}])]),
    ('<tool_call>{"name":"f","arguments":"{\\"n\\":1}"}</tool_call>', {}, [call(n=1)]),
    ('<tool_call>{"name": "f"}</tool_call>', {}, [call()]),
    ('<tool_call>{"name": "f", "arguments": {}\n</tool_call>', {}, [call()]),
    (BARE.replace("}", "\\ud83e\\udd86\n\\/", 1), {"family": "llama"}, [call(s="🦆\n/")]),
    (
        '<tool_call>{"name": "f", "arguments": {"n": oops}}',
        {},
        [Call("f", '{"n": '), Part("content", "oops}}")],
    ),
    (
        '[TOOL_CALLS]f[ARGS]{"s": "a\\ud800 alone"}',
        {"family": "mistral-nemo"},
        [Call("f", '{"s": "a'), Part("content", '\\ud800 alone"}')],
    ),
    (
        "<|channel|>commentary<|message|>Hi<|end|><|start|>assistant"
        "<|channel|>analysis<|message|>Use f.<|end|><|start|>assistant"
        "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}",
        {"family": "harmony", "reasoning": "maybe"},
        [HI, USE, call()],
    ),
    ("<tool_call>{1}</tool_call>", {}, [Part("content", "<tool_call>{1}</tool_call>")]),
    (f"{JSON}{JSON}Hi", {"one_call": True}, [call(s="é</tool_call>")]),
    (
        qwen(s="a\n\nb\n", n=7, b=True, other="[1]"),
        {},
        [call(s="a\n\nb\n", n=7, b=True, other=[1])],
    ),
    (
        qwen(s='"q"', maybe=1, loop=1) + qwen(maybe=None) + qwen(),
        {},
        [call(s='"q"', maybe="1", loop=1), call(maybe=None), call()],
    ),
    (LAGUNA + "<tool_call>f\n</tool_call>", {}, [call(s="7", n=7), call()]),
    (f" {BARE}; {BARE}", {"family": "llama"}, [call(s="}")] * 2),
    ('{"name": "Ann"} is', {"family": "llama"}, [Part("content", '{"name": "Ann"} is')]),
    (f"Hi {BARE}", {"family": "llama"}, [Part("content", f"Hi {BARE}")]),
]


@pytest.mark.parametrize(("text", "options", "expected"), CASES, ids=range(len(CASES)))
def test_each_syntax_at_every_block_size(text, options, expected):
    for size in (*range(1, 17), len(text)):
        assert (
            parse([text[at : at + size] for at in range(0, len(text), size)], **options) == expected
        )


@pytest.mark.parametrize("family", FAMILIES)
def test_a_reply_cut_off_anywhere_gives_the_start_of_its_calls(family):
    text, whole = FAMILIES[family].reply, json.dumps(ARGUMENTS, ensure_ascii=False)
    options = {"family": family, "tools": {"write": Function(**WRITE)}, "reasoning": "maybe"}
    assert parse([text], **options) == [Part("reasoning", "So."), *[Call("write", whole)] * 2]
    seen = set()
    for end in range(len(text)):
        parts = parse([text[:end]], **options)
        assert parse(text[:end], **options) == parts
        seen |= {part.arguments for part in parts if isinstance(part, Call)}
    assert all(map(whole.startswith, seen))
    assert len(seen) > 20


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("filler", ["word ", " ", "\n", "<", "</parameter> "])
def test_a_long_argument_leaves_as_it_comes_and_is_not_kept(family, filler):
    """Each piece is then read a bounded number of times, so the time is linear."""
    before, _, _ = FAMILIES[family].reply.partition("one")
    reading = Reading("maybe", {"write": Function(**WRITE)}, *FAMILIES[family].syntaxes)
    parser = ReplyParser(reading)
    parser.feed(before)
    filler = filler.replace("\n", "\\n") if "\\n" in FAMILIES[family].reply else filler
    given = [part for _ in range(400) for part in parser.feed(filler)]
    assert len(Delta(0, given).more_arguments) > 300 * len(filler)
    assert len(parser._reader._text) < 100


FRAGMENTS = [*'{}[]"<>;:,\\ \n\tf', "</", " " * 70, "1e999", "NaN", '"\\ud800"', "[" * 300]


@strategies.composite
def damaged_replies(draw):
    family = draw(strategies.sampled_from(list(FAMILIES)))
    text = FAMILIES[family].reply
    places = strategies.integers(0, len(text))
    for _ in range(draw(strategies.integers(0, 4))):
        at, other = draw(places), draw(places)
        moved = strategies.just(text[other : other + 40])
        added = draw(strategies.sampled_from(FRAGMENTS) | moved | strategies.text(max_size=3))
        text = text[:at] + added + text[at + draw(strategies.integers(0, 15)) :]
    return family, text


@pytest.mark.slow
@settings(max_examples=200)
@given(
    damaged_replies(),
    strategies.lists(strategies.floats(0, 1)),
    strategies.sampled_from(["no", "maybe", "open"]),
    strategies.booleans(),
)
def test_any_text_parses_the_same_however_it_is_cut(reply, cuts, reasoning, one):
    family, text = reply
    edges = [0, *sorted(int(cut * len(text)) for cut in cuts), len(text)]
    options = {"reasoning": reasoning, "family": family, "one_call": one}
    options["tools"] = {"write": Function(**WRITE)}
    whole = parse([text], **options)
    assert parse([text[a:b] for a, b in pairwise(edges)], **options) == whole
    assert parse(text, **options) == whole
    for part in whole:
        if isinstance(part, Call):
            assert isinstance(pydantic_core.from_json(part.arguments, allow_partial=True), dict)
    if reasoning == "no" and family != "harmony" and not any(isinstance(p, Call) for p in whole):
        assert "".join(part.text for part in whole) == text

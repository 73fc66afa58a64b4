"""Reasoning and tool calls, in each family's syntax and however the text is cut."""

import json
from itertools import groupby, pairwise

import pytest
from hypothesis import given, settings, strategies

from paceline.frontend.reply.parser import ReplyParser, Text
from paceline.frontend.reply.syntax import TAGS, THINK, Call, Reading
from paceline.frontend.request.chat import Function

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


def parse(pieces, reasoning="no", tools=TOOLS, **options):
    parser = ReplyParser(Reading(reasoning, tools, **options))
    parts = [part for piece in pieces for part in parser.feed(piece)] + parser.finish()
    joined = []
    for kind, group in groupby(parts, lambda part: isinstance(part, Text) and part.kind):
        run = list(group)
        joined += [Text(kind, "".join(part.text for part in run))] if kind else run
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
USE, HI = Text("reasoning", "Use f."), Text("content", "Hi")
CASES = [
    (
        f"<think>\nUse f.\n</think>\n\nHi\n{JSON}\n{JSON}",
        {"reasoning": "maybe"},
        [USE, HI, *[call(s="é</tool_call>")] * 2],
    ),
    ("Use f.</think>Hi", {"reasoning": "open"}, [USE, HI]),
    ("Use f.", {"reasoning": "open"}, [USE]),
    (f"Use f.\n{qwen()}", {"reasoning": "open"}, [USE, call()]),
    (f"Hi <tool_call>\n{qwen()}", {}, [Text("content", "Hi <tool_call>"), call()]),
    (
        UNCLOSED + qwen(s="b</parameter>c"),
        {},
        [Text("content", UNCLOSED), call(s="b</parameter>c")],
    ),
    (" <thin <think> \n", {"reasoning": "maybe"}, [Text("content", " <thin <think> \n")]),
    (JSON, {"tools": {}}, [Text("content", JSON)]),
    (f"Hi {JSON[:-3]}", {}, [Text("content", f"Hi {JSON[:-3]}")]),
    ("<tool_call>{1}</tool_call>", {}, [Text("content", "<tool_call>{1}</tool_call>")]),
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
    (f" {BARE}; {BARE}", {"bare_calls": True}, [call(s="}")] * 2),
    ('{"name": "Ann"} is', {"bare_calls": True}, [Text("content", '{"name": "Ann"} is')]),
    (f"Hi {BARE}", {"bare_calls": True}, [Text("content", f"Hi {BARE}")]),
]


@pytest.mark.parametrize(("text", "options", "expected"), CASES, ids=range(len(CASES)))
def test_each_syntax_at_every_block_size(text, options, expected):
    for size in (*range(1, 17), len(text)):
        assert (
            parse([text[at : at + size] for at in range(0, len(text), size)], **options) == expected
        )


FRAGMENTS = [
    *TAGS,
    JSON,
    BARE,
    LAGUNA,
    qwen(n=1),
    *'{}[]"<>;: \n\tf',
    "</",
    "<function=",
    "<parameter=s>",
]
FRAGMENTS += [
    '{"name"',
    '"arguments"',
    "1e999",
    "NaN",
    '"\\ud800"',
    "[" * 300,
    "</function>",
    "<arg_key>",
]


@pytest.mark.slow
@settings(max_examples=1000)
@given(
    strategies.lists(strategies.sampled_from(FRAGMENTS) | strategies.text(max_size=3)).map("".join),
    strategies.lists(strategies.floats(0, 1)),
    strategies.sampled_from(["no", "maybe", "open"]),
    strategies.booleans(),
    strategies.booleans(),
)
def test_any_text_parses_the_same_however_it_is_cut(text, cuts, reasoning, bare, one):
    edges = [0, *sorted(int(cut * len(text)) for cut in cuts), len(text)]
    options = {"reasoning": reasoning, "bare_calls": bare, "one_call": one}
    whole = parse([text], **options)
    assert (
        parse([text[a:b] for a, b in pairwise(edges)], **options) == whole == parse(text, **options)
    )
    for part in whole:
        assert (
            isinstance(json.loads(part.arguments), dict)
            if isinstance(part, Call)
            else part.text in text
        )
    if THINK not in text and reasoning != "open" and all(isinstance(part, Text) for part in whole):
        assert "".join(part.text for part in whole) == text

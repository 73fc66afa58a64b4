"""One grammar for a whole reply: its reasoning, and then its format or its tool calls."""

import asyncio
import json

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from paceline.frontend.grammar.precheck import try_out
from paceline.frontend.grammar.schemas import enforceable
from paceline.frontend.prompt.tokenizer import Tokenizer
from paceline.frontend.reply.syntax import CALL, END_CALL, END_THINK, THINK, Reading
from paceline.frontend.request.chat import Function
from paceline.frontend.request.fields import Json
from paceline.frontend.request.options import StructuredOutputs
from paceline_workers.errors import PacelineError

# With free whitespace a small model can write nothing else, and the grammar can force little.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY_TEXT = "/(?s:.*)/"


def needs_grammar(shape: StructuredOutputs | None, reading: Reading, must_call: bool) -> bool:
    return bool(shape or must_call or any(tool.strict for tool in reading.tools.values()))


def unenforced(shape: StructuredOutputs | None, reading: Reading) -> set[str]:
    """The keywords that a reply may break, though its schema is strict."""
    schemas = [tool.parameters for tool in reading.tools.values() if tool.strict]
    schemas.append(shape.json_schema if shape else None)
    return {keyword for schema in schemas if schema for keyword in enforceable(schema)[1]}


async def reply_grammar(
    tokenizer: Tokenizer, shape: StructuredOutputs | None, reading: Reading, must_call: bool
) -> str:
    tools = list(reading.tools.values())
    parts = await asyncio.to_thread(
        lambda: {f"tool{at}": _arguments(tool) for at, tool in enumerate(tools)}
    )
    if shape and not must_call:
        parts["shape"] = await asyncio.to_thread(_shape, shape)
    for name, tool, sound in zip(parts, tools, await try_out(parts.values()), strict=False):
        if not (sound or tool.strict):
            parts[name] = _json({"type": "object"})
    rules = _rules(tokenizer, "shape" in parts, reading, must_call)
    # llguidance would force such text as the one token, and then refuse that as special.
    if tokenizer.holds_added_token(json.dumps(parts, ensure_ascii=False).replace("\\", "")):
        rules.insert(0, '%llguidance {"no_forcing": true}')
    named = (part | {"name": name} for name, part in parts.items())
    return json.dumps({"grammars": [{"lark_grammar": "\n".join(rules)}, *named]})


def _rules(tokenizer: Tokenizer, shaped: bool, reading: Reading, must_call: bool) -> list[str]:

    def tag(text: str) -> str:
        token = tokenizer.tag_id(text)
        return json.dumps(text) if token is None else f"<[{token}]>"

    def text_until(name: str, text: str) -> str:
        lazy = "[lazy]" if tokenizer.tag_id(text) is None else ""
        return f"{name}{lazy}: {_ANY_TEXT} {tag(text)}"

    rules, bodies = [], []
    if reading.tools:
        key = "parameters" if reading.bare_calls else "arguments"
        openings = (json.dumps(f'{{"name": "{name}", "{key}": ') for name in reading.tools)
        rules.append("call: " + " | ".join(f'{o} @tool{at} "}}"' for at, o in enumerate(openings)))
        rules.append(f'closed: "\\n" call "\\n" {tag(END_CALL)}')
        one, between = ("call", '"; "') if reading.bare_calls else (f"{tag(CALL)} closed", '"\\n"')
        bodies.append(one if reading.one_call else f"{one} ({between} {one})*")
    if shaped:
        bodies.append("@shape")
    elif reading.bare_calls and not must_call:
        bodies.append("/(?s:\\s*[^{\\s].*)/")
    elif not must_call:
        rules.append(text_until("remark", CALL))
        bodies = [f"(remark closed)* {_ANY_TEXT}"]
    if reading.reasoning != "no":
        rules.append(text_until("thought", END_THINK))
    thought = "thought /\\n{0,2}/"
    opening = {"no": "", "maybe": f"({tag(THINK)} {thought})?", "open": thought}[reading.reasoning]
    return [f"start: {opening} ({' | '.join(bodies)})", *rules]


def _arguments(tool: Function) -> Json:
    schema = tool.parameters or {"additionalProperties": False}
    return _json({"type": "object"} | schema, lenient=not tool.strict)


def _json(schema: Json, lenient: bool = False) -> Json:
    return {
        "json_schema": enforceable(schema)[0] | {"x-guidance": _ONE_LINE | {"lenient": lenient}}
    }


def _shape(shape: StructuredOutputs) -> Json:
    if shape.json_schema is not None or shape.json_object:
        return _json({"type": "object"} if shape.json_schema is None else shape.json_schema)
    if shape.choice:
        choices = (json.dumps(each, ensure_ascii=False) for each in shape.choice)
        return {"lark_grammar": f"start: {' | '.join(choices)}"}
    if shape.regex:
        return {"lark_grammar": f"start: /{regex_to_lark(shape.regex, 'dw')}/"}
    source = shape.grammar or ""
    try:
        return {"lark_grammar": any_to_lark(source) if "::=" in source else source}
    except Exception as error:  # The library raises nothing narrower.
        raise PacelineError(f"the grammar is refused: {error}") from None

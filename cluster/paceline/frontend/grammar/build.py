"""One grammar for a whole reply: its reasoning, and then its format or its tool calls."""

import asyncio
import json

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from paceline.frontend.grammar.calls import CallGrammar
from paceline.frontend.grammar.lark import ANY_TEXT, Lark, either, json_part
from paceline.frontend.grammar.precheck import try_out
from paceline.frontend.grammar.schemas import enforceable
from paceline.frontend.prompt.tokenizer import Tokenizer
from paceline.frontend.reply.syntax import Reading
from paceline.frontend.request.chat import Function
from paceline.frontend.request.fields import Json
from paceline.frontend.request.options import StructuredOutputs
from paceline_workers.errors import PacelineError

_LINE_BREAKS, _NOT_AN_OBJECT = r"/\n{0,2}/", r"/(?s:\s*[^{\s].*)/"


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
    schemas = await asyncio.to_thread(lambda: {tool.name: _arguments(tool) for tool in tools})
    shaped = [await asyncio.to_thread(_shape, shape)] if shape and not must_call else []
    parts = [json_part(schemas[tool.name], lenient=not tool.strict) for tool in tools] + shaped
    for tool, part, sound in zip(tools, parts, await try_out(parts), strict=False):
        if not sound and tool.strict:  # The target will say what is wrong with it.
            return json.dumps({"grammars": [part]})
        if not sound:
            schemas[tool.name] = {"type": "object"}
    lark = Lark(tokenizer)
    start = await asyncio.to_thread(_start, lark, reading, schemas, shaped, must_call)
    rules = [f"start: {start}", *lark.rules]
    # llguidance would force such text as the one token, and then refuse that as special.
    if tokenizer.holds_added_token(json.dumps(parts, ensure_ascii=False).replace("\\", "")):
        rules.insert(0, '%llguidance {"no_forcing": true}')
    named = (part | {"name": name} for name, part in lark.parts.items())
    return json.dumps({"grammars": [{"lark_grammar": "\n".join(rules)}, *named]})


def _start(
    lark: Lark, reading: Reading, schemas: dict[str, Json], shaped: list[Json], must_call: bool
) -> str:
    thinking, thought, answer = reading.thinking, "", ""
    if reading.reasoning != "no":
        thought = f"{lark.text_until(thinking.closer)} {lark.form(thinking.turn) or _LINE_BREAKS}"
        answer = lark.form(thinking.answer)
    if reading.reasoning == "maybe":
        thought = f"({lark.form(thinking.opener)} {thought})?"
    calls = CallGrammar(lark, reading, schemas)
    bodies = [f"{answer} {lark.part(each)}" for each in shaped]
    if not (shaped or must_call):
        if not reading.calls.alone:
            return f"{thought} {calls.among_text()}"
        bodies.append(f"{answer} {ANY_TEXT}" if answer else _NOT_AN_OBJECT)
    return f"{thought} {either([*bodies, calls.only()] if reading.tools else bodies)}"


def _arguments(tool: Function) -> Json:
    schema = tool.parameters or {"additionalProperties": False}
    return enforceable({"type": "object"} | schema)[0]


def _shape(shape: StructuredOutputs) -> Json:
    if shape.json_schema is not None or shape.json_object:
        schema = {"type": "object"} if shape.json_schema is None else shape.json_schema
        return json_part(enforceable(schema)[0])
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

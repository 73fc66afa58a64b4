"""One grammar for a whole reply: its reasoning, and then its format or its tool calls."""

import json
import subprocess
import sys
from functools import lru_cache
from pathlib import Path

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from paceline.frontend.chat import Function
from paceline.frontend.fields import Json
from paceline.frontend.options import StructuredOutputs
from paceline.frontend.syntax import CALL, END_CALL, END_THINK, THINK, Reading
from paceline.frontend.tokenizer import Tokenizer
from paceline_workers.errors import PacelineError

TRIAL_SECONDS = 10
# With free whitespace a small model can write nothing else, and the grammar can force little.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_ANY_TEXT = "/(?s:.*)/"


def needs_grammar(shape: StructuredOutputs | None, reading: Reading, must_call: bool) -> bool:
    return bool(shape or must_call or any(tool.strict for tool in reading.tools.values()))


def reply_grammar(
    tokenizer: Tokenizer, shape: StructuredOutputs | None, reading: Reading, must_call: bool
) -> str:
    """Slow the first time that it sees a schema."""

    def tag(text: str) -> str:
        token = tokenizer.tag_id(text)
        return json.dumps(text) if token is None else f"<[{token}]>"

    def text_until(name: str, text: str) -> str:
        lazy = "[lazy]" if tokenizer.tag_id(text) is None else ""
        return f"{name}{lazy}: {_ANY_TEXT} {tag(text)}"

    parts = {f"tool{at}": _arguments(tool) for at, tool in enumerate(reading.tools.values())}
    rules, bodies = [], []
    if reading.tools:
        key = "parameters" if reading.bare_calls else "arguments"
        openings = (json.dumps(f'{{"name": "{name}", "{key}": ') for name in reading.tools)
        rules.append("call: " + " | ".join(f'{o} @tool{at} "}}"' for at, o in enumerate(openings)))
        rules.append(f'closed: "\\n" call "\\n" {tag(END_CALL)}')
        one, between = ("call", '"; "') if reading.bare_calls else (f"{tag(CALL)} closed", '"\\n"')
        bodies.append(one if reading.one_call else f"{one} ({between} {one})*")
    if shape and not must_call:
        parts["shape"] = _shape(shape)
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

    _try_out(json.dumps([json.dumps({"grammars": [part]}) for part in parts.values()]))
    start = {"lark_grammar": "\n".join([f"start: {opening} ({' | '.join(bodies)})", *rules])}
    return json.dumps(
        {"grammars": [start, *(part | {"name": name} for name, part in parts.items())]}
    )


def _arguments(tool: Function) -> Json:
    schema = tool.parameters or {"additionalProperties": False}
    return _json({"type": "object"} | schema, lenient=not tool.strict)


def _json(schema: Json, lenient: bool = False) -> Json:
    return {"json_schema": schema | {"x-guidance": _ONE_LINE | {"lenient": lenient}}}


def _shape(shape: StructuredOutputs) -> Json:
    if shape.json_schema is not None or shape.json_object:
        return _json({"type": "object"} if shape.json_schema is None else shape.json_schema)
    if shape.choice:
        choices = (json.dumps(each, ensure_ascii=False) for each in shape.choice)
        return {"lark_grammar": f"start: {' | '.join(choices)}"}
    if shape.regex:
        return {"lark_grammar": f"start: /{regex_to_lark(shape.regex)}/"}
    try:
        return {"lark_grammar": any_to_lark(shape.grammar or "")}
    except Exception as error:  # The library raises nothing narrower.
        raise PacelineError(f"the grammar is refused: {error}") from None


@lru_cache(maxsize=64)
def _try_out(grammars: str) -> None:
    command = [sys.executable, "-P", str(Path(__file__).with_name("trial.py"))]
    try:
        subprocess.run(
            command, input=grammars.encode(), capture_output=True, timeout=TRIAL_SECONDS, check=True
        )
    except subprocess.TimeoutExpired:
        raise PacelineError(
            f"the grammar or schema takes over {TRIAL_SECONDS} s to compile"
        ) from None
    except subprocess.CalledProcessError:
        raise PacelineError("the grammar or schema has too long a chain of definitions") from None

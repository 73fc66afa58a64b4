"""The grammar of tool calls, in the model's own syntax."""

import contextlib
from collections import defaultdict
from collections.abc import Mapping

from paceline.frontend.grammar.arguments import NeedsJson, RawArguments
from paceline.frontend.grammar.lark import ANY_TEXT, Lark, either, json_part, literal
from paceline.frontend.reply.syntax import HERMES, CallSyntax, Reading
from paceline.frontend.request.fields import Json


class CallGrammar:
    def __init__(self, lark: Lark, reading: Reading, schemas: Mapping[str, Json]) -> None:
        self._lark, self._syntax, self._one_call = lark, reading.calls, reading.one_call
        self._bodies = {
            name: self._body(name, schemas[name], tool.strict)
            for name, tool in reading.tools.items()
        }

    def only(self) -> str:
        """Calls and nothing else."""
        lark, syntax = self._lark, self._syntax
        call = self._call("")
        return f"{lark.form(syntax.opening)} {call} {self._more(call)}"

    def among_text(self) -> str:
        """Any text, in which whatever starts as a call goes on as one."""
        lark, syntax, tag = self._lark, self._syntax, self._syntax.tag
        if syntax.opening:
            call = self._call("")
            rest = f"{lark.form(syntax.opening.removeprefix(tag))} {call} {self._more(call)}"
        else:
            rest = self._call(tag)
        starts = [f"{lark.text_until(tag)} {rest}"]
        for head in syntax.loose_heads:
            start, _, end = head.partition("{name}")
            own = {name: body for name, (used, body) in self._bodies.items() if used is syntax}
            if rests := [f"{literal(name)} {lark.form(end)} {body}" for name, body in own.items()]:
                starts.append(f"{lark.text_until(start)} {either(rests)}")
        return f"{either(starts)}* {ANY_TEXT}"

    def _more(self, call: str) -> str:
        again = "" if self._one_call else f"({self._lark.form(self._syntax.between)} {call})*"
        return f"{again} {self._lark.form(self._syntax.closing)}"

    def _call(self, written: str) -> str:
        """`written` is how much of its head has come already."""
        lark, calls = self._lark, defaultdict[str, list[str]](list)
        for name, (syntax, body) in self._bodies.items():
            ends = defaultdict[str, list[str]](list)
            for head in syntax.heads or syntax.loose_heads:
                start, slot, end = head.removeprefix(written).partition("{name}")
                ends[start].append(lark.form(end) or '""')
            for start, each in ends.items():
                calls[start].append(
                    f"{literal(name) * bool(slot)} {lark.rule(either(each))} {body}"
                )
        # Grouped by how they start, as the parser allows only so many ways on from one place.
        return lark.rule(either([f"{lark.form(s)} {either(each)}" for s, each in calls.items()]))

    def _body(self, name: str, schema: Json, strict: bool) -> tuple[CallSyntax, str]:
        """All that follows the head. If tags cannot keep to the schema, JSON does."""
        lark, syntax, arguments = self._lark, self._syntax, ""
        if syntax.pairs or syntax.quote:
            with contextlib.suppress(NeedsJson):
                arguments = RawArguments(lark, syntax, schema, strict).grammar()
        if not arguments:
            syntax = HERMES if syntax.pairs else syntax
            arguments = lark.part(json_part(schema, lenient=not strict))
        if syntax.envelope:
            opening = literal(f'{{"name": "{name}", "{syntax.envelope}": ')
            call_id = f"""({lark.form(', "id": "{id}"')})?""" * syntax.has_id
            arguments = f'{opening} {arguments} {call_id} "}}"'
        return syntax, lark.rule(f"{arguments} {lark.form(syntax.tail)}")

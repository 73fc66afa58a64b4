"""Pieces of a grammar in llguidance's Lark, for one tokenizer."""

import json
import re

from paceline.frontend.prompt.tokenizer import Tokenizer
from paceline.frontend.reply.syntax import TAG
from paceline.frontend.request.fields import Json

ANY_TEXT = "/(?s:.*)/"
# With free whitespace a small model can write nothing else, and the grammar can force little.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
# Templates of one family differ in their line breaks, and in the space before a list.
_PIECE = re.compile(rf"({TAG.pattern[1:-1]}|{{id}}|\n| (?=\[))")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(choices: list[str]) -> str:
    return f"({' | '.join(choices)})"


def json_part(schema: Json, lenient: bool = False) -> Json:
    return {"json_schema": schema | {"x-guidance": _ONE_LINE | {"lenient": lenient}}}


class Lark:
    """Each method returns an expression, and notes the rules and other grammars that it needs."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.rules: list[str] = []
        self.parts: dict[str, Json] = {}

    def rule(self, body: str, name: str = "rule", options: str = "") -> str:
        """With a name in capitals, it is one lexeme."""
        name += str(len(self.rules))
        self.rules.append(f"{name}{options}: {body}")
        return name

    def part(self, grammar: Json) -> str:
        self.parts[name := f"part{len(self.parts)}"] = grammar
        return f"@{name}"

    def tag(self, text: str) -> str:
        """Nothing for one that ends the reply, as the model may do wherever a grammar is met."""
        token = self.tokenizer.tag_id(text)
        if token in self.tokenizer.end_token_ids:
            return ""
        return literal(text) if token is None else f"<[{token}]>"

    def form(self, form: str, **words: str) -> str:
        def piece(text: str) -> str:
            if text == "{id}":
                return "/[a-zA-Z0-9]{9}/"
            if text in ("\n", " "):
                return f"{literal(text)}?"
            return self.tag(text) if TAG.fullmatch(text) else literal(text.format(**words))

        return " ".join(map(piece, filter(None, _PIECE.split(form))))

    def text_until(self, text: str) -> str:
        if (token := self.tokenizer.tag_id(text)) is None:
            return self.rule(f"{ANY_TEXT} {literal(text)}", options="[lazy]")
        return f"{ANY_TEXT} <[{token}]>"

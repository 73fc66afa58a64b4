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
_PIECE = re.compile(rf"({TAG.pattern[1:-1]}|{{id}}|{{key}}|\n| (?=\[))")
_SLOTS = {"{id}": "/[a-zA-Z0-9]{9}/", "{key}": "/[a-zA-Z0-9_.-]{1,64}/"}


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
        self._names: dict[str, str] = {}

    def rule(self, body: str, name: str = "rule", options: str = "") -> str:
        """With a name in capitals, it is one lexeme. Tools share what they have in common."""
        if (key := f"{name}{options}: {body}") not in self._names:
            self._names[key] = f"{name}{len(self.rules)}"
            self.rules.append(f"{self._names[key]}{options}: {body}")
        return self._names[key]

    def part(self, grammar: Json) -> str:
        name = self._names.setdefault(json.dumps(grammar), f"part{len(self.parts)}")
        self.parts[name] = grammar
        return f"@{name}"

    def tag(self, text: str) -> str:
        """Nothing for one that ends the reply, as the model may do wherever a grammar is met."""
        token = self.tokenizer.tag_id(text)
        if token in self.tokenizer.end_token_ids:
            return ""
        return literal(text) if token is None else f"<[{token}]>"

    def form(self, form: str, **words: str) -> str:
        def piece(text: str) -> str:
            if text in _SLOTS:
                return literal(words[text[1:-1]]) if text[1:-1] in words else _SLOTS[text]
            if text in ("\n", " "):
                return f"{literal(text)}?"
            return self.tag(text) if TAG.fullmatch(text) else literal(text)

        return " ".join(map(piece, filter(None, _PIECE.split(form))))

    def text_until(self, text: str) -> str:
        if (token := self.tokenizer.tag_id(text)) is None:
            return self.rule(f"{ANY_TEXT} {literal(text)}", options="[lazy]")
        return f"{ANY_TEXT} <[{token}]>"

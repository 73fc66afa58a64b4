"""A reply that the client has begun takes up its grammar where that text leaves off."""

import re

from llguidance import LLMatcher

from paceline.frontend.prompt.tokenizer import Tokenizer
from paceline.frontend.reply.syntax import Reading
from paceline.frontend.request.chat import Chat
from paceline.frontend.request.options import StructuredOutputs
from paceline_workers.errors import PacelineError

_FENCE = re.compile(r"\A\s*(```(json)?\s*)?")
# A string, which may be unfinished, or else whitespace beside punctuation.
_STRING_OR_LAYOUT = re.compile(r'("(?:\\.|[^"\\])*+"?)|(?<=[\[\]{}:,])\s++|(?<!\s)\s++(?=[\]}:,])')


def grammar_prefix(
    tokenizer: Tokenizer,
    grammar: str,
    shape: StructuredOutputs | None,
    chat: Chat,
    reading: Reading,
) -> list[int]:
    """The tokens that bring `grammar` that far. Empty if the text only leads up to the answer."""
    if not shape or chat.must_call or reading.reasoning == "open":
        return []
    vocabulary, begun = tokenizer.for_grammars, chat.messages[-1].content
    if reading.thinking.opener in begun:
        begun = begun.partition(reading.thinking.closer)[2].lstrip()
    is_json = shape.json_schema is not None or bool(shape.json_object)
    if is_json:  # The grammar has no line breaks or indents.
        begun = _STRING_OR_LAYOUT.sub(r"\1", _FENCE.sub("", begun))
    tokens, matcher = vocabulary.greedy_tokenize(begun), LLMatcher(vocabulary, grammar, log_level=0)
    if matcher.is_error():  # The target says why.
        return []
    if (fitting := matcher.try_consume_tokens(tokens)) == len(tokens):
        return tokens
    if is_json and begun.startswith(("{", "[")):
        raise PacelineError(
            "the message to continue does not fit the schema, whose properties come in order, "
            f"from {vocabulary.decode_str(tokens[fitting:])[:40]!r}"
        )
    return []

"""A grammar for a model that has no tokenizer."""

from collections.abc import Callable
from itertools import count, islice, product
from string import ascii_letters

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from paceline_workers.requests import Request
from paceline_workers.target.grammar import Grammar
from paceline_workers.target.logits_processor import LogitsProcessor


class _Letters:
    """The shortest strings of letters, and then an end token."""

    bos_token_id = None

    def __init__(self, size: int) -> None:
        strings = (each for length in count(1) for each in product(ascii_letters, repeat=length))
        self.tokens = [*("".join(each).encode() for each in islice(strings, size - 1)), b"<end>"]
        self.eos_token_id, self.special_token_ids = size - 1, [size - 1]

    def __call__(self, text: bytes) -> list[int]:
        return [self.tokens.index(bytes([byte])) for byte in text]


def inside_a_string(vocab_size: int) -> Callable[[Request], LogitsProcessor]:
    """The rest of a JSON string. Every row needs a mask, and hardly any draft is forbidden."""
    vocabulary = LLTokenizer(TokenizerWrapper(_Letters(vocab_size)))
    grammar = LLMatcher.grammar_from_regex(r'[^"\\\x00-\x1F\x7F]*"')

    def logits_processor(request: Request) -> LogitsProcessor:
        return LogitsProcessor(
            request, vocab_size, Grammar(LLMatcher(vocabulary, grammar), vocab_size)
        )

    return logits_processor

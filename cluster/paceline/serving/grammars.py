"""Compiling a request's grammar in the target's process, away from the engine's thread."""

import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from weakref import WeakValueDictionary

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from paceline.frontend.prompt.tokenizer import Tokenizer
from paceline_workers.checkpoints.targets import TargetConfig
from paceline_workers.errors import PacelineError
from paceline_workers.requests import Request
from paceline_workers.target.grammar import Grammar
from paceline_workers.target.logits_processor import LogitsProcessor


class GrammarCompiler:
    def __init__(self, config: TargetConfig) -> None:
        self._config, self._threads = config, ThreadPoolExecutor(16)
        self._turns = WeakValueDictionary[str, asyncio.Lock]()

    @cached_property
    def _vocabulary(self) -> LLTokenizer:
        return Tokenizer(self._config).for_grammars

    def warm_up(self) -> None:
        with contextlib.suppress(PacelineError):  # Requests that need it will hear why.
            _ = self._vocabulary

    async def logits_processor(self, request: Request) -> LogitsProcessor:
        """A group has one thread at a time, and leaves the rest to others."""
        async with self._turns.setdefault(request.group or request.id, asyncio.Lock()):
            return await asyncio.wrap_future(self._threads.submit(self._compile, request))

    def _compile(self, request: Request) -> LogitsProcessor:
        assert request.grammar
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._vocabulary, request.grammar, log_level=0, limits=limits)
        matcher.consume_tokens(list(request.grammar_prefix))
        # The first mask is the slowest. Some grammars cannot be stepped back, as drafts need.
        first = matcher.compute_logit_bias().find(200)
        if not matcher.is_accepting() or matcher.validate_tokens([first]):
            matcher.consume_token(first)
            matcher.rollback(1)
        if matcher.is_error():
            raise PacelineError(f"the grammar or schema is refused: {matcher.get_error()}")
        grammar = Grammar(matcher, self._config.vocab_size)
        processor = LogitsProcessor(request, self._config.vocab_size, grammar)
        grammar.seconds = 0.0  # Replaying a resumed request's output has kept nobody waiting.
        return processor

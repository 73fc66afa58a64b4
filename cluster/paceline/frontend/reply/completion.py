"""One request's commits turned into the events that every dialect is written from."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Literal

from paceline.errors import Overloaded, Unavailable
from paceline.frontend.prompt.tokenizer import Tokenizer
from paceline.frontend.reply.account import Account
from paceline.frontend.reply.parser import Part, ReplyParser
from paceline.frontend.reply.stops import StopScanner
from paceline.frontend.reply.syntax import Call, Reading
from paceline.frontend.request.options import Options
from paceline_workers.errors import PacelineError
from paceline_workers.prediction import PredictionMatcher
from paceline_workers.requests import Commit, Logprobs, Request


@dataclass
class Delta:
    index: int
    parts: list[Part] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    part_counts: list[int] = field(default_factory=list)
    """How many of the parts came with each token. Any others came with the end."""
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None
    stop_reason: str | int | None = None
    """The stop string or stop token of the request's own that ended it."""

    @property
    def size(self) -> int:
        """Its tokens, and one more for the end."""
        return len(self.token_ids) + bool(self.finish_reason)

    @property
    def text(self) -> str:
        return self._joined("content")

    @property
    def reasoning(self) -> str:
        return self._joined("reasoning")

    @property
    def calls(self) -> list[Call]:
        """Those that begin in this delta, with as much of their arguments as it holds."""
        return [Call(name, "".join(texts)) for name, *texts in self._by_call()[1:]]

    @property
    def more_arguments(self) -> str:
        """Of a call that began in an earlier delta."""
        return "".join(self._by_call()[0])

    def extend(self, later: "Delta") -> None:
        self.parts += later.parts
        self.token_ids += later.token_ids
        self.part_counts += later.part_counts
        self.logprobs += later.logprobs
        self.prompt_logprobs += later.prompt_logprobs
        self.finish_reason, self.stop_reason = later.finish_reason, later.stop_reason

    def take(self, size: int) -> "Delta":
        """Splits off its start, which is what a delta of that size would have held."""
        ends = size > len(self.token_ids)
        lengths = {
            "parts": len(self.parts) if ends else sum(self.part_counts[:size]),
            "prompt_logprobs": len(self.prompt_logprobs) if size else 0,
        } | dict.fromkeys(("token_ids", "part_counts", "logprobs"), size)
        start = Delta(self.index)
        for name, length in lengths.items():
            setattr(start, name, getattr(self, name)[:length])
            del getattr(self, name)[:length]
        if ends:
            start.finish_reason, start.stop_reason = self.finish_reason, self.stop_reason
            self.finish_reason = self.stop_reason = None
        return start

    def _joined(self, kind: str) -> str:
        return "".join(p.text for p in self.parts if p.kind == kind)

    def _by_call(self) -> list[list[str]]:
        texts: list[list[str]] = [[]]
        for kind, text in self.parts:
            if kind == "call":
                texts.append([text])
            elif kind == "arguments":
                texts[-1].append(text)
        return texts


class Completion:
    """Reads token by token, so a stop inside an accepted block ends it as plain decoding would."""

    def __init__(
        self,
        index: int,
        request: Request,
        commits: AsyncGenerator[list[Commit], None],
        tokenizer: Tokenizer,
        options: Options,
        reading: Reading,
        on_end: Callable[[Account], object],
    ) -> None:
        self.index, self.request, self.account = index, request, Account(request)
        self.reasoning_tokens = 0
        self.prediction = PredictionMatcher(request.prediction) if request.prediction else None
        self._commits, self._tokenizer = commits, tokenizer
        self._options, self._on_end = options, on_end
        self._decode = tokenizer.stream(
            request.prompt[-1], reading.tags, options.skip_special_tokens
        )
        self._scanner, self._parser = StopScanner(options.stop), ReplyParser(reading)
        self._undecoded: list[int] = []

    async def deltas(self) -> AsyncGenerator[Delta, None]:
        """Runs the request. Closing this, or reaching a stop string, aborts it in the engine."""
        try:
            async with aclosing(self._commits):
                async for commits in self._commits:
                    delta = self._read(commits)
                    yield delta
                    if delta.finish_reason:
                        return
            raise Unavailable("the target ended the request before it was finished")
        except Exception as error:
            self.account.ending = "rejected" if isinstance(error, Overloaded) else "error"
            raise
        finally:
            self._on_end(self.account)

    @property
    def _cut(self) -> bool:
        return bool(self._scanner.found) or self._parser.done

    def _read(self, commits: Sequence[Commit]) -> Delta:
        delta, account = Delta(self.index), self.account
        for commit in commits:
            if commit.error:
                raise PacelineError(commit.error)
            kept = 0
            while kept < len(commit.tokens) and self._options.max_tokens != 0 and not self._cut:
                parts = self._parts_of(commit.tokens[kept], account.tokens + kept)
                delta.parts += parts
                delta.part_counts.append(len(parts))
                kept += 1
            delta.token_ids += commit.tokens[:kept]
            delta.logprobs += commit.logprobs[:kept]
            delta.prompt_logprobs += commit.prompt_logprobs
            account.receive(kept)
            account.cached_tokens = account.cached_tokens or commit.cached_tokens
            if commit.round:
                account.rounds.append(replace(commit.round, accepted=kept - 1))
            if reason := "stop" if self._cut else commit.finish_reason:
                self._finish(delta, reason if kept else "length")
                break
        if self.prediction:
            self.prediction.extend(delta.token_ids)
        return delta

    def _parts_of(self, token: int, before: int) -> list[Part]:
        if token in self.request.stop_token_ids:
            return []
        decoded, reasoning = self._decode(token), self._parser.reasoning
        self._undecoded = [*self._undecoded, token] if decoded is None else []
        text = decoded or ""
        parts = self._parser.feed(
            text if before < self.request.min_tokens else self._scanner.feed(text)
        )
        self.reasoning_tokens += reasoning or self._parser.reasoning
        return parts

    def _finish(self, delta: Delta, reason: Literal["stop", "length"]) -> None:
        if not self._cut:
            delta.parts += self._parser.feed(
                self._scanner.held + self._tokenizer.decode(self._undecoded)
            )
        delta.parts += self._parser.finish()
        self.account.ending = reason
        called = self._parser.calls and not self._parser.broken_calls
        delta.finish_reason = "tool_calls" if reason == "stop" and called else reason
        own = (token for token in delta.token_ids[-1:] if token in self._options.stop_token_ids)
        delta.stop_reason = self._scanner.found or next(own, None)

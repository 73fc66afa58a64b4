"""One request's commits turned into text, usage and an account of its speculation."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

from paceline.errors import Unavailable
from paceline.frontend.stops import StopScanner
from paceline.frontend.tokenizer import Tokenizer
from paceline_workers.requests import Commit, FinishReason, Request, Round


@dataclass(frozen=True)
class Delta:
    text: str
    token_ids: list[int]
    finish_reason: FinishReason | None


class Completion:
    """Reads token by token, so a stop inside an accepted block ends it as plain decoding would."""

    def __init__(
        self,
        request: Request,
        commits: AsyncGenerator[list[Commit], None],
        tokenizer: Tokenizer,
        stops: Sequence[str],
    ) -> None:
        self.request = request
        self.token_count = 0
        self.rounds: list[Round] = []
        self._commits, self._tokenizer = commits, tokenizer
        self._decode = tokenizer.stream(after=request.prompt[-1])
        self._scanner = StopScanner(stops)
        self._undecoded: list[int] = []

    async def deltas(self) -> AsyncGenerator[Delta, None]:
        """Runs the request. Closing this, or reaching a stop string, aborts it in the engine."""
        async with aclosing(self._commits):
            async for commits in self._commits:
                delta = self._read(commits)
                yield delta
                if delta.finish_reason:
                    return
        raise Unavailable("the target ended the request before it was finished")

    async def whole(self) -> Delta:
        deltas = [delta async for delta in self.deltas()]
        token_ids = [token for delta in deltas for token in delta.token_ids]
        return Delta("".join(delta.text for delta in deltas), token_ids, deltas[-1].finish_reason)

    def _read(self, commits: list[Commit]) -> Delta:
        text, finish_reason = "", None
        token_ids: list[int] = []
        for commit in commits:
            kept = 0
            while kept < len(commit.tokens) and not self._scanner.stopped:
                text += self._scanner.feed(self._text_of(commit.tokens[kept]))
                kept += 1
            token_ids += commit.tokens[:kept]
            if commit.round:
                self.rounds.append(replace(commit.round, accepted=kept - 1))
            finish_reason = "stop" if self._scanner.stopped else commit.finish_reason
            if finish_reason:
                break
        if finish_reason and not self._scanner.stopped:
            text += self._scanner.held + self._tokenizer.decode(self._undecoded)
        self.token_count += len(token_ids)
        return Delta(text, token_ids, finish_reason)

    def _text_of(self, token: int) -> str:
        if token in self.request.stop_token_ids:
            return ""
        text = self._decode(token)
        self._undecoded = [*self._undecoded, token] if text is None else []
        return text or ""

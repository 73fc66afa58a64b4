"""One request's commits turned into text, usage and an account of its speculation."""

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace

from paceline.errors import Overloaded, Unavailable
from paceline.frontend.account import Account
from paceline.frontend.stops import StopScanner
from paceline.frontend.tokenizer import Tokenizer
from paceline_workers.requests import Commit, FinishReason, Request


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
        on_end: Callable[[Account], object],
    ) -> None:
        self.request, self.account, self._on_end = request, Account(request), on_end
        self._commits, self._tokenizer = commits, tokenizer
        self._decode = tokenizer.stream(after=request.prompt[-1])
        self._scanner = StopScanner(stops)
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

    async def whole(self) -> Delta:
        deltas = [delta async for delta in self.deltas()]
        token_ids = [token for delta in deltas for token in delta.token_ids]
        return Delta("".join(delta.text for delta in deltas), token_ids, deltas[-1].finish_reason)

    def _read(self, commits: list[Commit]) -> Delta:
        text, finish_reason, account = "", None, self.account
        token_ids: list[int] = []
        for commit in commits:
            kept, account.cached_tokens = 0, account.cached_tokens or commit.cached_tokens
            while kept < len(commit.tokens) and not self._scanner.stopped:
                text += self._scanner.feed(self._text_of(commit.tokens[kept]))
                kept += 1
            token_ids += commit.tokens[:kept]
            if commit.round:
                account.rounds.append(replace(commit.round, accepted=kept - 1))
            finish_reason = "stop" if self._scanner.stopped else commit.finish_reason
            if finish_reason:
                break
        if finish_reason and not self._scanner.stopped:
            text += self._scanner.held + self._tokenizer.decode(self._undecoded)
        account.receive(len(token_ids))
        account.ending = finish_reason or account.ending
        return Delta(text, token_ids, finish_reason)

    def _text_of(self, token: int) -> str:
        if token in self.request.stop_token_ids:
            return ""
        text = self._decode(token)
        self._undecoded = [*self._undecoded, token] if text is None else []
        return text or ""

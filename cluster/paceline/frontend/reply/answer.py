"""All that one call asks for: `n` completions of each of its prompts, as one stream."""

import asyncio
from collections.abc import AsyncGenerator, Sequence, Set
from contextlib import aclosing
from dataclasses import dataclass
from typing import get_args

from paceline.frontend.prompt.tokenizer import Tokenizer
from paceline.frontend.reply.completion import Completion, Delta
from paceline.frontend.request.fields import Json
from paceline.frontend.request.options import Options
from paceline_workers.requests import Mode


@dataclass
class Answer:
    id: str
    model: str
    options: Options
    tokenizer: Tokenizer
    completions: Sequence[Completion]
    unenforced: Set[str] = frozenset()
    """Keywords of its schemas that no grammar can hold a reply to."""

    @property
    def prompt_tokens(self) -> int:
        return sum(len(each.request.prompt) for each in self.completions[:: self.options.n])

    @property
    def cached_tokens(self) -> int:
        return sum(each.account.cached_tokens for each in self.completions[:: self.options.n])

    @property
    def output_tokens(self) -> int:
        return sum(each.account.tokens for each in self.completions)

    @property
    def reasoning_tokens(self) -> int:
        return sum(each.reasoning_tokens for each in self.completions)

    @property
    def speculation(self) -> Json:
        rounds = [verified for each in self.completions for verified in each.account.rounds]
        summary: Json = {
            "rounds": len(rounds),
            "drafted": sum(len(each.tokens) for each in rounds),
            "accepted": sum(each.accepted for each in rounds),
            "rounds_by_mode": {
                mode: sum(each.mode == mode for each in rounds) for mode in get_args(Mode)
            },
        }
        if self.options.speculation.trace:
            fields = ("start", "anchor", "tokens", "parents", "accepted")
            summary["trace"] = [{name: getattr(each, name) for name in fields} for each in rounds]
        return summary

    def deltas(self) -> AsyncGenerator[Delta, None]:
        """Runs them. Closing this, or the failure of one, aborts them all."""
        return self.completions[0].deltas() if len(self.completions) == 1 else self._merged()

    async def whole(self) -> list[Delta]:
        wholes = [Delta(each.index) for each in self.completions]
        async with aclosing(self.deltas()) as deltas:
            async for delta in deltas:
                wholes[delta.index].extend(delta)
        return wholes

    async def _merged(self) -> AsyncGenerator[Delta, None]:
        arrived = asyncio.Queue[Delta | Exception](len(self.completions))
        prefilled = [asyncio.Event() for _ in self.completions[:: self.options.n]]

        async def run(completion: Completion) -> None:
            prompt, sibling = divmod(completion.index, self.options.n)
            if sibling:  # It will find the first one's prompt cached.
                await prefilled[prompt].wait()
            try:
                async with aclosing(completion.deltas()) as deltas:
                    async for delta in deltas:
                        prefilled[prompt].set()
                        await arrived.put(delta)
            except Exception as error:
                await arrived.put(error)

        tasks, running = (
            [asyncio.create_task(run(c)) for c in self.completions],
            len(self.completions),
        )
        try:
            while running:
                if isinstance(delta := await arrived.get(), Exception):
                    raise delta
                running -= bool(delta.finish_reason)
                yield delta
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

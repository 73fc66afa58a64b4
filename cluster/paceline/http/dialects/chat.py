"""`/v1/chat/completions`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from pydantic import Field

from paceline.frontend.frontend import Frontend
from paceline.frontend.reply.answer import Answer
from paceline.frontend.reply.completion import Delta
from paceline.frontend.request.chat import Chat
from paceline.frontend.request.fields import Json
from paceline.frontend.request.options import MAX_TOP_LOGPROBS
from paceline.http.dialects.openai import OpenAIBody, OpenAIReply, StreamOptions
from paceline_workers.errors import PacelineError


class ChatBody(OpenAIBody, Chat):
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    echo: Literal[False] = False
    add_special_tokens: Literal[False] = False
    include_reasoning: Literal[True] = True
    verbosity: Literal["medium"] = "medium"
    modalities: list[Literal["text"]] = Field(default_factory=list)

    async def start(self, frontend: Frontend) -> "ChatReply":
        if self.top_logprobs and not self.logprobs:
            raise PacelineError("top_logprobs needs logprobs to be true")
        top = self.top_logprobs if self.logprobs else None
        options = self.options(max_tokens=self.max_completion_tokens, logprobs=top)
        return ChatReply(
            await frontend.chat(self, options), self.stream_options, self.return_token_ids
        )


class ChatReply(OpenAIReply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self, answer: Answer, stream_options: StreamOptions, return_token_ids: bool
    ) -> None:
        super().__init__(answer, stream_options, return_token_ids)
        self._calls = Counter[int]()

    def events(self, delta: Delta) -> Iterator[Json]:
        # OpenAI's client would never call them done, if they came with the reason.
        if delta.finish_reason and (delta.calls or delta.more_arguments):
            yield from super().events(replace(delta, finish_reason=None, stop_reason=None))
            delta = Delta(
                delta.index, finish_reason=delta.finish_reason, stop_reason=delta.stop_reason
            )
        yield from super().events(delta)

    def _content(self, delta: Delta, streamed: bool, first: bool) -> Json:
        message: Json = ({"role": "assistant"} if first else {}) | {"content": delta.text}
        if reasoning := delta.reasoning:  # Clients know it by one name or the other.
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if more := delta.more_arguments:
            last = {"index": self._calls[delta.index] - 1, "function": {"arguments": more}}
            message |= {"content": delta.text or None, "tool_calls": [last]}
        for call in delta.calls:
            number = self._calls[delta.index]
            self._calls[delta.index] += 1
            made = {
                "id": self.call_id("call", delta.index, number),
                "type": "function",
                "function": call._asdict(),
            }
            message.setdefault("tool_calls", []).append(
                made | ({"index": number} if streamed else {})
            )
            message["content"] = delta.text or None
        return {"delta" if streamed else "message": message, "logprobs": self._logprobs(delta)}

    def _logprobs(self, delta: Delta) -> Json | None:
        def entry(token: int, logprob: float) -> Json:
            data = self.answer.tokenizer.bytes_of(token)
            return {
                "token": self.answer.tokenizer.spell(token),
                "logprob": logprob,
                "bytes": list(data),
            }

        if self.answer.options.logprobs is None:
            return None
        entries = [
            entry(token, each.chosen) | {"top_logprobs": [entry(*other) for other in each.top]}
            for token, each in zip(delta.token_ids, delta.logprobs, strict=True)
        ]
        return {"content": entries}

"""`/v1/completions`."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from paceline.frontend.frontend import Frontend
from paceline.frontend.reply.answer import Answer
from paceline.frontend.reply.completion import Delta
from paceline.frontend.request.fields import Json
from paceline.frontend.request.options import MAX_TOP_LOGPROBS
from paceline.http.dialects.openai import OpenAIBody, OpenAIReply, StreamOptions
from paceline_workers.requests import Logprobs

_DEFAULT_MAX_TOKENS = 16
_Prompts = str | list[int] | list[str] | list[list[int]]


def _as_batch(prompt: Any) -> Any:
    def is_one(value: Any) -> bool:
        return isinstance(value, str) or (
            isinstance(value, list) and set(map(type, value)) <= {int}
        )

    if is_one(prompt):
        return [prompt]
    if not (isinstance(prompt, list) and all(map(is_one, prompt))):
        raise ValueError("must be a string or a list of token ids, or a list of those")
    return prompt


class CompletionBody(OpenAIBody):
    prompt: Annotated[list[Any], BeforeValidator(_as_batch, json_schema_input_type=_Prompts)]
    max_tokens: int | None = Field(None, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    add_special_tokens: bool = True

    async def start(self, frontend: Frontend) -> "TextReply":
        options = self.options(logprobs=self.logprobs, echo=self.echo)
        answer = await frontend.complete(
            self.prompt, options, _DEFAULT_MAX_TOKENS, self.add_special_tokens
        )
        return TextReply(answer, self.stream_options, self.return_token_ids, self.prompt)


class TextReply(OpenAIReply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(
        self,
        answer: Answer,
        stream_options: StreamOptions,
        return_token_ids: bool,
        prompts: Sequence[object] = (),
    ) -> None:
        super().__init__(answer, stream_options, return_token_ids)
        self._prompts, self._offsets = prompts, Counter[int]()

    def _content(self, delta: Delta, streamed: bool, first: bool) -> Json:
        answer, text, tokens = self.answer, delta.text, delta.token_ids
        scores: Sequence[Logprobs | None] = delta.logprobs
        if first and answer.options.echo:
            prompt = answer.completions[delta.index].request.prompt
            given = self._prompts[delta.index // answer.options.n]
            text = (
                given if isinstance(given, str) else answer.tokenizer.decode(prompt, False)
            ) + text
            tokens, scores = [*prompt, *tokens], [None, *delta.prompt_logprobs, *scores]
        if answer.options.logprobs is None:
            return {"text": text, "logprobs": None}
        spell, offsets = answer.tokenizer.spell, []
        for token in tokens:
            offsets.append(self._offsets[delta.index])
            # A character counts at its first byte.
            self._offsets[delta.index] += sum(b >> 6 != 2 for b in answer.tokenizer.bytes_of(token))
        tops = (
            each and {spell(t): value for t, value in (*each.top, (token, each.chosen))}
            for token, each in zip(tokens, scores, strict=True)
        )
        logprobs = {
            "tokens": list(map(spell, tokens)),
            "token_logprobs": [each and each.chosen for each in scores],
            "top_logprobs": list(tops),
            "text_offset": offsets,
        }
        return {"text": text, "logprobs": logprobs}

"""Response bodies and stream chunks."""

import time
from collections.abc import Iterator
from typing import Any, get_args

from paceline.frontend.completion import Completion, Delta
from paceline.frontend.options import Options
from paceline_workers.requests import Mode

Json = dict[str, Any]


class TextReply:
    """In the shape of `/v1/completions`."""

    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, completion: Completion, options: Options) -> None:
        self.completion, self._options = completion, options
        self._header = {
            "id": f"{self.id_prefix}-{completion.request.id}",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, delta: Delta) -> Json:
        return self._header | {
            "object": self.whole_object,
            "choices": [self._choice(delta, self._whole_content(delta.text))],
            "usage": self._usage(),
            "speculation": self._speculation(),
        }

    def chunks(self, delta: Delta, include_usage: bool) -> Iterator[Json]:
        header = self._header | {"object": self.chunk_object}
        chunk = header | {"choices": [self._choice(delta, self._chunk_content(delta))]}
        if delta.finish_reason and include_usage:
            yield chunk
            chunk = header | {"choices": [], "usage": self._usage()}
        yield chunk | {"speculation": self._speculation()} if delta.finish_reason else chunk

    def _whole_content(self, text: str) -> Json:
        return {"text": text}

    def _chunk_content(self, delta: Delta) -> Json:
        return {"text": delta.text}

    def _choice(self, delta: Delta, content: Json) -> Json:
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": delta.finish_reason}
        return choice | {"token_ids": delta.token_ids} if self._options.return_token_ids else choice

    def _usage(self) -> Json:
        prompt, output = len(self.completion.request.prompt), self.completion.account.tokens
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": self.completion.account.cached_tokens},
        }

    def _speculation(self) -> Json:
        rounds = self.completion.account.rounds
        summary: Json = {
            "rounds": len(rounds),
            "drafted": sum(len(each.tokens) for each in rounds),
            "accepted": sum(each.accepted for each in rounds),
            "rounds_by_mode": {
                mode: sum(each.mode == mode for each in rounds) for mode in get_args(Mode)
            },
        }
        if self._options.speculation.trace:
            fields = ("start", "anchor", "tokens", "parents", "accepted")
            summary["trace"] = [{name: getattr(each, name) for name in fields} for each in rounds]
        return summary


class ChatReply(TextReply):
    """In the shape of `/v1/chat/completions`."""

    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _whole_content(self, text: str) -> Json:
        return {"message": {"role": "assistant", "content": text}}

    def _chunk_content(self, delta: Delta) -> Json:
        first = self.completion.account.tokens == len(delta.token_ids)
        return {"delta": ({"role": "assistant"} if first else {}) | {"content": delta.text}}

"""Request bodies."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from paceline.frontend.options import Fields, Options

# Clients send these by habit. Each is accepted at the value that asks for nothing.
_NEUTRAL: dict[str, Any] = {
    "n": 1,
    "best_of": 1,
    "echo": False,
    "logprobs": False,
    "top_logprobs": 0,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "min_p": 0,
    "min_tokens": 0,
    "stop_token_ids": [],
    "tools": [],
    "tool_choice": "none",
    "response_format": {"type": "text"},
    "store": False,
}


class StreamOptions(Fields):
    include_usage: bool = False


class Body(Options):
    default_max_tokens: ClassVar[int | None] = None

    stream: bool = False
    stream_options: StreamOptions | None = None
    user: str | None = None
    metadata: dict[str, str] | None = None

    @model_validator(mode="before")
    @classmethod
    def _drop_neutral(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        for name, neutral in _NEUTRAL.items():
            value = values.get(name)
            # 0 equals False, yet `logprobs: 0` asks for the chosen token's log-probability.
            same = value == neutral and isinstance(value, bool) == isinstance(neutral, bool)
            if value is not None and not same:
                raise ValueError(f"{name} is not supported yet; leave it out")
        return {name: value for name, value in values.items() if name not in _NEUTRAL}

    @model_validator(mode="after")
    def _check_stream(self) -> Self:
        if self.stream_options and not self.stream:
            raise ValueError("stream_options is only allowed when stream is true")
        return self


class Message(Fields):
    role: Literal["system", "user", "assistant"]
    content: str

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        texts = []
        for part in content:
            match part:
                case {"type": "text", "text": str(text)}:
                    texts.append(text)
                case _:
                    raise ValueError(
                        'only parts like {"type": "text", "text": "..."} are supported'
                    )
        return "\n".join(texts)

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_lists(cls, values: Any) -> Any:
        """A client that sends back a reply as it got it includes these."""
        if not isinstance(values, dict):
            return values
        return {
            k: v for k, v in values.items() if v != [] or k not in ("annotations", "tool_calls")
        }


class ChatBody(Body):
    messages: list[Message] = Field(min_length=1, max_length=4096)
    max_completion_tokens: int | None = Field(None, ge=1)

    @model_validator(mode="after")
    def _merge_limits(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens disagree; give one of them")
        self.max_tokens = self.max_tokens or self.max_completion_tokens
        return self


class CompletionBody(Body):
    default_max_tokens: ClassVar[int | None] = 16

    prompt: str | list[int]

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            (prompt,) = prompt
        ids = isinstance(prompt, list) and all(type(token) is int for token in prompt)
        if not (ids or isinstance(prompt, str)):
            raise ValueError(
                "must be a string or a list of token ids; batches are not supported yet"
            )
        return prompt


class DetokenizeBody(Fields):
    model: str | None = None
    tokens: list[int]
    return_token_strs: bool = False

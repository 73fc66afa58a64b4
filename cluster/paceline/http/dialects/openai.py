"""What OpenAI's completions and chat completions share."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from paceline.frontend.reply.answer import Answer
from paceline.frontend.reply.completion import Delta
from paceline.frontend.request.fields import Content, Fields, Json, Schema
from paceline.frontend.request.options import MAX_CHOICES, Choices, Options, SchemaOrText, Source
from paceline.http.dialects import Body, Reply
from paceline_workers.errors import PacelineError


class StreamOptions(Fields):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_event_ids: bool = Field(True, description="Without them, it cannot be resumed.")
    include_obfuscation: Literal[False] = False


class NamedSchema(Fields):
    name: str = ""
    description: str | None = None
    json_schema: Schema | None = Field(None, alias="schema")
    strict: bool = False

    def structured(self, kind: str) -> Json | None:
        if kind == "json_schema" and self.json_schema is None:
            raise PacelineError("a format of type json_schema needs a schema")
        if kind != "json_schema" and self.json_schema is not None:
            raise PacelineError(f"a format of type {kind} takes no schema")
        if kind == "json_schema":
            return {"json": self.json_schema}
        return {"json_object": True} if kind == "json_object" else None


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema = NamedSchema()


class Prediction(Fields):
    type: Literal["content"] = "content"
    content: Content


class OpenAIBody(Body):
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    prediction: Prediction | None = None
    return_token_ids: bool = False
    # vLLM's older names for `structured_outputs`.
    guided_json: SchemaOrText | None = None
    guided_regex: Source | None = None
    guided_choice: Choices | None = None
    guided_grammar: Source | None = None
    use_beam_search: Literal[False] = False
    store: Literal[False] = False

    @model_validator(mode="after")
    def _check_stream(self) -> Self:
        if "stream_options" in self.model_fields_set and not self.stream:
            raise ValueError("stream_options is only allowed when stream is true")
        return self

    def options(self, **translated: Any) -> Options:
        guided = (name for name in self.model_fields_set if name.startswith("guided_"))
        shape = {name.removeprefix("guided_"): getattr(self, name) for name in guided}
        if formatted := self.response_format.json_schema.structured(self.response_format.type):
            if shape:
                raise PacelineError(f"give response_format or guided_{min(shape)}, not both")
            shape = formatted
        prediction = self.prediction.content if self.prediction else None
        return super().options(
            n=self.n, prediction=prediction, structured_outputs=shape or None, **translated
        )


class OpenAIReply(Reply):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(
        self, answer: Answer, stream_options: StreamOptions, return_token_ids: bool
    ) -> None:
        super().__init__(answer)
        self._stream_options, self._return_token_ids = stream_options, return_token_ids
        self.has_ids = stream_options.include_event_ids
        self._started: set[int] = set()
        self._running = len(answer.completions)

    def whole(self, choices: Sequence[Delta]) -> Json:
        return self._header(self.whole_object) | {
            "choices": [self._choice(each, streamed=False) for each in choices],
            "usage": self._usage(),
            "speculation": self.answer.speculation,
        }

    def events(self, delta: Delta) -> Iterator[Json]:
        header, options = self._header(self.chunk_object), self._stream_options
        chunk = header | {"choices": [self._choice(delta, streamed=True)]}
        if options.continuous_usage_stats:
            chunk["usage"] = self._usage()
        self._running -= bool(delta.finish_reason)
        if not self._running and options.include_usage:
            yield chunk
            chunk = header | {"choices": [], "usage": self._usage()}
        yield chunk if self._running else chunk | {"speculation": self.answer.speculation}

    @abstractmethod
    def _content(self, delta: Delta, streamed: bool, first: bool) -> Json:
        """A choice's text and log-probabilities."""

    def _header(self, kind: str) -> Json:
        name = f"{self.id_prefix}-{self.answer.id}"
        return {"id": name, "object": kind, "created": self.created, "model": self.answer.model}

    def _choice(self, delta: Delta, streamed: bool) -> Json:
        content = self._content(delta, streamed, first=delta.index not in self._started)
        self._started.add(delta.index)
        ending = {"finish_reason": delta.finish_reason, "stop_reason": delta.stop_reason}
        ids = {"token_ids": delta.token_ids} if self._return_token_ids else {}
        return {"index": delta.index} | content | ending | ids

    def _usage(self) -> Json:
        answer = self.answer
        predicted = sum(len(each.request.prediction) for each in answer.completions)
        accepted = sum(each.prediction.accepted for each in answer.completions if each.prediction)
        return {
            "prompt_tokens": answer.prompt_tokens,
            "completion_tokens": answer.output_tokens,
            "total_tokens": answer.prompt_tokens + answer.output_tokens,
            "prompt_tokens_details": {"cached_tokens": answer.cached_tokens},
            "completion_tokens_details": {
                "reasoning_tokens": answer.reasoning_tokens,
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": predicted - accepted,
            },
        }

"""What a request may ask for, and within which limits."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, Strict, model_validator

from paceline.frontend.request.fields import Fields, Json, Schema
from paceline.router.policy import SpeculationOptions
from paceline_workers.requests import MAX_BUDGET

SpeculationMode = Literal["auto", "off", "chain", "tree"]
MAX_CHOICES, MAX_TOP_LOGPROBS, MAX_GRAMMAR_CHARACTERS = 128, 20, 2**16


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except RecursionError:
        raise ValueError("the schema nests too deeply") from None


_Stop = Annotated[str, Field(min_length=1, max_length=1024)]
Stops = Annotated[
    list[_Stop],
    Field(max_length=64),
    BeforeValidator(_listed, json_schema_input_type=_Stop | list[_Stop]),
]
Source = Annotated[str, Field(min_length=1, max_length=MAX_GRAMMAR_CHARACTERS)]
SchemaOrText = Annotated[Schema, BeforeValidator(_parsed, json_schema_input_type=Json | str)]
Choices = Annotated[list[Source], Field(min_length=1, max_length=4096)]


class Speculation(Fields):
    mode: SpeculationMode = "auto"
    budget: int | None = Field(None, ge=0, le=MAX_BUDGET)
    trace: bool = False

    @property
    def asked(self) -> SpeculationOptions:
        return SpeculationOptions(None if self.mode == "auto" else self.mode, self.budget)


class StructuredOutputs(Fields):
    json_schema: SchemaOrText | None = Field(None, alias="json")
    json_object: Literal[True] | None = None
    regex: Source | None = None
    choice: Choices | None = None
    grammar: Source | None = Field(None, description="Lark or GBNF.")

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        return self


class Sampled(Fields):
    """What a model's generation config may give defaults for."""

    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31, description="0 and -1 both mean no limit.")
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)


class Common(Sampled):
    """The options that every dialect spells alike."""

    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    min_tokens: int = Field(0, ge=0)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[Annotated[int, Strict(False)], Annotated[float, Field(ge=-100, le=100)]] = (
        Field(default_factory=dict, max_length=1024)
    )
    stop: Stops = Field(default_factory=list)
    stop_token_ids: list[int] = Field(default_factory=list, max_length=64)
    bad_words: list[Annotated[str, Field(pattern=r"\S", max_length=128)]] = Field(
        default_factory=list, max_length=1024
    )
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputs | None = None
    include_stop_str_in_output: Literal[False] = False
    best_of: Literal[1] = 1
    cache_salt: str = Field("", max_length=1024)
    priority: int = Field(0, ge=-(2**63), lt=2**63, description="Lower goes first.")
    speculation: Speculation = Speculation()


class Options(Common):
    """The one internal form."""

    max_tokens: int | None = Field(None, ge=0)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False
    prediction: str | None = None

    @model_validator(mode="after")
    def _check_echo(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("max_tokens must be at least 1, unless echo is true")
        return self

"""What a request may ask for, and within which limits."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    Strict,
    ValidationError,
    field_validator,
    model_validator,
)

from paceline.router.policy import Wish
from paceline_workers.errors import PacelineError, describe
from paceline_workers.requests import MAX_BUDGET

SpeculationMode = Literal["auto", "off", "chain", "tree"]


class Fields(BaseModel):
    """A JSON object in which a null means the default, and an unknown field is refused."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, values: Any) -> Any:
        if isinstance(values, dict):
            return {name: value for name, value in values.items() if value is not None}
        return values

    @classmethod
    def read(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise PacelineError(describe(error)) from None


class Speculation(Fields):
    mode: SpeculationMode = "auto"
    budget: int | None = Field(None, ge=0, le=MAX_BUDGET)
    trace: bool = False

    @property
    def wish(self) -> Wish:
        return Wish(None if self.mode == "auto" else self.mode, self.budget)


class Options(Fields):
    model: str | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31, description="0 and -1 both mean no limit.")
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    logit_bias: dict[Annotated[int, Strict(False)], Annotated[float, Field(ge=-100, le=100)]] = (
        Field(default_factory=dict, max_length=1024)
    )
    stop: list[Annotated[str, Field(min_length=1, max_length=1024)]] = Field(
        default_factory=list, max_length=64
    )
    cache_salt: str = Field("", max_length=1024)
    ignore_eos: bool = False
    speculation: Speculation = Speculation()
    return_token_ids: bool = False

    @field_validator("stop", mode="before")
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

"""Validated descriptions of what a checkpoint says about itself."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from paceline_workers.errors import PacelineError, describe


class Description(BaseModel):
    """Fields are named as in a Hugging Face config.json, so that an error names the user's key."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


D = TypeVar("D", bound=BaseModel)


def parse(kind: type[D], values: Any, source: Path) -> D:
    """Null values count as absent, as they do for transformers."""
    if isinstance(values, Mapping):
        values = {key: value for key, value in values.items() if value is not None}
    try:
        return kind.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        whole = first["type"] in ("missing", "value_error")
        found = "" if whole else f" (found {first['input']!r:.80})"
        raise PacelineError(f"{source}: {describe(error)}{found}") from None

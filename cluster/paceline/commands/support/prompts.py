"""Prompt files: JSON Lines with `prompt` and, optionally, `set` and `answer`."""

from collections import Counter
from pathlib import Path

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from paceline_workers.errors import PacelineError, describe

BUILT_IN = Path(__file__).parents[2] / "data" / "prompts.jsonl"


class Prompt(BaseModel):
    prompt: str = Field(min_length=1)
    set: str | None = None
    answer: str | int | FiniteFloat | None = None


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Those that are not blank, with their numbers."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise PacelineError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise PacelineError(
            f"{path} is not UTF-8 text ({error.reason}); save it as UTF-8"
        ) from None
    return [(number, line) for number, line in enumerate(lines, start=1) if line.strip()]


def read_prompts(path: Path, limit: int | None = None) -> list[Prompt]:
    """The sets take turns, so that the first `limit` prompts are as varied as the file allows."""
    seen: Counter[str | None] = Counter()
    turns = []
    for number, line in read_lines(path):
        try:
            prompt = Prompt.model_validate_json(line)
        except ValidationError as error:
            raise PacelineError(
                f"{path}, line {number}: {describe(error)}; "
                'each line should be like {"prompt": "Hi"}'
            ) from None
        seen[prompt.set] += 1
        turns.append((seen[prompt.set], number, prompt))
    if not turns:
        raise PacelineError(f"{path} holds no prompts")
    return [prompt for _, _, prompt in sorted(turns)][:limit]

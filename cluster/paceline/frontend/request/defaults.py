"""The sampling that a model's makers recommend."""

from pathlib import Path

from paceline.frontend.request.fields import Json
from paceline.frontend.request.options import Sampled
from paceline_workers.checkpoints.files import read_json
from paceline_workers.checkpoints.gguf_file import GgufFile
from paceline_workers.errors import PacelineError

_GGUF_NAMES = {"temperature": "temp", "repetition_penalty": "penalty_repeat"}


def read_defaults(source: Path) -> Json:
    if source.is_dir():
        stated = read_json(source := source / "generation_config.json", required=False)
    else:
        file = GgufFile(source)
        stated = {
            name: file.get(f"general.sampling.{_GGUF_NAMES.get(name, name)}", object, None)
            for name in Sampled.model_fields
        }
    return read_sampling({name: stated.get(name) for name in Sampled.model_fields}, source)


def read_sampling(values: Json, place: object) -> Json:
    try:
        return Sampled.read(values).model_dump(exclude_unset=True)
    except PacelineError as error:
        raise PacelineError(f"{place}: {error}") from None

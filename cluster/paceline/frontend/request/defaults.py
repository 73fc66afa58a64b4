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
    try:
        read = Sampled.read({name: stated.get(name) for name in Sampled.model_fields})
    except PacelineError as error:
        raise PacelineError(f"{source}: {error}") from None
    return read.model_dump(exclude_unset=True)

"""From the name that a user gives to files on disk."""

import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import HFValidationError

from paceline_workers.errors import PacelineError

_TEXT_FILES = ["*.json", "*.jinja"]


def local_path(ref: str) -> Path | None:
    path = os.path.expanduser(ref)  # Unlike Path's, these two never raise for a strange name.
    return Path(path) if os.path.exists(path) else None


def locate(ref: str, weights: bool = True) -> Path:
    """A local folder or file, or a hub id downloaded. A model's own code is never fetched."""
    if path := local_path(ref):
        return path
    if ":" in ref:
        raise PacelineError(f"{ref!r} does not exist, and repo:QUANT names are not supported yet")
    patterns = [*_TEXT_FILES, "model*.safetensors"] if weights else _TEXT_FILES
    try:
        return Path(huggingface_hub.snapshot_download(ref, allow_patterns=patterns))
    except HFValidationError:
        raise PacelineError(f"{ref!r} is not an existing file or folder, nor a hub id") from None
    except OSError as error:
        reason = str(error).strip().partition("\n")[0]
        raise PacelineError(
            f"{ref!r} is not an existing file or folder, and the hub did not supply it: {reason}"
        ) from None


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    """The object in a JSON file; empty if the file is absent and not required."""
    if not required and not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise PacelineError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise PacelineError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise PacelineError(f"{path} does not hold a JSON object")
    return content

"""Reading and writing small files, with errors that name the cause."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from paceline_workers.errors import PacelineError


def refuse_lfs_pointer(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(32)
    except OSError as error:
        raise PacelineError(f"cannot read {path}: {error.strerror}") from None
    if start.startswith(b"version https://git-lfs"):
        raise PacelineError(f"{path} is a Git LFS pointer, not the file itself: run git lfs pull")


def read_text(path: Path) -> str:
    refuse_lfs_pointer(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise PacelineError(f"{path} is not UTF-8 text. Save it as that") from None


def read_json(path: Path, required: bool = True) -> dict[str, Any]:
    """The object in a JSON file; empty if the file is absent and not required."""
    if not required and not path.exists():
        return {}
    refuse_lfs_pointer(path)
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise PacelineError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise PacelineError(f"{path} does not hold a JSON object")
    return content


def config_file(path: Path) -> Path:
    """A folder's config.json, or such a file under any name."""
    return path / "config.json" if path.is_dir() else path


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """`path` holds either what it held before, or all of the new file."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        write(partial)
        partial.replace(path)
    except OSError as error:
        raise PacelineError(f"cannot write {path}: {error.strerror or error}") from None
    finally:
        partial.unlink(missing_ok=True)

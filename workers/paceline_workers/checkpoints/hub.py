"""From the name that a user gives to files on disk."""

import os
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import HFValidationError

from paceline_workers.checkpoints.gguf_file import SHARD
from paceline_workers.checkpoints.safetensors_files import UNINDEXED, indexed_files
from paceline_workers.errors import PacelineError

_TEXT_FILES = ["*.json", "*.jinja"]
# Small files whose presence changes what a drafter means.
_SIDE_FILES = ["mask_embedding.pt", "dflash_aux_heads.pt"]


def local_path(ref: str) -> Path | None:
    """The file or folder that a name means, if it is on this machine."""
    path = os.path.expanduser(ref)  # Unlike Path's, these never raise for a strange name.
    folder, _, quant = path.rpartition(":")
    if not os.path.exists(path):
        return _gguf_in(Path(folder), quant) if os.path.isdir(folder) else None
    found = Path(path)
    if found.is_dir() and not (found / "config.json").exists() and any(found.glob("*.gguf")):
        return _gguf_in(found, "")
    return found


def locate(ref: str, weights: bool = True) -> Path:
    """A Hugging Face folder or a GGUF file, downloaded if need be. A model's code never is."""
    if path := local_path(ref):
        return path
    try:
        return _download(ref, weights)
    except HFValidationError:
        raise PacelineError(f"{ref!r} is not an existing file or folder, nor a hub id") from None
    except OSError as error:
        reason = str(error).strip().partition("\n")[0]
        raise PacelineError(
            f"{ref!r} is not an existing file or folder, and the hub did not supply it: {reason}"
        ) from None


@cache
def _download(ref: str, weights: bool) -> Path:
    repo, _, quant = ref.partition(":")

    def fetch(patterns: list[str]) -> Path:
        return Path(huggingface_hub.snapshot_download(repo, allow_patterns=patterns))

    names = _list_files(repo)
    if quant or not ("config.json" in names and any(".safetensors" in name for name in names)):
        first = _choose_gguf(repo, names, quant)
        shards = [name for name in names if SHARD.sub("", name) == SHARD.sub("", first)]
        return fetch(shards) / first
    folder = fetch(_TEXT_FILES)
    return fetch([*(indexed_files(folder) or [UNINDEXED]), *_SIDE_FILES]) if weights else folder


def _list_files(repo: str) -> list[str]:
    """The hub's list, or without the hub, the files that have been downloaded."""
    try:
        return huggingface_hub.list_repo_files(repo)
    except HFValidationError:
        raise
    except Exception:  # Offline, unreachable or refusing. The next call says which.
        return _files_under(Path(huggingface_hub.snapshot_download(repo, allow_patterns="*.json")))


def _files_under(folder: Path) -> list[str]:
    return [str(path.relative_to(folder)) for path in folder.rglob("*")]


def _gguf_in(folder: Path, quant: str) -> Path:
    return folder / _choose_gguf(str(folder), _files_under(folder), quant)


def _choose_gguf(place: str, names: Iterable[str], quant: str) -> str:
    """The file, or first shard, whose name ends in `quant`. Without one, the only model there."""
    models: dict[str, str] = {}
    for name in sorted(names):
        if name.endswith(".gguf") and "mmproj" not in name:
            models.setdefault(SHARD.sub("", name).removesuffix(".gguf"), name)
    ending = re.compile(rf"(^|[-._/]){re.escape(quant.removesuffix('.gguf'))}$", re.IGNORECASE)
    matching = [stem for stem in models if not quant or ending.search(stem)]
    if quant and len(matching) > 1:  # Unsloth's UD-Q4_K_M is not what Q4_K_M asks for.
        matching = [stem for stem in matching if not stem[: -len(quant)].endswith("UD-")]
    if len(matching) == 1:
        return models[matching[0]]
    if not models:
        raise PacelineError(f"{place} holds no GGUF file" + ("" if quant else ", nor safetensors"))
    raise PacelineError(
        f"{place} has {len(matching) or 'no'} GGUF files{quant and f' for {quant}'}. "
        f"Write {place}:END, with the end of one of these names: {', '.join(matching or models)}"
    )

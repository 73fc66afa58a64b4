"""From the name that a user gives to files on disk."""

import fnmatch
import os
import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from huggingface_hub.errors import HFValidationError

from paceline_workers.checkpoints.gguf_file import SHARD, shard_names
from paceline_workers.checkpoints.repository import Repository, files_under
from paceline_workers.checkpoints.safetensors_files import INDEX, UNINDEXED, indexed_files
from paceline_workers.errors import PacelineError

_UNSHARDED = "model.safetensors"
# Beside config.json, all that is ever read from a folder. Each is optional here.
_TEXT_FILES = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    INDEX,
]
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
    except PacelineError:
        raise
    except Exception as error:  # The transport's errors have no narrower base.
        reason = _reason(error)
        raise PacelineError(
            f"{ref!r} is not an existing file or folder, and the hub did not supply it: {reason}"
        ) from None


@cache
def _download(ref: str, weights: bool) -> Path:
    name, _, quant = ref.partition(":")
    repo = Repository(name)
    if not quant:
        repo.fetch("config.json")
    if folder := repo.folder:
        repo.fetch(*_TEXT_FILES, *(_SIDE_FILES if weights else ()))
        if shards := indexed_files(folder):
            repo.fetch(*(shards if weights else ()))  # Opening it names any that is missing.
            return folder
        if weights and repo.fetch(_UNSHARDED):
            return folder
    # Only a listing shows GGUF files, or shards that have no index.
    files = list(repo.files())
    unindexed = fnmatch.filter(files, UNINDEXED)
    if folder and (unindexed or not (weights or any(map(_is_model, files)))):
        repo.fetch(*(unindexed if weights else ()))
        return folder
    return _download_gguf(repo, files, quant)


def _download_gguf(repo: Repository, files: list[str], quant: str) -> Path:
    try:
        first = _choose_gguf(repo.name, files, quant)
    except PacelineError:
        if not repo.refusal:
            raise
        if repo.offline or not (quant or repo.folder):
            raise repo.refusal from None
        if not quant.endswith(".gguf"):
            raise PacelineError(
                f"the hub gave {'' if quant else f'no {_UNSHARDED} and '}no listing of {repo.name} "
                f"({_reason(repo.refusal)}). For a GGUF file, write {repo.name}:ITS_WHOLE_NAME.gguf"
            ) from None
        first = quant
    if not repo.fetch(first) or not repo.folder:
        raise PacelineError(f"{repo.name} has no {first}")
    repo.fetch(*shard_names(first))
    return repo.folder / first


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def _is_model(file: str) -> bool:
    return file.endswith(".gguf") and "mmproj" not in file


def _gguf_in(folder: Path, quant: str) -> Path:
    return folder / _choose_gguf(str(folder), files_under(folder), quant)


def _choose_gguf(place: str, names: Iterable[str], quant: str) -> str:
    """The file, or first shard, whose name ends in `quant`. Without one, the only model there."""
    models: dict[str, str] = {}
    for name in sorted(names):
        if _is_model(name):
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

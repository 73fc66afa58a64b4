"""From the name that a user gives to files on disk."""

import fnmatch
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from huggingface_hub.errors import HFValidationError

from paceline_workers.checkpoints.files import read_json
from paceline_workers.checkpoints.gguf_file import SHARD, shard_names
from paceline_workers.checkpoints.lineage import may_be_eagle
from paceline_workers.checkpoints.pickles import PICKLED
from paceline_workers.checkpoints.quantized.config import MODELOPT
from paceline_workers.checkpoints.repository import Repository, files_under
from paceline_workers.checkpoints.safetensors_files import INDEX, UNINDEXED, indexed_files
from paceline_workers.errors import PacelineError

ADAPTER_CONFIG = "adapter_config.json"
_ADAPTER_WEIGHTS = "adapter_model.safetensors", "adapter_model.bin"
_UNSHARDED = "model.safetensors"
# Beside config.json, all that is ever read from a folder. Each is optional here.
_TEXT_FILES = [
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "chat_template.json",
    MODELOPT,
    INDEX,
]
# What older repositories have in place of tokenizer.json.
_VOCABULARY_FILES = ["vocab.json", "merges.txt", "added_tokens.json", "tokenizer.model"]
# Small files whose presence changes what a drafter means.
_SIDE_FILES = ["mask_embedding.pt", "dflash_aux_heads.pt"]
# Words in the names of drafters, which publishers put beside the model's own GGUF files.
_DRAFTER_WORD = re.compile(r"(?<![a-z0-9])(mtp|dflash|dspark|domino|eagle|draft)\d?(?![a-z])", re.I)
_TYPE_WORD = re.compile(r"(?<![a-z0-9])(i?q|b?f)\d", re.I)


def local_path(ref: str, drafter: bool = False) -> Path | None:
    """The file or folder that a name means, if it is on this machine."""
    path = os.path.expanduser(ref)  # Unlike Path's, these never raise for a strange name.
    folder, _, quant = path.rpartition(":")
    if not os.path.exists(path):
        return _gguf_in(Path(folder), quant, drafter) if os.path.isdir(folder) else None
    found = Path(path)
    if found.is_dir() and not (found / "config.json").exists() and any(found.glob("*.gguf")):
        return _gguf_in(found, "", drafter)
    return found


def locate(ref: str, weights: bool = True, drafter: bool = False) -> Path:
    """A Hugging Face folder or a GGUF file, downloaded if need be. A model's code never is.

    `drafter` says which to choose from GGUF files of both a model and its drafter.
    """
    if path := local_path(ref, drafter):
        return path
    with _asking_hub(ref):
        return _download(ref, weights, drafter)


def locate_adapter(ref: str) -> Path:
    """The weights that PEFT saved, beside their config. Downloaded if need be."""
    if not (folder := local_path(ref)):
        with _asking_hub(ref):
            repo = Repository(ref)
            fetched = repo.fetch(ADAPTER_CONFIG) and any(map(repo.fetch, _ADAPTER_WEIGHTS))
            if not fetched and repo.refusal:
                raise repo.refusal
            folder = repo.folder
    if folder and (folder / ADAPTER_CONFIG).is_file():
        for path in filter(Path.is_file, map(folder.joinpath, _ADAPTER_WEIGHTS)):
            return path
    raise PacelineError(
        f"{ref} is not a PEFT adapter, which is a folder with {ADAPTER_CONFIG} and "
        f"{' or '.join(_ADAPTER_WEIGHTS)}"
    )


@contextmanager
def _asking_hub(ref: str) -> Iterator[None]:
    try:
        yield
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
def _download(ref: str, weights: bool, drafter: bool) -> Path:
    name, _, quant = ref.partition(":")
    repo = Repository(name)
    if not quant:
        repo.fetch("config.json")
    if folder := repo.folder:
        repo.fetch(*_TEXT_FILES, *(_SIDE_FILES if weights else ()))
        if not (folder / "tokenizer.json").exists():
            repo.fetch(*_VOCABULARY_FILES)
        if shards := indexed_files(folder):
            repo.fetch(*(shards if weights else ()))  # Opening it names any that is missing.
            return folder
        if weights and repo.fetch(_UNSHARDED):
            return folder
        if weights and may_be_eagle(read_json(folder / "config.json")) and repo.fetch(PICKLED):
            return folder
    # Only a listing shows GGUF files, or shards that have no index.
    files = list(repo.files())
    unindexed = fnmatch.filter(files, UNINDEXED)
    if folder and (unindexed or not (weights or any(map(_is_model, files)))):
        repo.fetch(*(unindexed if weights else ()))
        return folder
    return _download_gguf(repo, files, quant, drafter)


def _download_gguf(repo: Repository, files: list[str], quant: str, drafter: bool) -> Path:
    try:
        first = _choose_gguf(repo.name, files, quant, drafter)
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
    """Not an image encoder, an importance matrix, or the `._` twin that macOS gives a file."""
    name = Path(file).name.lower()
    aside = "mmproj" in name or ("imatrix" in name and not _TYPE_WORD.search(name))
    return name.endswith(".gguf") and not (aside or name.startswith("."))


def _gguf_in(folder: Path, quant: str, drafter: bool) -> Path:
    return folder / _choose_gguf(str(folder), files_under(folder), quant, drafter)


def _choose_gguf(place: str, names: Iterable[str], quant: str, drafter: bool) -> str:
    """The file, or first shard, that `quant` names. Without one, the only model there."""
    models: dict[str, str] = {}
    for name in sorted(filter(_is_model, names)):
        models.setdefault(_stem(name), name)
    if not models:
        raise PacelineError(f"{place} holds no GGUF file" + ("" if quant else ", nor safetensors"))
    suitable = list(models) if _DRAFTER_WORD.search(quant) else _of_kind(models, drafter)
    matching = _matching(models, suitable, _stem(quant)) if quant else suitable
    if len(matching) == 1:
        return models[matching[0]]
    raise PacelineError(
        f"{place} has {len(matching) or 'no'} GGUF files{quant and f' for {quant}'}. "
        f"Write {place}:END, with the end of one of these names: {', '.join(matching or suitable)}"
    )


def _stem(name: str) -> str:
    return SHARD.sub("", name).removesuffix(".gguf")


def _of_kind(stems: Collection[str], drafter: bool) -> list[str]:
    """Names are only compared, since `Model-MTP` is a target and `mtp-Model-MTP` its drafter."""
    words = {stem: len(_DRAFTER_WORD.findall(stem)) for stem in stems}
    fewest = min(words.values())
    return [stem for stem in stems if (words[stem] > fewest) == drafter] or list(stems)


def _matching(stems: Collection[str], suitable: list[str], quant: str) -> list[str]:
    """By the strictest reading that finds any. Unsloth's UD-Q4_K_M is not what Q4_K_M asks for."""
    asked = re.escape(quant)
    readings = (
        (stems, f"^{asked}$"),
        (suitable, f"/{asked}$"),
        (suitable, f"[-._/](?<!UD-){asked}$"),
        (suitable, f"-{asked}$"),
        (suitable, f"(^|[-._/]){asked}[-./]"),
    )
    found = (list(filter(re.compile(pattern, re.I).search, among)) for among, pattern in readings)
    return next(filter(None, found), [])

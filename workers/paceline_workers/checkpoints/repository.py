"""One repository of the hub, read file by file.

A mirror may list nothing, or name another commit in its API than its files do, so a snapshot is
never asked for. A file's own response says which folder of the cache it belongs in.
"""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RevisionNotFoundError,
)

from paceline_workers.errors import PacelineError


class Repository:
    def __init__(self, name: str) -> None:
        """`name` is a hub id, which `@` and a branch, a tag or a commit may follow."""
        self.name = name
        self._id, _, revision = name.partition("@")
        self._revision = revision or constants.DEFAULT_REVISION
        self.folder: Path | None = None
        """Where the files fetched so far are."""
        self.refusal: Exception | None = None
        """Why the hub gave no files or no listing, and the cache had to do."""
        url = hub.hf_hub_url(self._id, "config.json", revision=self._revision)
        try:  # Asked once, because a download would try an absent hub again for half a minute.
            hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except RevisionNotFoundError:
            raise PacelineError(f"{self._id} has no revision {self._revision!r}") from None
        except Exception as error:  # The transport's errors have no narrower base.
            self.refusal = None if _is_absent(error) else error
        self.offline = self.refusal is not None

    def fetch(self, *files: str) -> bool:
        """Whether it has them all. A file that it may have, but fails to supply, is an error."""
        with ThreadPoolExecutor(8) as pool:
            folders = list(pool.map(self._fetch, files))
        for folder in filter(None, folders):
            if folder != (self.folder or folder):
                raise PacelineError(f"{self.name} changed while it was being fetched. Try again")
            self.folder = folder
        return all(folders)

    def files(self) -> Iterable[str]:
        """The hub's listing, or without one, the files in the cache."""
        if not self.offline:
            try:
                return hub.list_repo_files(self._id, revision=self._revision)
            except Exception as error:
                self.refusal = error
        root = Path(constants.HF_HUB_CACHE, f"models--{self._id.replace('/', '--')}")
        ref = root / "refs" / self._revision
        commit = ref.read_text() if ref.is_file() else self._revision
        return files_under(root / "snapshots" / commit)

    def _fetch(self, file: str) -> Path | None:
        try:
            path = hub.hf_hub_download(
                self._id, file, revision=self._revision, local_files_only=self.offline
            )
        except (HfHubHTTPError, LocalEntryNotFoundError) as error:
            cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else error
            if self.offline or _is_absent(cause):
                return None
            raise cause or error from None
        return Path(path).parents[file.count("/")]


def at_revision(ref: str, revision: str | None) -> str:
    """`REPO:Q4_K_M` becomes `REPO@REVISION:Q4_K_M`."""
    name, colon, quant = ref.partition(":")
    if revision and "@" in name:
        raise PacelineError(f"revision is set, but {ref} already names one")
    return f"{name}@{revision}{colon}{quant}" if revision else ref


def files_under(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*")]


def _is_absent(error: BaseException | None) -> bool:
    """The hub marks its 404. A mirror may not, and one on an object store says 403."""
    answered = isinstance(error, HfHubHTTPError) and error.response.status_code in (403, 404)
    return answered and not isinstance(error, GatedRepoError)

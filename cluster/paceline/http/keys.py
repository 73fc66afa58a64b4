"""API keys, and the file that names them.

Any text in that file may be a key, so a message about it gives a line and never quotes.
"""

import hashlib
import json
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import yaml
from pydantic import BaseModel, Field, ValidationError

from paceline_workers.errors import PacelineError

logger = logging.getLogger(__name__)

_MAX_BYTES = 2**20
_Limit = Annotated[
    int | None,
    Field(ge=1, le=10**12, description="a whole number from 1 to 10^12, in digits alone"),
]


class Key(BaseModel, frozen=True):
    """What a key's holder may do. The secret is not kept."""

    name: str = Field(
        pattern=r"^\w[\w .@+-]*$",
        max_length=64,
        description="up to 64 letters, digits, spaces and _.@+-, with a letter or digit first",
    )
    max_concurrent: _Limit = None
    tokens_per_minute: _Limit = None
    priority: int = Field(0, ge=-(2**31), lt=2**31, description="a whole number")
    shared_cache: bool = Field(False, description="true or false")

    def salt(self, given: str) -> str:
        """No salt that a client gives can lead into another key's cache."""
        parts = ["" if self.shared_cache else self.name, given]
        return _digest(json.dumps(parts).encode()) if any(parts) else ""


class _Entry(Key, frozen=True):
    key: str | None = Field(None, pattern=r"^[!-~]+$", description="ASCII text without spaces")
    key_sha256: str | None = Field(
        None, pattern=r"^[0-9a-fA-F]{64}$", description="64 hexadecimal digits"
    )


UNRESTRICTED = Key.model_construct(name="--api-key", shared_cache=True)
"""That of `--api-key`, and everyone's on a server without keys. No file can use its name."""


class KeyRing:
    """The keys in force."""

    def __init__(self, api_key: str | None, path: str | None) -> None:
        self.required, self.path = bool(api_key or path), path
        self.fault: str | None = None
        """Why the file, as it now is, cannot be used."""
        self._fixed = {hashed(api_key).removeprefix("sha256:"): UNRESTRICTED} if api_key else {}
        self._last_read = _read(path) if path else b"[]"
        self._load(self._last_read)

    def find(self, secrets: Iterable[str]) -> Key | None:
        """Digests are compared, so the time that this takes says nothing of any key."""
        if not self.required:
            return UNRESTRICTED
        found = (self._keys.get(_digest(each.encode("latin-1"))) for each in secrets if each)
        return next(filter(None, found), None)

    def reread(self) -> None:
        """The file must read the same twice, so that one which is half written is never used."""
        assert self.path
        try:
            before, self._last_read = self._last_read, _read(self.path)
            if before != self._last_read or (before == self._source and not self.fault):
                return
            self._load(before)
        except PacelineError as error:
            if str(error) != self.fault:
                logger.error("Keeping the old API keys: %s", error)
            self.fault = str(error)
        else:
            self.fault = None
            logger.info("The file of API keys has changed: there are now %d", len(self._keys))

    def _load(self, source: bytes) -> None:
        try:
            self._keys, self._source = self._fixed | _parse(source), source
        except PacelineError as error:
            raise PacelineError(f"{self.path}: {error}") from None
        self.named = {key.name: key for key in self._keys.values()}


def hashed(api_key: str) -> str:
    """`--api-key` in the form that may pass through Ray, which can log a runtime environment."""
    if re.fullmatch(r"sha256:[0-9a-f]{64}", api_key):
        return api_key
    return f"sha256:{_digest(api_key.encode())}"


def _digest(secret: bytes) -> str:
    return hashlib.sha256(secret).hexdigest()


def _read(path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(_MAX_BYTES + 1)
    except OSError as error:  # The path may be a key, given to the wrong option.
        raise PacelineError(f"cannot read the file named by api_keys: {error.strerror}") from None


def _parse(source: bytes) -> dict[str, Key]:
    """By digest. Values are taken as they are written, so the key 0123 is not a number."""
    if len(source) > _MAX_BYTES:
        raise PacelineError(f"the file is over the limit of {_MAX_BYTES} bytes")
    try:
        root = yaml.compose(source, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        marks = sorted({each.line + 1 for each in (error.context_mark, error.problem_mark) if each})
        raise PacelineError(
            f"line {' or '.join(map(str, marks))} is not valid YAML. Indent with spaces, and "
            "put quotes around a value with punctuation"
        ) from None
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError):
        raise PacelineError("this is not YAML in UTF-8") from None
    if not isinstance(root, yaml.SequenceNode):
        raise PacelineError("this must be a list of entries like - {name: ..., key: ...}, or []")
    keys, names = dict[str, Key](), set[str]()
    for node in root.value:
        entry = _entry(node)
        digest = _digest(entry.key.encode()) if entry.key else str(entry.key_sha256).lower()
        if digest in keys or entry.name in names:
            repeated = "key" if digest in keys else "name"
            raise _fault(node, f"an earlier entry has the same {repeated}")
        keys[digest] = Key(**entry.model_dump(include=set(Key.model_fields)))
        names.add(entry.name)
    return keys


def _entry(node: yaml.Node) -> _Entry:
    if not isinstance(node, yaml.MappingNode):
        raise _fault(node, "an entry must have a name and a key")
    values, fields = dict[str, yaml.Node](), _Entry.model_fields
    for name, value in node.value:
        if not isinstance(name, yaml.ScalarNode) or name.value not in fields:
            raise _fault(name, f"the field is unknown. The fields are {', '.join(fields)}")
        if values.setdefault(name.value, value) is not value:
            raise _fault(name, f"the entry has {name.value} twice")
    given = {name: each.value for name, each in values.items() if not each.tag.endswith(":null")}
    if "name" not in given or ("key" in given) == ("key_sha256" in given):
        raise _fault(node, "an entry must have a name, and one of key and key_sha256")
    for name in given.keys() & {"max_concurrent", "tokens_per_minute"}:
        if "." in str(given[name]):  # 10.000 would be read as 10.
            given[name] = ""
    try:
        return _Entry.model_validate(given)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        raise _fault(values[name], f"{name} must be {fields[name].description}") from None


def _fault(node: yaml.Node, complaint: str) -> PacelineError:
    return PacelineError(f"line {node.start_mark.line + 1}: {complaint}")

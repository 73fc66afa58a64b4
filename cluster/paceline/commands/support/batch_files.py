"""The two files of OpenAI's batch format. The output is also the record of what has been done."""

import fcntl
import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Literal

from pydantic import Field

from paceline.commands.support.prompts import read_lines
from paceline.frontend.request.fields import Fields, Json
from paceline.http.reading import parse_json
from paceline_workers.errors import PacelineError

_PREFIX = "paceline-"
_ROW_START = b'{"id": "' + _PREFIX.encode()


class BatchRequest(Fields):
    custom_id: str = Field(min_length=1)
    method: Literal["POST"] = "POST"
    url: str
    body: Json

    @property
    def id(self) -> str:
        """The same in every run, unless the request is edited."""
        text = json.dumps([self.custom_id, self.url, self.body], sort_keys=True)
        return _PREFIX + hashlib.sha256(text.encode()).hexdigest()[:32]


def read_requests(path: Path) -> dict[str, BatchRequest]:
    """By `custom_id`. What a body holds is checked when its turn comes."""
    requests: dict[str, BatchRequest] = {}
    for number, line in read_lines(path):
        try:
            request = BatchRequest.read(parse_json(line.encode(), "it"))
        except PacelineError as error:
            raise PacelineError(
                f"{path}, line {number}: {error}; each line should be like "
                '{"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {...}}'
            ) from None
        if requests.setdefault(request.custom_id, request) is not request:
            raise PacelineError(f"{path}, line {number}: custom_id {request.custom_id!r} is taken")
    if not requests:
        raise PacelineError(f"{path} holds no requests")
    return requests


class Results:
    """One line for each request that has ended, appended as it ends."""

    def __init__(self, file: BinaryIO, requests: Mapping[str, BatchRequest]) -> None:
        self._file = file
        self.statuses: dict[str, int | None] = {}
        """Of the requests that have a line."""
        file.seek(0)
        line = b"\n"
        for number, line in enumerate(file, start=1):
            if row := _row(line):
                self._recall(row, requests.get(row["custom_id"]), number)
            elif not line.endswith(b"\n") and _ROW_START.startswith(line[: len(_ROW_START)]):
                file.truncate(file.tell() - len(line))  # A kill cut it short.
                return
            elif line.strip():
                raise PacelineError(
                    f"{file.name}, line {number}, is not a batch's result. Name another file"
                )
        if not line.endswith(b"\n"):
            file.write(b"\n")

    def _recall(self, row: Json, request: BatchRequest | None, number: int) -> None:
        if request is None:
            return
        if str(row.get("id")).startswith(_PREFIX) and row["id"] != request.id:
            raise PacelineError(
                f"{self._file.name}, line {number}, answers another request with the custom_id "
                f"{request.custom_id!r}. Delete that line, or name another file"
            )
        self.statuses[request.custom_id] = (row["response"] or {}).get("status_code")

    def add(self, request: BatchRequest, status: int, body: Json) -> None:
        response = {"status_code": status, "request_id": body.get("id", request.id), "body": body}
        error = None if status == 200 else body["error"]
        row = {"id": request.id, "custom_id": request.custom_id, "response": response}
        try:
            self._file.write(json.dumps(row | {"error": error}).encode() + b"\n")
            self._file.flush()
        except OSError as fault:
            raise PacelineError(f"cannot write {self._file.name}: {fault.strerror}") from None
        self.statuses[request.custom_id] = status


def _row(line: bytes) -> Json | None:
    with suppress(ValueError, RecursionError):
        match row := json.loads(line):
            case {"custom_id": str(), "response": dict() | None}:
                return dict(row)
    return None


@contextmanager
def open_results(path: Path, requests: Mapping[str, BatchRequest]) -> Iterator[Results]:
    if path.exists() and not path.is_file():
        raise PacelineError(f"cannot write {path}: it must be an ordinary file")
    try:
        file = path.open("a+b")
    except OSError as error:
        raise PacelineError(f"cannot write {path}: {error.strerror}") from None
    try:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise PacelineError(f"another run is writing {path}") from None
        yield Results(file, requests)
    finally:
        with suppress(OSError):  # `add` has reported it.
            file.close()

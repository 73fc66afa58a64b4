"""The target's own answers with its features, written to disk as they are generated."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from paceline_workers.checkpoints.files import write_atomically
from paceline_workers.errors import PacelineError
from paceline_workers.requests import Plan, Request
from paceline_workers.target.engine import TargetEngine
from paceline_workers.target.features import Span
from paceline_workers.target.sequence import Sequence

BATCH = 32


@dataclass(frozen=True)
class Answer:
    tokens: Tensor
    """The prompt and the answer."""
    features: Tensor
    """One row for each token but the last."""
    prompt_length: int


class Corpus:
    """A folder with one file for each answered request, so that an interruption loses little."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise PacelineError(f"cannot make the folder {folder}: {error.strerror}") from None

    def __contains__(self, request: Request) -> bool:
        return self._path(request).exists()

    def read(self, request: Request) -> Answer:
        stored = load_file(self._path(request))
        return Answer(stored["tokens"], stored["features"], len(request.prompt))

    def output(self, request: Request) -> Tensor:
        """The answer's tokens alone, without reading its features."""
        with safe_open(self._path(request), framework="pt") as file:
            tokens: Tensor = file.get_tensor("tokens")
        return tokens[len(request.prompt) :].clone()

    def generate(self, engine: TargetEngine, requests: Iterable[Request]) -> Iterator[int]:
        """Answer the requests, yielding the number finished in each step."""

        def save(sequence: Sequence) -> None:
            features = engine.features.read([Span(sequence, range(sequence.cached))])
            assert features is not None
            tensors = {"tokens": torch.tensor(sequence.tokens), "features": features}
            write_atomically(self._path(sequence.request), lambda path: save_file(tensors, path))

        for request in requests:
            engine.add(request, Plan())
        while engine.sequences:
            yield sum(commit.finish_reason is not None for commit in engine.step(on_finish=save))

    def _path(self, request: Request) -> Path:
        return self.folder / f"{request.id}.safetensors"

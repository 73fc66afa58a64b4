"""The target's own answers with its features, written to disk as they are generated."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor

from paceline_workers.checkpoints.files import write_atomically
from paceline_workers.errors import PacelineError
from paceline_workers.requests import Plan, Request
from paceline_workers.target.engine import TargetEngine
from paceline_workers.target.features import FeatureStore, Span
from paceline_workers.target.sequence import Sequence

BATCH = 32
SUFFIX = ".safetensors"


@dataclass(frozen=True)
class Answer:
    tokens: Tensor
    """The prompt and the answer."""
    features: Tensor
    """One row for each token but the last. Those of a long prompt's start are left out."""
    prompt_length: int
    temperature: float = 0.0
    seed: int = 0

    @classmethod
    def of(cls, sequence: Sequence, features: FeatureStore, window: int, limit: int) -> Self:
        """Up to `limit` tokens of its output, with features from `window` positions earlier."""
        length, sampling = len(sequence.request.prompt), sequence.request.sampling
        tokens = sequence.tokens[: length + limit]
        rows = features.read([Span(sequence, range(max(0, length - window), len(tokens) - 1))])
        assert rows is not None
        return cls(torch.tensor(tokens), rows, length, sampling.temperature, sampling.seed % 2**64)

    @property
    def output(self) -> Tensor:
        return self.tokens[self.prompt_length :]

    @property
    def first(self) -> int:
        """The position of the first row of features."""
        return len(self.tokens) - 1 - len(self.features)


class Corpus:
    """A folder with one file for each answer, so that an interruption loses little."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds users' text.
        except OSError as error:
            raise PacelineError(f"cannot make the folder {folder}: {error.strerror}") from None

    def __contains__(self, name: str) -> bool:
        return self.path(name).exists()

    def path(self, name: str) -> Path:
        return self.folder / f"{name}{SUFFIX}"

    def write(self, name: str, answer: Answer) -> None:
        facts = {key: str(getattr(answer, key)) for key in ("prompt_length", "temperature", "seed")}
        data = save({"tokens": answer.tokens, "features": answer.features}, facts)
        write_atomically(self.path(name), lambda path: path.write_bytes(data))

    def read(self, name: str) -> Answer:
        """The file is mapped, so features cost nothing until they are used."""
        with safe_open(self.path(name), framework="pt") as file:
            facts = file.metadata()
            return Answer(
                file.get_tensor("tokens"),
                file.get_tensor("features"),
                int(facts["prompt_length"]),
                float(facts["temperature"]),
                int(facts["seed"]),
            )

    def generate(
        self, engine: TargetEngine, requests: Iterable[Request], window: int
    ) -> Iterator[int]:
        """Answer the requests, yielding the number finished in each step."""

        def keep(sequence: Sequence) -> None:
            self.write(
                sequence.id, Answer.of(sequence, engine.features, window, sequence.generated)
            )

        for request in requests:
            engine.add(request, Plan())
        while engine.sequences:
            yield sum(commit.finish_reason is not None for commit in engine.step(on_finish=keep))

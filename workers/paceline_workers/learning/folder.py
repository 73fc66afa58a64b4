"""The folder of `--learn`. It is all that the targets, the trainer and the drafters share."""

import hashlib
from pathlib import Path

from pydantic import BaseModel, NonNegativeInt, ValidationError

from paceline_workers.checkpoints.files import read_json, write_atomically
from paceline_workers.checkpoints.stack import FINAL_NORM
from paceline_workers.checkpoints.targets import TargetCheckpoint
from paceline_workers.errors import PacelineError, describe

FORMAT_VERSION = 1


class Progress(BaseModel):
    replies: NonNegativeInt = 0
    """Now stored."""
    tokens: NonNegativeInt = 0
    """Of all the replies that have ever been taken for training."""
    anchors: NonNegativeInt = 0
    """Trained on in the cycles that have ended, or passed over."""
    cycles: NonNegativeInt = 0
    step: NonNegativeInt = 0
    steps: NonNegativeInt = 0
    """In this cycle. 0 while it waits for replies."""
    promotions: NonNegativeInt = 0
    serving: float | None = None
    """Tokens a round on held-out replies, at the last comparison."""
    candidate: float | None = None


class State(BaseModel):
    format_version: int = FORMAT_VERSION
    model: str
    fingerprint: str
    beats: str | None = None
    """The configured drafter that the promoted one replaced."""
    counted_ns: int = 0
    """When the last reply that `progress.tokens` counts was written."""
    progress: Progress = Progress()


class LearningFolder:
    def __init__(self, path: str) -> None:
        self.path = folder = Path(path)
        self.state, self.lock = folder / "learning.json", folder / "trainer.lock"
        self.drafter, self.student = folder / "drafter.gguf", folder / "student.safetensors"
        self.replies = folder / "replies"

    def claim(self, name: str, target: TargetCheckpoint) -> None:
        """Make the folder, or check that it was made for this model."""
        fingerprint = _fingerprint(target)
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self.state.exists():
                self._check_empty()
                self.write(State(model=name, fingerprint=fingerprint))
            self.lock.touch()
        except OSError as error:
            raise PacelineError(f"cannot learn in {self.path}: {error.strerror}") from None
        if (state := self.read()).fingerprint != fingerprint:
            raise PacelineError(
                f"{self.path} holds what was learned from {state.model}, which is not the same "
                f"model as {name}. Give each model a folder of its own"
            )

    def read(self) -> State:
        if not self.state.exists():
            raise PacelineError(
                f"{self.state} is missing. Every node must see the same folder at {self.path}"
            )
        values = read_json(self.state)
        if (version := values.get("format_version")) != FORMAT_VERSION:
            raise PacelineError(
                f"{self.state} has format_version {version!r}, and this Paceline reads "
                f"{FORMAT_VERSION}. Upgrade, or learn in another folder"
            )
        try:
            return State.model_validate(values)
        except ValidationError as error:
            raise PacelineError(f"{self.state}: {describe(error)}") from None

    def write(self, state: State) -> None:
        text = state.model_dump_json(indent=2)
        write_atomically(self.state, lambda path: path.write_text(text, encoding="utf-8"))

    def _check_empty(self) -> None:
        for each in self.path.iterdir():
            if not each.name.startswith((".", "lost+found", self.state.name)):
                raise PacelineError(
                    f"cannot learn in {self.path}: it holds {each.name!r} and no "
                    f"{self.state.name}. Name a folder that is new or empty"
                )


def _fingerprint(target: TargetCheckpoint) -> str:
    """The same for a model however it is named or quantised, since norms are never quantised."""
    norm = target.weights[FINAL_NORM].bfloat16().float().numpy()
    sizes = f"{len(target.config.stack.layers)} {target.config.vocab_size}"
    return hashlib.sha256(sizes.encode() + norm.tobytes()).hexdigest()[:20]

"""What `learn` changes in loading: the target's taps, and a drafter that may be replaced."""

from dataclasses import replace
from pathlib import Path

from paceline.config import DRAFTER_OVERRIDES, Settings
from paceline.loading.models import Models, with_next_drafter
from paceline_workers.errors import PacelineError
from paceline_workers.learning.folder import LearningFolder
from paceline_workers.training.recipe import taps_for


def with_learning(models: Models, settings: Settings, folder: str) -> Models:
    """The target taps the student's layers from the start, so that a promotion needs no restart."""
    target = models.open_target()
    while models.taps not in ((), taps := taps_for(target.config)):
        refusal = PacelineError(
            f"learn reads the target's layers {list(taps)}, and the drafter {models.drafter} "
            f"reads {list(models.taps)}. Start from lookup, a small model, or a drafter that "
            "paceline train made"
        )
        models = with_next_drafter(models, settings, refusal)
    path = str(Path(folder).expanduser().absolute())
    LearningFolder(path).claim(models.target, target)
    # Of the drafters to fall back on, only the last is sure to read no other layers.
    return replace(models, taps=taps, learn=path, fallbacks=models.fallbacks[-1:])


def configured(models: Models) -> str:
    """Names the drafter that a learned one must beat."""
    return models.drafter or "+".join(models.sources)


def with_drafter(settings: Settings, models: Models, path: Path) -> tuple[Settings, Models]:
    """The sources stay. The overrides were meant for the configured drafter."""
    plain = settings.model_copy(update=dict.fromkeys(DRAFTER_OVERRIDES))
    return plain, replace(models, drafter=str(path), fallbacks=())

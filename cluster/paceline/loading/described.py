"""Models that are known only by their config.json, for plans and for timings on random weights."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from paceline.config import Settings
from paceline.loading.models import Models, choose_models
from paceline_workers.checkpoints.drafters import (
    MTP,
    DrafterCheckpoint,
    Overrides,
    describe_drafter,
    mtp,
    open_drafter,
)
from paceline_workers.checkpoints.drafters.small import as_drafter
from paceline_workers.checkpoints.files import config_file, read_json
from paceline_workers.checkpoints.formats import Maker, absent, format_named, weights_in
from paceline_workers.checkpoints.hub import local_path, locate
from paceline_workers.checkpoints.lineage import folder_format
from paceline_workers.checkpoints.safetensors_files import UNINDEXED
from paceline_workers.checkpoints.targets import (
    TargetCheckpoint,
    TargetConfig,
    folder,
    read_target_config,
)
from paceline_workers.checkpoints.targets.scaling import with_rope_scaling
from paceline_workers.errors import PacelineError


@dataclass(frozen=True)
class Described(Models):
    """Weights in a local file or folder are taken as they are."""

    weights: str | None = None
    """The target's format, if not its own."""
    make: Maker = absent

    def open_target(self) -> TargetCheckpoint:
        if _has_weights(self.target) and not self.weights:
            return super().open_target()
        described = self._describe(_find(self.target), self.weights)
        return with_rope_scaling(described, self.rope_scaling)

    def open_drafter(self, target: TargetConfig, overrides: Overrides) -> DrafterCheckpoint | None:
        if self.draft_model == MTP:
            if self.weights or not _has_weights(self.target):
                form = self.weights or folder.read_format(target.source)
                return mtp.describe(target, overrides, form, self.make)
        elif self.draft_model and not _has_weights(self.draft_model):
            if folder_format(read_json(config_file(path := _find(self.draft_model)))):
                return describe_drafter(path, target, overrides, self.make)
            return as_drafter(self._describe(path, None), target, overrides)
        elif self.draft_model and not _has_weights(self.target):  # It may have no tokenizer either.
            return open_drafter(self.draft_model, target, overrides)
        return super().open_drafter(target, overrides)

    def _describe(self, path: Path, named: str | None) -> TargetCheckpoint:
        config = read_target_config(path) if path.suffix == ".gguf" else folder.read_config(path)
        form, layers = named or folder.read_format(path), len(config.stack.layers)
        return TargetCheckpoint(config, weights_in(form, path, config.shapes(), layers, self.make))


def describe_models(
    settings: Settings, weights: str | None = None, make: Maker = absent
) -> Described:
    """In place of `resolve_models`. A model may also be the path of its config.json."""
    form = None if weights is None else format_named(weights)
    return choose_models(settings, partial(Described, weights=form, make=make))[0]


def _find(ref: str) -> Path:
    if ":" in ref and not local_path(ref):
        raise PacelineError(
            f"{ref!r} is not an existing file or folder. For a GGUF file on the hub, name the "
            f"model that it was made from, with --weights {ref.rpartition(':')[2]}"
        )
    return locate(ref, weights=False)


def _has_weights(ref: str) -> bool:
    path = _find(ref)
    return path.suffix == ".gguf" or bool(local_path(ref) and any(path.glob(UNINDEXED)))

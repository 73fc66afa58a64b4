"""Whether a small model's token ids mean what a target's do. Equal sizes prove nothing."""

from dataclasses import replace
from pathlib import Path

from paceline.loading.vocabulary import read_vocabulary
from paceline_workers.checkpoints.drafters import DrafterCheckpoint
from paceline_workers.checkpoints.drafters.small import SmallModelConfig
from paceline_workers.checkpoints.targets import TargetConfig
from paceline_workers.errors import PacelineError


def match_vocabularies(checkpoint: DrafterCheckpoint, target: TargetConfig) -> DrafterCheckpoint:
    """Ordinary tokens must have the same text. Added ones that do not are never drafted."""
    if not isinstance(config := checkpoint.config, SmallModelConfig):
        return checkpoint
    (ours, we_add), (theirs, they_add) = _texts(config.own.source), _texts(target.source)
    differing = {at for at in ours.keys() | theirs.keys() if ours.get(at) != theirs.get(at)}
    if ordinary := differing & ((ours.keys() - we_add) | (theirs.keys() - they_add)):
        at = min(ordinary)
        raise PacelineError(
            f"{config.own.source} cannot draft for {target.source}: {len(ordinary)} tokens differ, "
            f"such as id {at}, which is {ours.get(at)!r} to the first and {theirs.get(at)!r} to "
            "the second. Use a small model of the same family, or the lookup drafter"
        )
    shared = min(config.shared, max(ours) + 1, max(theirs) + 1)
    matched = config.model_copy(update={"shared": shared, "differing": frozenset(differing)})
    return replace(checkpoint, config=matched)


def _texts(source: Path) -> tuple[dict[int, str], set[int]]:
    """Each id's text, and the ids that were added to the learnt ones."""
    tokenizer = read_vocabulary(source).tokenizer
    texts = {at: text for text, at in tokenizer.get_vocab().items()}
    return texts, set(tokenizer.get_added_tokens_decoder())

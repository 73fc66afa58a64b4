"""What `--drafter` means: one choice if it names a drafter, and otherwise several, best first."""

from typing import NamedTuple

from paceline.loading.known import known_pair, small_sibling
from paceline_workers.checkpoints.drafters import MTP
from paceline_workers.checkpoints.targets import TargetConfig
from paceline_workers.drafter.sources import SOURCES
from paceline_workers.errors import PacelineError

AS_ASKED = "as asked"


class Choice(NamedTuple):
    drafter: str | None
    sources: tuple[str, ...]
    reason: str

    def __str__(self) -> str:
        return "+".join(filter(None, [self.drafter, *self.sources])) or "none"


def drafter_choices(asked: str | None, ref: str, target: TargetConfig) -> list[Choice]:
    """Where there are several, the last needs no model."""
    name, sources = split_drafter(asked or "default")
    if name != "default":
        return [Choice(None if name in ("", "none") else name, sources, AS_ASKED)]
    choices = []
    if pair := known_pair(ref, target):
        choices.append(Choice(pair.drafter, pair.sources, f"the known drafter of {pair.model}"))
    if target.has_mtp_head:
        choices.append(Choice(MTP, (), "the model's own MTP head"))
    if sibling := small_sibling(target):
        choices.append(Choice(sibling, ("lookup",), "a small model of the same family"))
    if asked:
        choices = [choice._replace(sources=sources) for choice in choices]
    reason = "no draft model could be used" if choices else "no draft model is known for it"
    return [*choices, Choice(None, tuple(dict.fromkeys(("lookup", *sources))), reason)]


def split_drafter(asked: str) -> tuple[str, tuple[str, ...]]:
    """`--drafter` as the part that names a model, which may be empty, and the sources after it."""
    parts, sources = asked.split("+"), list[str]()
    while parts and parts[-1] in SOURCES:
        sources.insert(0, parts.pop())
    name = "+".join(parts)
    if len(set(sources)) < len(sources):
        raise PacelineError(f"drafter {asked!r} names a source twice")
    if sources and parts and name in ("", "none"):
        raise PacelineError(
            f"drafter {asked!r}: +{sources[0]} must follow a drafter, as in default+{sources[0]}"
        )
    return name, tuple(sources)

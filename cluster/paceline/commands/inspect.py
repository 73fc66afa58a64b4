"""`paceline inspect`."""

from typing import Annotated

import typer

from paceline.commands.support.inspection import check_values, describe_drafter, describe_target
from paceline.commands.support.options import with_settings
from paceline.config import DRAFTER_OVERRIDES, Settings
from paceline.loading.pairing import match_vocabularies
from paceline_workers.checkpoints.drafters import MTP, Overrides, is_drafter, open_drafter
from paceline_workers.checkpoints.hub import locate
from paceline_workers.checkpoints.targets import open_target


@with_settings(*DRAFTER_OVERRIDES, model=False)
def inspect(
    settings: Settings,
    path: Annotated[
        str, typer.Argument(help="A drafter or target: a hub id, folder or file, or mtp.")
    ],
    target: Annotated[str | None, typer.Option(help="A model to check the pair against.")] = None,
) -> None:
    """Say what a checkpoint holds, and whether it is sound."""
    if target or path == MTP or settings.overrides != Overrides() or is_drafter(locate(path)):
        config = open_target(target).config if target else None
        checkpoint = open_drafter(path, config, settings.overrides)
        if config:
            checkpoint = match_vocabularies(checkpoint, config)
        check_values(checkpoint)
        pair = f", and fits {target}" if target else "; name a --target to check the pair"
        facts = describe_drafter(checkpoint) | {"Verdict": f"sound{pair}"}
    else:
        facts = describe_target(open_target(path)) | {
            "Verdict": "sound in its keys, shapes and types; the values were not read"
        }
    for name, fact in facts.items():
        print(f"{name + ':':<14}{fact}")

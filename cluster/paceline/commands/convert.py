"""`paceline convert`."""

import logging
from pathlib import Path
from typing import Annotated, Literal

import typer

from paceline.commands.support.inspection import check_values
from paceline.commands.support.options import check_gguf_output, with_settings
from paceline.config import DRAFTER_OVERRIDES, Settings
from paceline_workers.checkpoints.drafters import open_block_drafter
from paceline_workers.checkpoints.targets import open_target
from paceline_workers.errors import PacelineError

logger = logging.getLogger(__name__)


@with_settings(*DRAFTER_OVERRIDES, model=False)
def convert(
    settings: Settings,
    source: Annotated[str, typer.Argument(help="A block drafter: a hub id, folder or file.")],
    out: Annotated[Path, typer.Argument(help="The .gguf file to write.")],
    outtype: Annotated[
        Literal["bf16", "q8_0"], typer.Option(case_sensitive=False, help="The type of matrices.")
    ] = "bf16",
    heads: Annotated[
        Path | None, typer.Option(help="A file of heads under Lucebox's names, to embed.")
    ] = None,
    target: Annotated[str | None, typer.Option(help="A model to check the pair against.")] = None,
) -> None:
    """Write a block drafter of any format as one GGUF file, with its heads."""
    check_gguf_output(out)
    config = open_target(target).config if target else None
    checkpoint = open_block_drafter(source, config, settings.overrides, heads)
    if not checkpoint.config.taps:
        raise PacelineError(f"{source} does not say which layers it taps: name its --target")
    check_values(checkpoint)
    for doubt in checkpoint.doubts:
        logger.warning("%s", doubt)

    from paceline_workers.checkpoints.drafters.writer import write_gguf

    write_gguf(out, checkpoint, Path(source).name.removesuffix(".gguf") or out.stem, outtype)
    logger.info("Wrote %s (%.1f MB)", out, out.stat().st_size / 1e6)

"""`paceline train`."""

import logging
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from paceline.commands.support.options import check_gguf_output, progress_bar, with_settings
from paceline.commands.support.prompts import read_prompts
from paceline.config import Settings
from paceline_workers.errors import PacelineError
from paceline_workers.training.recipe import HeadKind, Recipe

logger = logging.getLogger(__name__)

_LOG_EVERY_SECONDS = 30


@with_settings("dtype", "quantization", "max_model_len", "cpu_threads")
def train(
    settings: Settings,
    prompts: Annotated[Path, typer.Option(help="JSON Lines with `prompt`, and optionally `set`.")],
    out: Annotated[Path, typer.Option(help="The .gguf file to write.")],
    max_prompts: Annotated[
        int | None, typer.Option(min=1, help="Use only this many, from each set in turn.")
    ] = None,
    max_tokens: Annotated[
        int, typer.Option(min=2, help="The most tokens in an answer.")
    ] = Recipe.answer_tokens,
    epochs: Annotated[float, typer.Option(help="Passes over the answers.")] = Recipe.epochs,
    layers: Annotated[
        int, typer.Option(min=1, max=16, help="The drafter's depth.")
    ] = Recipe.layers,
    block_size: Annotated[
        int, typer.Option(min=2, max=32, help="Drafts from one pass.")
    ] = Recipe.block_size,
    draft_vocab_size: Annotated[
        int, typer.Option(min=16, help="How many of the commonest tokens it can draft.")
    ] = Recipe.draft_vocab_size,
    head: Annotated[
        HeadKind, typer.Option(help="What corrects each draft for those before it.")
    ] = Recipe.head,
    keep_work: Annotated[
        bool, typer.Option("--keep-work", help="Keep the answers in OUT.work, to train on again.")
    ] = False,
) -> None:
    """Make a drafter for a model from the model's own answers. Run it again to resume."""
    texts = [prompt.prompt for prompt in read_prompts(prompts, max_prompts)]
    if not 0 < epochs <= 1000:
        raise PacelineError(f"--epochs must be above 0 and at most 1000, not {epochs}")
    check_gguf_output(out)
    recipe = Recipe(max_tokens, epochs, layers, block_size, draft_vocab_size, head)

    from paceline.commands.support.training import TrainingRun

    work = out.with_name(f"{out.name}.work")
    run = TrainingRun(settings, texts, recipe, work)
    with _progress("Answers", run.answered, len(run.requests)) as advance:
        for finished in run.generate():
            advance(finished, "")
    trainer = run.trainer()
    with _progress("Training steps", trainer.step, trainer.steps) as advance:
        for loss in trainer.train(run.checkpoint):
            advance(1, f", loss {loss:.2f}")
    if agreement := trainer.agreement(run.held_out()):
        shares = " ".join(f"{share:.2f}" for share in agreement)
        logger.info("Agreement with the target on held-out answers, by position: %s", shares)
    trainer.export(out, name=f"Drafter for {Path(run.models.name).name}")
    logger.info("Wrote %s (%.1f MB)", out, out.stat().st_size / 1e6)
    if not keep_work:
        shutil.rmtree(work)


@contextmanager
def _progress(name: str, done: int, total: int) -> Iterator[Callable[[int, str], None]]:
    """A bar on a terminal, and a line now and then in a log."""
    logger.info("%s: %d of %d%s", name, done, total, ", resuming" if done else "")
    logged_at = time.monotonic()

    def advance(count: int, note: str) -> None:
        nonlocal done, logged_at
        done += count
        bar.update(task, completed=done, description=name + note)
        if (
            bar.disable
            and count
            and (done == total or time.monotonic() - logged_at > _LOG_EVERY_SECONDS)
        ):
            logger.info("%s: %d of %d%s", name, done, total, note)
            logged_at = time.monotonic()

    with progress_bar() as bar:
        task = bar.add_task(name, total=total, completed=done)
        yield advance

"""`paceline train`."""

import asyncio
import gc
import logging
import math
import shlex
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console

from paceline.commands.support.bench.clients import local_client
from paceline.commands.support.bench.runs import (
    WARM_UP_TOKENS,
    Entrant,
    measure,
    parse_modes,
    warm_up,
)
from paceline.commands.support.bench.tables import speeds
from paceline.commands.support.options import check_gguf_output, progress_bar, with_settings
from paceline.commands.support.prompts import Prompt, read_prompts
from paceline.config import Settings
from paceline.frontend.request.options import Options
from paceline.loading.models import local_gpus
from paceline_workers.errors import PacelineError
from paceline_workers.training.recipe import QUICK, HeadKind, Recipe

if TYPE_CHECKING:
    from paceline.commands.support.training import TrainingRun

logger = logging.getLogger(__name__)

_LOG_EVERY_SECONDS = 30
_DEFAULT_MINUTES, _MOST_WRITTEN, _FEWEST_ANSWERS, _MOST_MEASURED = 30, 4000, 4, 12
_ANSWERING, _MEASURING, _MEASURING_SECONDS = 0.5, 0.12, 180  # Two shares of --minutes, and a cap.
# In up to so many minutes on a CPU, these options take their defaults from the quick recipe.
_QUICK_MINUTES, _QUICK_OPTIONS = 90, ("epochs", "layers", "block_size", "draft_vocab_size")


@with_settings("dtype", "quantization", "activation_dtype", "max_model_len", "cpu_threads")
def train(
    settings: Settings,
    context: typer.Context,
    prompts: Annotated[
        Path | None,
        typer.Option(
            help="JSON Lines with `prompt`, and optionally `set`. Default: the model writes them."
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The .gguf file to write. Default: drafter.gguf.")
    ] = None,
    minutes: Annotated[
        float | None,
        typer.Option(
            help=f"End in about this long. On a CPU, up to {_QUICK_MINUTES} also makes the "
            f"defaults those of a smaller drafter. Default: {_DEFAULT_MINUTES}, or no limit with "
            "--prompts or --max-prompts."
        ),
    ] = None,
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
    began = time.monotonic()
    texts = [prompt.prompt for prompt in read_prompts(prompts, max_prompts)] if prompts else None
    for name, value, most in (("epochs", epochs, 1000), ("minutes", minutes, 100_000)):
        if value is not None and not 0 < value <= most:
            raise PacelineError(f"--{name} must be above 0 and at most {most}, not {value}")
    check_gguf_output(out := out or Path("drafter.gguf"))
    if not (minutes or prompts or max_prompts):
        minutes = _DEFAULT_MINUTES
    seconds = 60 * minutes if minutes else math.inf
    recipe = Recipe(max_tokens, epochs, layers, block_size, draft_vocab_size, head)
    if seconds <= 60 * _QUICK_MINUTES and not local_gpus():
        given = [name for name in _QUICK_OPTIONS if _is_given(context, name)]
        chosen = {name: getattr(recipe, name) for name in (*given, "answer_tokens", "head")}
        recipe = replace(QUICK, **chosen)

    from paceline.commands.support.training import TrainingRun

    work = out.with_name(f"{out.name}.work")
    run = TrainingRun(settings, texts or max_prompts or _MOST_WRITTEN, recipe, work, minutes)
    if not run.checkpoint.exists():
        _answer(run, until=began + _ANSWERING * seconds)
    _distil(run, out, until=began + seconds - min(_MEASURING * seconds, _MEASURING_SECONDS))
    if not keep_work:
        shutil.rmtree(work)
    drafter = f"{out}+lookup"
    if unseen := run.unseen():
        gc.collect()
        served = settings.model_copy(update={"drafter": drafter})
        asyncio.run(_measure(served, unseen[:_MOST_MEASURED], max_tokens, until=began + seconds))
    else:
        logger.info("It trained on every prompt at hand, so none is left to measure it on")
    model = [settings.model] if settings.model else []
    print(shlex.join(["paceline", "serve", *model, "--drafter", drafter]))


def _is_given(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def _answer(run: "TrainingRun", until: float) -> None:
    answered = run.answered
    with _progress("Answers", answered, run.total) as advance:
        for finished in run.generate():
            answered += finished
            advance(finished, "", None)
            if time.monotonic() > until and answered >= _FEWEST_ANSWERS:
                logger.info("Stopping at %d answers, to leave time for training", answered)
                break


def _distil(run: "TrainingRun", out: Path, until: float) -> None:
    gc.collect()  # The target's engine has filled any GPU.
    trainer = run.trainer()
    with _progress("Training steps", trainer.step, trainer.steps) as advance:
        for loss in trainer.train(run.checkpoint, until):
            advance(1, f", loss {loss:.2f}", trainer.steps)
    if agreement := trainer.agreement(run.held_out()):
        shares = " ".join(f"{share:.2f}" for share in agreement)
        logger.info("Agreement with the target on held-out answers, by position: %s", shares)
    trainer.export(out, name=f"Drafter for {Path(run.models.name).name}")
    logger.info("Wrote %s (%.1f MB)", out, out.stat().st_size / 1e6)


async def _measure(
    settings: Settings, prompts: Sequence[Prompt], max_tokens: int, until: float
) -> None:
    """One request at a time, on as many of the prompts as the first shows there is time for."""
    options = Options.read({"max_tokens": max_tokens, "temperature": 0})
    async with local_client(settings, routed=True) as client:
        entrants = {word: Entrant(client, each) for word, each in parse_modes("off,auto").items()}
        began = time.monotonic()
        await warm_up(entrants, options)
        now = time.monotonic()
        affordable = (until - now) / ((now - began) * max(1, max_tokens / WARM_UP_TOKENS))
        prompts = prompts[: int(min(len(prompts), max(affordable, 1)))]
        logger.info("Measuring on %d prompts that it did not train on", len(prompts))
        runs = await measure(entrants, prompts, 1, options)
    Console(width=100).print(speeds(runs))


@contextmanager
def _progress(name: str, done: int, total: int) -> Iterator[Callable[[int, str, int | None], None]]:
    """A bar on a terminal, and a line now and then in a log. The total may be revised."""
    logger.info("%s: %d of %d%s", name, done, total, ", resuming" if done else "")
    logged_at = time.monotonic()

    def advance(count: int, note: str, revised: int | None) -> None:
        nonlocal done, total, logged_at
        done, total = done + count, revised or total
        bar.update(task, completed=done, total=total, description=name + note)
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

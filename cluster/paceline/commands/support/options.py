"""What the commands share: options made from the settings, progress bars, and output paths."""

import functools
import inspect
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from paceline.config import Settings, read_settings
from paceline_workers.errors import PacelineError

Command = Callable[..., None]


def with_settings(*names: str, model: bool = True) -> Callable[[Command], Command]:
    """Replace a command's first parameter, its `Settings`, with MODEL and the named options."""
    first = ["model"] if model else []

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            values = {name: arguments.pop(name) for name in (*first, *names)}
            given = {k: v for k, v in values.items() if v != Settings.model_fields[k].default}
            command(read_settings(given), **arguments)

        own = list(inspect.signature(command).parameters.values())[1:]
        parameters = [
            *map(_parameter, first),
            *(parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in own),
            *map(_parameter, names),
        ]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate


def _parameter(name: str) -> inspect.Parameter:
    field = Settings.model_fields[name]
    kind = typer.Argument if name == "model" else typer.Option
    # Typer takes no union, so a setting that is a string or a list is a repeated option.
    values = list[str] | None if name == "served_model_name" else field.annotation
    annotation = Annotated[values, kind(help=field.description)]  # type: ignore[valid-type]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation
    )


def whole_numbers(text: str, option: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise PacelineError(f"{option} takes whole numbers like 1,2,3, not {text!r}") from None


def check_writable(path: Path) -> None:
    """Before the long work, not after it."""
    if path.is_dir() or not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise PacelineError(
            f"cannot write {path}: it must be a file in an existing, writable folder"
        )


def check_gguf_output(path: Path) -> None:
    if path.suffix != ".gguf":
        raise PacelineError(f"the file to write must end in .gguf, and {path} does not")
    check_writable(path)


def progress_bar() -> Progress:
    console = Console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    # Seldom redrawn, as drawing takes time from the engine.
    return Progress(
        *columns, console=console, refresh_per_second=0.5, disable=not console.is_terminal
    )


def printable(text: str) -> str:
    """A model's text must not command the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text) if sys.stdout.isatty() else text

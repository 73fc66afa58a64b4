"""The `paceline` command."""

import sys

import typer

from paceline.commands.bench import bench
from paceline.commands.chat import chat
from paceline.commands.convert import convert
from paceline.commands.generate import generate
from paceline.commands.inspect import inspect
from paceline.commands.plan import plan
from paceline.commands.run_batch import run_batch
from paceline.commands.serve import config, serve
from paceline.commands.support.command_line import ModelCommand
from paceline.commands.train import train
from paceline.logs import configure_logging
from paceline_workers.errors import PacelineError

app = typer.Typer(
    help="An LLM serving cluster built around speculative decoding.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (serve, config, plan, chat, generate, run_batch, bench, train, convert, inspect):
    app.command(cls=None if command in (chat, convert, inspect) else ModelCommand)(command)


def main() -> None:
    configure_logging()
    try:
        app(prog_name="paceline")
    except PacelineError as error:
        sys.exit(f"paceline: {' '.join(str(error).split())}")

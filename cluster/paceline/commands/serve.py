"""`paceline serve`."""

from typing import Annotated

import typer

from paceline.commands.shared import with_settings
from paceline.config import API_KEY_VARIABLE, Settings
from paceline_workers.errors import PacelineError


@with_settings(*(name for name in Settings.model_fields if name != "model"))
def serve(
    settings: Settings,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 8000,
    address: Annotated[
        str | None, typer.Option(help="A Ray cluster to join. Default: a private one on loopback.")
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar=API_KEY_VARIABLE, help="The key that /v1 will require.")
    ] = None,
) -> None:
    """Serve a model behind OpenAI's API, until SIGINT or SIGTERM."""
    from paceline.deployments.launch import run

    if api_key is not None and not api_key.strip():
        raise PacelineError("--api-key is empty")
    run(settings, host, port, address, api_key)

"""`paceline serve`, and `paceline config`, which prints the same options as a file."""

from pathlib import Path
from typing import Annotated

import typer
import yaml

from paceline.commands.support.options import with_settings
from paceline.config import API_KEY_VARIABLE, Settings
from paceline.deployments.https import tls_options
from paceline.deployments.serve_config import serve_config
from paceline_workers.errors import PacelineError

_OPTIONS = [name for name in Settings.model_fields if name != "model"]
_HOST = typer.Option(help="The address to listen on. Default: 127.0.0.1.")
_PORT = typer.Option(min=1, max=65535, help="The port to listen on. Default: 8000.")
_CERTFILE = typer.Option(help="A PEM certificate, with which the port speaks only HTTPS.")
_KEYFILE = typer.Option(help="The certificate's key.")


@with_settings(*_OPTIONS)
def serve(
    settings: Settings,
    config: Annotated[
        Path | None, typer.Option(help="A Serve config file, in place of MODEL and its options.")
    ] = None,
    host: Annotated[str | None, _HOST] = None,
    port: Annotated[int | None, _PORT] = None,
    address: Annotated[
        str | None, typer.Option(help="A Ray cluster to join. Default: a private one on loopback.")
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(envvar=API_KEY_VARIABLE, help="The key that clients must give.")
    ] = None,
    ssl_certfile: Annotated[str | None, _CERTFILE] = None,
    ssl_keyfile: Annotated[str | None, _KEYFILE] = None,
) -> None:
    """Serve a model behind OpenAI's API, until SIGINT or SIGTERM."""
    from paceline.deployments.launch import run

    for name, value in (("api-key", api_key), ("host", host), ("address", address)):
        if value is not None and not value.strip():
            raise PacelineError(f"--{name} is empty")
    if config and settings.model_fields_set:
        raise PacelineError(
            f"with --config, put {min(settings.model_fields_set)} in the file's args"
        )
    tls = {"ssl_certfile": ssl_certfile, "ssl_keyfile": ssl_keyfile}
    run(config or settings, host, port, address, api_key, **tls)


@with_settings(*_OPTIONS)
def config(
    settings: Settings,
    host: Annotated[str, _HOST] = "127.0.0.1",
    port: Annotated[int, _PORT] = 8000,
    ssl_certfile: Annotated[str | None, _CERTFILE] = None,
    ssl_keyfile: Annotated[str | None, _KEYFILE] = None,
) -> None:
    """Print a config file for `serve deploy`, KubeRay or `paceline serve --config`."""
    tls = {"ssl_certfile": ssl_certfile, "ssl_keyfile": ssl_keyfile}
    values = serve_config(settings, host, port)
    values["http_options"] |= tls_options(tls, here=False)
    print(yaml.safe_dump(values, sort_keys=False), end="")

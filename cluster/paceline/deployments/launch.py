"""`paceline serve`: start or join Ray, serve, and on a signal leave nothing behind."""

import contextlib
import json
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from paceline.config import API_KEY_VARIABLE, Settings
from paceline.deployments.https import tls_options
from paceline.deployments.loopback import LOOPBACK, private_ray_environment
from paceline.deployments.serve_config import APPLICATION, CONTROLLER_OPTIONS
from paceline.frontend.preflight import resolve_models
from paceline.http.keys import KeyRing, hashed
from paceline.loading.choices import split_drafter
from paceline.loading.models import Models, local_gpus
from paceline.loading.placement import check_gpus
from paceline.logs import configure_logging
from paceline_workers.errors import PacelineError

if TYPE_CHECKING:
    from ray.serve.schema import ServeDeploySchema

logger = logging.getLogger(__name__)

_OBJECT_STORE_BYTES = 128 * 2**20  # Only small messages pass through Ray.
_PRIVATE_RAY_TUNING = {
    "RAY_AUTH_MODE": "token",  # Without it, any local user could run code in Ray.
    "RAY_worker_niceness": "0",  # By default, any other busy process starves the engines.
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",  # A busy replica can miss the usual 0.1.
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",  # A frozen one would never finish draining.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",  # Or a start that takes 15 s is ended.
    "PYTHONWARNINGS": "ignore::DeprecationWarning",
    # Whatever wakes up takes a core from the engines. So each replica has one event loop, not
    # three, Ray polls less often, and it gathers nothing for a dashboard that is not there.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "10000",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    # A message costs less by gRPC than through the object store, but is capped at 4 MB.
    "RAY_SERVE_USE_GRPC_BY_DEFAULT": "1",
    "RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH": str(2**31 - 1),
}


def run(
    source: Settings | Path,
    host: str | None,
    port: int | None,
    address: str | None,
    api_key: str | None,
    **tls: str | None,
) -> None:
    """`host`, `port` and Serve's options for `tls` take the place of a config file's."""
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        _interrupt_on_signals()
        os.environ.setdefault("RAY_DEDUP_LOGS", "0")  # It takes two requests' lines for one.
        if address is None:
            stack.enter_context(_private_environment())
        config = None
        http: dict[str, Any] = {"host": LOOPBACK, "port": 8000}
        if isinstance(source, Path):
            from paceline.deployments.config_file import read_config

            config = read_config(source)
            source, http = config.settings, config.schema.http_options.model_dump()
        http |= {"host": host or http["host"], "port": port or http["port"]}
        http |= {name: path for name, path in tls.items() if path is not None}
        http |= tls_options(http, here=address is None)
        _log_as(source.log_format)
        if source.api_keys and address is None:
            path = os.path.abspath(os.path.expanduser(source.api_keys))
            source = source.model_copy(update={"api_keys": KeyRing(None, path).path})
        if address is None:
            stack.enter_context(_reserve_port(http["host"], http["port"]))
        models = resolve_models(source)
        if address is None:
            check_gpus(source, models, len(local_gpus()), config.sized if config else None)
        stack.enter_context(_joined_ray(address) if address else _private_ray())
        _interrupt_on_signals()  # Ray has put in handlers of its own.
        _serve(source, models, http, api_key, config.schema if config else None)


@contextlib.contextmanager
def _reserve_port(host: str, port: int) -> Iterator[None]:
    """Serve binds with SO_REUSEPORT, so two servers that start together would share a port."""
    with contextlib.ExitStack() as stack:
        try:
            family = socket.getaddrinfo(host, port)[0][0]
            socket.create_server((host, port), family=family).close()
            reserved = stack.enter_context(socket.socket(family))
            reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            reserved.bind((host, port))
        except (OSError, UnicodeError) as error:
            reason = str(getattr(error, "strerror", "not a host name")).partition(" (")[0]
            raise PacelineError(f"cannot listen on {host}:{port}: {reason}") from None
        yield


def _log_as(log_format: str) -> None:
    if log_format == "json":
        from ray._private import ray_constants

        configure_logging(log_format)
        ray_constants.RAY_DISABLE_WORKER_LOG_PREFIX = True


def _interrupt_on_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)


@contextlib.contextmanager
def _private_environment() -> Iterator[None]:
    """Ray reads these when it is imported. HOME moves only once paths have been resolved."""
    # Under /tmp, since Ray's socket paths overflow in a deeper folder.
    with tempfile.TemporaryDirectory(prefix="pl", dir="/tmp", ignore_cleanup_errors=True) as folder:
        private = _PRIVATE_RAY_TUNING | os.environ | private_ray_environment(Path(folder))
        os.environ.update({name: value for name, value in private.items() if name != "HOME"})
        yield


@contextlib.contextmanager
def _private_ray() -> Iterator[None]:
    import ray
    from ray._private import services

    # A signal to our whole process group must leave Ray running, to finish the requests.
    vars(services)["ConsolePopen"] = partial(services.ConsolePopen, start_new_session=True)
    os.environ["HOME"] = os.environ["RAY_TMPDIR"]
    os.environ["HF_HUB_OFFLINE"] = "1"  # The launcher has fetched all that replicas need.
    script = Path(__file__).with_name("reaper.py")
    command = [sys.executable, "-P", str(script), str(os.getpid()), os.environ["RAY_TMPDIR"]]
    reaper = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
    assert reaper.stdin
    stopping = threading.Event()
    try:
        ray.init(
            address="local",
            include_dashboard=False,
            object_store_memory=_OBJECT_STORE_BYTES,
            logging_level=logging.ERROR,
            _node_ip_address=LOOPBACK,
        )
        reaper.stdin.write(b"\n")
        threading.Thread(target=_exit_with_ray, args=[stopping], daemon=True).start()
        yield
    finally:
        stopping.set()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        processes = psutil.Process().children(recursive=True)
        ray.shutdown()
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=5)


def _exit_with_ray(stopping: threading.Event) -> None:
    """Any call to a Ray that has ended would wait a minute for it. The reaper cleans up."""
    (control,) = (each for each in psutil.Process().children() if each.name() == "gcs_server")
    control.wait()
    if not stopping.is_set():
        logger.error("Ray has ended, and with it any requests in flight")
        os._exit(1)


@contextlib.contextmanager
def _joined_ray(address: str) -> Iterator[None]:
    import ray

    try:
        ray.init(address=address, logging_level=logging.ERROR)
    except (OSError, ValueError) as error:
        raise PacelineError(f"cannot join Ray at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


def _serve(
    settings: Settings,
    models: Models,
    http: dict[str, Any],
    api_key: str | None,
    config: "ServeDeploySchema | None",
) -> None:
    from ray import serve
    from ray.serve.context import _get_global_client

    from paceline.app import DRAIN_SECONDS, bind

    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    serve.start(
        proxy_location=config.proxy_location if config else None,
        http_options=http,
        grpc_options=config.grpc_options.model_dump() if config else None,
        controller_options=(config.controller_options if config else None) or CONTROLLER_OPTIONS,
        logging_config={"log_level": "WARNING", "enable_access_log": False},
    )
    client = _get_global_client()
    assert client
    host, port = client.http_config.host, client.http_config.port
    if (host, port) != (http["host"], http["port"]):
        raise PacelineError(f"Serve already runs there with --host {host} --port {port}")
    if (certificate := client.http_config.ssl_certfile) != http.get("ssl_certfile"):
        how = f"with --ssl-certfile {certificate}" if certificate else "without TLS"
        raise PacelineError(f"Serve already runs there {how}")
    url = f"{'https' if certificate else 'http'}://{host}:{port}"
    name = config.applications[0].name if config else APPLICATION
    try:
        if config:
            client.deploy_apps(_complete(config, settings, models, api_key))
            client._wait_for_application_running(name)
        else:
            serve.run(bind(settings, models, api_key), name=name)
        logger.info("Serving %s at %s/v1, with a page at /", models.name, url)
        while True:
            time.sleep(3600)
    except RuntimeError:
        # A replica's reason for not starting reaches us only as text in a status.
        application = serve.status().applications.get(name)
        pools = application.deployments.values() if application else ()
        said = [application.message if application else "", *(each.message for each in pools)]
        if refusal := re.search(r"(?:PacelineError|NoRoom): (.*)", "\n".join(said)):
            raise PacelineError(refusal[1]) from None
        raise
    finally:
        logger.info("Finishing the requests in flight; signal again to stop at once")
        serve.delete(name, _blocking=False)  # Blocking, it gives up before the drain does.
        deadline = time.monotonic() + DRAIN_SECONDS
        while name in serve.status().applications and time.monotonic() < deadline:
            time.sleep(0.5)


def _complete(
    config: "ServeDeploySchema", settings: Settings, models: Models, key: str | None
) -> "ServeDeploySchema":
    """The builder runs in another process, with another home and environment."""
    (application,) = config.applications
    paths = {"model": models.target, "drafter": models.drafter}
    for name, pinned in paths.items():
        if pinned and (given := application.args.get(name) or "").startswith("~"):
            application.args[name] = "+".join([pinned, *split_drafter(given)[1]])
    given = application.args.get("speculative_config")
    given = json.loads(given) if isinstance(given, str) else given
    if given and str(given.get("model")).startswith("~"):
        application.args["speculative_config"] = given | {"model": models.drafter}
    if models.chat_template:
        application.args["chat_template"] = models.chat_template
    if models.learn:
        application.args["learn"] = models.learn
    if settings.api_keys:
        application.args["api_keys"] = settings.api_keys
    if key:
        variables = application.runtime_env.get("env_vars", {}) | {API_KEY_VARIABLE: hashed(key)}
        application.runtime_env = application.runtime_env | {"env_vars": variables}
    return config

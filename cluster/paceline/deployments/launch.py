"""`paceline serve`: start or join Ray, serve, and on a signal leave nothing behind."""

import contextlib
import logging
import os
import re
import signal
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from paceline.config import Settings
from paceline.deployments.loopback import LOOPBACK, private_ray_environment
from paceline.deployments.placement import check_gpus
from paceline.models import Models, local_gpus, resolve_models
from paceline_workers.errors import PacelineError

logger = logging.getLogger(__name__)

_NAME = "paceline"
_OBJECT_STORE_BYTES = 128 * 2**20  # Only small messages pass through Ray.
_PRIVATE_RAY_TUNING = {
    "HF_HUB_OFFLINE": "1",  # The launcher has fetched the files, so replicas need not ask again.
    "RAY_worker_niceness": "0",  # By default, any other busy process starves the engines.
    "RAY_SERVE_QUEUE_LENGTH_RESPONSE_DEADLINE_S": "1",  # A busy replica can miss the usual 0.1.
    "PYTHONWARNINGS": "ignore::DeprecationWarning",
}


def run(settings: Settings, host: str, port: int, address: str | None, api_key: str | None) -> None:
    if address is None:
        _check_port(host, port)
    models = resolve_models(settings)
    if address is None:
        check_gpus(settings, models, len(local_gpus()))
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        _interrupt_on_signals()
        if address is None:
            stack.enter_context(_private_ray())
        else:
            stack.enter_context(_joined_ray(address))
        _interrupt_on_signals()  # Ray has put in handlers of its own.
        _serve(settings, models, host, port, api_key)


def _check_port(host: str, port: int) -> None:
    try:
        family = socket.getaddrinfo(host, port)[0][0]
        socket.create_server((host, port), family=family).close()
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", "not a host name")).partition(" (")[0]
        raise PacelineError(f"cannot listen on {host}:{port}: {reason}") from None


def _interrupt_on_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)


@contextlib.contextmanager
def _private_ray() -> Iterator[None]:
    # Under /tmp, since Ray's socket paths overflow in a deeper folder.
    with tempfile.TemporaryDirectory(prefix="pl", dir="/tmp", ignore_cleanup_errors=True) as folder:
        os.environ.update(_PRIVATE_RAY_TUNING | private_ray_environment(Path(folder)))
        import ray

        try:
            ray.init(
                address="local",
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                logging_level=logging.ERROR,
                _node_ip_address=LOOPBACK,
            )
            yield
        finally:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
            processes = psutil.Process().children(recursive=True)
            ray.shutdown()
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(processes, timeout=5)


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


def _serve(settings: Settings, models: Models, host: str, port: int, api_key: str | None) -> None:
    from ray import serve
    from ray.serve.context import _get_global_client

    from paceline.app import DRAIN_SECONDS, bind

    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    quiet = {"log_level": "WARNING", "enable_access_log": False}
    serve.start(http_options={"host": host, "port": port}, logging_config=quiet)
    client = _get_global_client()
    if client and ((http := client.http_config).host, http.port) != (host, port):
        raise PacelineError(f"Serve already runs there with --host {http.host} --port {http.port}")
    try:
        serve.run(bind(settings, models, api_key), name=_NAME)
        logger.info("Serving %s at http://%s:%d/v1", models.name, host, port)
        while True:
            time.sleep(3600)
    except RuntimeError:
        # A replica's reason for not starting reaches us only as text in its deployment's status.
        application = serve.status().applications.get(_NAME)
        for deployment in application.deployments.values() if application else ():
            if refusal := re.search(r"PacelineError: (.*)", deployment.message):
                raise PacelineError(refusal[1]) from None
        raise
    finally:
        logger.info("Finishing the requests in flight; signal again to stop at once")
        serve.delete(_NAME, _blocking=False)  # Blocking, it gives up before the drain does.
        deadline = time.monotonic() + DRAIN_SECONDS
        while _NAME in serve.status().applications and time.monotonic() < deadline:
            time.sleep(0.5)

"""Tensor parallelism: every rank holds a shard, and runs every step.

Rank 0 has the engine. It sends each step's jobs to the followers, who then compute the same logits
and so choose the same tokens. That goes over Unix sockets, which wait while the server is idle
and show at once when a rank dies; a collective would do neither.
"""

import contextlib
import os
import select
import shutil
import socket
import tempfile
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import Client, Connection, wait
from operator import methodcaller
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paceline_workers.errors import PacelineError
from paceline_workers.link.futures import FutureTokens
from paceline_workers.target.verifier import Job, Meanwhile, Outcome, Verifier

Launch = Callable[[int, Path], object]
"""Starts a process on this machine that will follow as a rank, and meet the others in a folder."""

_SOCKET = "steps"
_START_SECONDS = 300
_DIED = "a rank died as it started, perhaps for lack of memory"


class Followers:
    """Rank 0's connections to the others, which end when it closes them or dies."""

    def __init__(self, ranks: int, launch: Launch) -> None:
        # Only this user may enter it. Under /tmp, since a socket's path must be short.
        self.folder = Path(tempfile.mkdtemp(prefix="pl", dir="/tmp"))
        self._connections: list[Connection[Any, Any]] = []
        self._closed = False
        try:
            self._start(ranks, launch)
            self.pids: list[int] = self.gather()
        except BaseException:
            self.close()
            raise

    def _start(self, ranks: int, launch: Launch) -> None:
        with socket.create_server(str(self.folder / _SOCKET), family=socket.AF_UNIX) as listener:
            listener.settimeout(_START_SECONDS)
            self._processes = [launch(rank, self.folder) for rank in range(1, ranks)]
            try:
                for _ in self._processes:
                    self._connections.append(Connection(listener.accept()[0].detach()))
            except TimeoutError:
                raise PacelineError(f"a rank did not start within {_START_SECONDS} s") from None

    def send(self, message: object) -> None:
        for connection in self._connections:
            connection.send(message)

    def gather(self) -> list[Any]:
        """One message from each. A follower's error is raised here."""
        messages = []
        for connection in self._connections:
            try:
                messages.append(connection.recv())
            except (EOFError, OSError):
                raise PacelineError(_DIED) from None
            if isinstance(messages[-1], PacelineError):
                raise messages[-1]
        return messages

    def watch(self, on_lost: Callable[[Exception], object]) -> None:
        """Have a call, from another thread, if one dies."""

        def run() -> None:
            ended = wait(self._connections)  # A follower at work never writes.
            if not self._closed:
                pids = [p for p, c in zip(self.pids, self._connections, strict=True) if c in ended]
                on_lost(RuntimeError(f"the rank with pid {pids[0]} died"))

        threading.Thread(target=run, name="ranks", daemon=True).start()

    def close(self) -> None:
        self._closed = True
        for connection in self._connections:
            with contextlib.suppress(OSError):
                connection.send(None)
        shutil.rmtree(self.folder, ignore_errors=True)


class ParallelVerifier:
    """Rank 0's verifier, with every call repeated on the followers."""

    futures: FutureTokens | None = None  # They would be on this rank's card alone.

    def __init__(self, own: Verifier, followers: Followers) -> None:
        self.model, self._own, self._followers = own.model, own, followers

    def verify(
        self, jobs: Sequence[Job], meanwhile: Meanwhile = lambda: None
    ) -> tuple[list[Outcome], Tensor]:
        jobs = [job._replace(masks=dict(job.masks or {})) for job in jobs]
        self._followers.send(methodcaller("verify", jobs))
        return self._own.verify(jobs, meanwhile)

    def copy_state_slot(self, source: int, destination: int) -> None:
        self._followers.send(methodcaller("copy_state_slot", source, destination))
        self._own.copy_state_slot(source, destination)

    def warm_up(self) -> None:
        self._own.warm_up()


@torch.inference_mode()
def follow(folder: Path, prepare: Callable[[Any], Callable[[], Verifier]]) -> None:
    """A follower's whole life. `prepare` gets rank 0's first message, and its result joins it.

    Rank 0 gathers an answer after each, since it would wait minutes for a rank that cannot join.
    """
    with Client(str(folder / _SOCKET)) as leader, contextlib.suppress(EOFError, ConnectionError):
        threading.Thread(target=_exit_with, args=(leader.fileno(), folder), daemon=True).start()
        try:
            leader.send(os.getpid())
            join = prepare(leader.recv())
            leader.send(None)
            verifier = join()
        except Exception as error:
            unexpected = PacelineError(f"a rank failed as it started: {error!r}")
            leader.send(error if isinstance(error, PacelineError) else unexpected)
        else:
            leader.send(None)
            verifier.warm_up()
            while call := leader.recv():
                call(verifier)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _exit_with(leader: int, folder: Path) -> None:
    """NCCL would wait for a dead rank 0 for minutes, and hold the card meanwhile."""
    hang_up = select.poll()
    hang_up.register(leader, getattr(select, "POLLRDHUP", select.POLLHUP))
    hang_up.poll()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)

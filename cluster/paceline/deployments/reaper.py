"""Ends a private Ray whose launcher has been killed, since Ray's agents would live on.

It runs as a script beside the launcher, which sends a line once Ray is up and holds the pipe open.
"""

import contextlib
import select
import shutil
import signal
import sys

import psutil


def _family(processes: set[psutil.Process]) -> set[psutil.Process]:
    found = set(processes)
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found.update(process.children(recursive=True))
    return found


def _watch(launcher: psutil.Process, folder: str) -> None:
    # Orphans cannot be traced to the launcher, so they are noted while it lives.
    known, starting = {launcher}, True
    while starting:
        starting = not select.select([sys.stdin], [], [], 0.2)[0]
        with contextlib.suppress(psutil.NoSuchProcess):
            known.update(launcher.children(recursive=True))
    sys.stdin.read()
    left = _family(known) - {psutil.Process()}
    for process in left:
        with contextlib.suppress(psutil.NoSuchProcess):  # Also if its id is now another's.
            process.kill()
    psutil.wait_procs(left, timeout=2)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends one to every process.
    _watch(psutil.Process(int(sys.argv[1])), sys.argv[2])

"""A new grammar is first compiled in a process of its own, as a deep one overflows the stack."""

import asyncio
import json
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from paceline.frontend.request.fields import Json
from paceline_workers.errors import PacelineError

TRIAL_SECONDS = 10
_THREADS = ThreadPoolExecutor(16)  # Their own, so that prompts never wait for them.
_REMEMBERED = 64
_trials: dict[str, Future[list[bool]]] = {}  # The least recently used comes first.


async def try_out(parts: Iterable[Json]) -> list[bool]:
    """Whether each compiles. Raises if any crashes the compiler or takes too long."""
    return await asyncio.shield(asyncio.wrap_future(_trial(json.dumps(list(parts)))))


def _trial(parts: str) -> Future[list[bool]]:
    """One that failed is made again, since a busy machine may have been to blame."""
    trial = _trials.pop(parts, None)
    if not trial or (trial.done() and trial.exception()):
        trial = _THREADS.submit(_run, parts)
    _trials[parts] = trial
    if len(_trials) > _REMEMBERED:
        del _trials[next(iter(_trials))]
    return trial


def _run(parts: str) -> list[bool]:
    command = [sys.executable, "-P", str(Path(__file__).with_name("precheck_main.py"))]
    try:
        printed = subprocess.check_output(
            command, input=parts, text=True, stderr=subprocess.DEVNULL, timeout=TRIAL_SECONDS
        )
        return list(map(bool, json.loads(printed)))
    except subprocess.TimeoutExpired:
        fault = f"takes over {TRIAL_SECONDS} s to compile"
    except (subprocess.CalledProcessError, ValueError):
        fault = "cannot be compiled; it may have too long a chain of definitions"
    raise PacelineError(f"the grammar or schema {fault}")

"""A new grammar is first compiled in a process of its own, as a deep one overflows the stack."""

import asyncio
import json
import subprocess
import sys
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path

from paceline.frontend.request.fields import Json
from paceline_workers.errors import PacelineError

TRIAL_SECONDS = 10
_THREADS = ThreadPoolExecutor(16)  # Their own, so that prompts never wait for them.


async def try_out(parts: Iterable[Json]) -> list[bool]:
    """Whether each compiles. Raises if any crashes the compiler or takes too long."""
    verdict = await asyncio.shield(asyncio.wrap_future(_started(json.dumps(list(parts)))))
    if isinstance(verdict, str):
        raise PacelineError(f"the grammar or schema {verdict}")
    return verdict


@lru_cache(maxsize=64)
def _started(parts: str) -> Future[list[bool] | str]:
    return _THREADS.submit(_run, parts)


def _run(parts: str) -> list[bool] | str:
    command = [sys.executable, "-P", str(Path(__file__).with_name("precheck_main.py"))]
    try:
        printed = subprocess.check_output(
            command, input=parts, text=True, stderr=subprocess.DEVNULL, timeout=TRIAL_SECONDS
        )
        return list(map(bool, json.loads(printed)))
    except subprocess.TimeoutExpired:
        return f"takes over {TRIAL_SECONDS} s to compile"
    except (subprocess.CalledProcessError, ValueError):
        return "cannot be compiled; it may have too long a chain of definitions"

"""The trainer of `learn`, as a target's child: `python -m paceline.loading.learner`.

It reads its settings from stdin, and ends when that closes.
"""

import fcntl
import logging
import math
import os
import pickle
import signal
import sys
import threading
import time
from pathlib import Path

from paceline.config import Settings
from paceline.loading.learned import configured, with_drafter
from paceline.loading.models import Models
from paceline.logs import configure_logging
from paceline_workers.errors import PacelineError
from paceline_workers.learning.folder import LearningFolder

_POLL_SECONDS = 2
# It leaves any GPU to the engines, so it drops the settings that are about one.
_FOR_A_CPU = ("dtype", "quantization", "drafter_quantization", "attention_backend")


def _learn(settings: Settings, models: Models, folder: LearningFolder) -> None:
    # Here, so that a trainer that waits for the lock never loads torch.
    import torch

    from paceline.loading.backends import cpu_threads
    from paceline.loading.engines import load_drafter
    from paceline_workers.drafter.engine import DrafterEngine
    from paceline_workers.drafter.stepwise import proposer
    from paceline_workers.learning.learner import Learner

    def load(path: Path | None) -> DrafterEngine:
        chosen = with_drafter(settings, models, path) if path else (settings, models)
        return load_drafter(*chosen, gpu_share=0)

    proposer.MAX_SECONDS = math.inf  # Or a busy server would make its drafter look worse here.
    torch.set_num_threads(cpu_threads(settings))
    learner = Learner(folder, models.open_target(), configured(models), load)
    while True:
        if not learner.advance():
            time.sleep(_POLL_SECONDS)


def _yield_to_serving() -> None:
    """Threads inherit this. With autogroups it counts only within a session, so it stays in one."""
    os.nice(19)
    if sys.platform == "linux":
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    settings, models = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _yield_to_serving()
    configure_logging(settings.log_format)
    logging.getLogger("paceline.loading").setLevel(logging.WARNING)  # Its engines serve nobody.
    folder = LearningFolder(models.learn)
    with folder.lock.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            _learn(settings.model_copy(update=dict.fromkeys(_FOR_A_CPU, "auto")), models, folder)
        except PacelineError as error:
            sys.exit(f"error: {error}")

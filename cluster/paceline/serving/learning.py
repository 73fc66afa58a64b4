"""The replicas' side of `learn`: targets record and keep a trainer, and drafters get replaced."""

import asyncio
import contextlib
import gc
import logging
import os
import pickle
import sys
from collections.abc import Callable

from paceline.config import Settings
from paceline.loading.backends import cpu_threads
from paceline.loading.engines import load_drafter
from paceline.loading.learned import configured, with_drafter
from paceline.loading.models import Models
from paceline_workers.drafter.engine import DrafterEngine
from paceline_workers.errors import PacelineError
from paceline_workers.learning.folder import LearningFolder
from paceline_workers.learning.replies import Recorder
from paceline_workers.target.engine import TargetEngine
from paceline_workers.training.corpus import Corpus

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_RESTART_SECONDS = 60


class Learning:
    """Every target starts a trainer. One holds the folder's lock, and the others stand by."""

    def __init__(self, settings: Settings, models: Models, engine: TargetEngine) -> None:
        assert models.learn
        self._folder = folder = LearningFolder(models.learn)
        self.progress = folder.read().progress
        self.recorder = Recorder(Corpus(folder.replies), engine.features, settings.learn_max_bytes)
        self._tasks = asyncio.gather(self._watch(), _keep_trainer(settings, models))

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            with contextlib.suppress(PacelineError, OSError):  # The trainer says what is wrong.
                self.progress = (await asyncio.to_thread(self._folder.read)).progress


async def _keep_trainer(settings: Settings, models: Models) -> None:
    # Ray gives a worker one thread, and the trainer would run a GPU out of memory.
    environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    while True:
        trainer = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "paceline.loading.learner"),
            stdin=asyncio.subprocess.PIPE,
            env=environment,
        )
        assert trainer.stdin
        with contextlib.closing(trainer.stdin):
            trainer.stdin.write(pickle.dumps((settings, models)))
            status = await trainer.wait()
        logger.warning(
            "The trainer ended with status %d. Serving goes on, and it starts again in %d s",
            *(status, _RESTART_SECONDS),
        )
        await asyncio.sleep(_RESTART_SECONDS)


class Promotions:
    """The drafters that a replica should run, one after another."""

    def __init__(self, settings: Settings, models: Models, gpu_share: float) -> None:
        assert models.learn
        if not (settings.drafter_replicas or settings.cpu_threads):  # It has its rank's threads.
            threads = max(1, cpu_threads(settings) // settings.tensor_parallel_size)
            settings = settings.model_copy(update={"cpu_threads": threads})
        self._settings, self._models, self._gpu_share = settings, models, gpu_share
        self._folder, self._loaded = LearningFolder(models.learn), 0

    def load(self) -> DrafterEngine:
        """The last one promoted, or else the configured one."""
        self._loaded = self._latest()
        if self._loaded:
            learned = with_drafter(self._settings, self._models, self._folder.drafter)
            try:
                engine = load_drafter(*learned, self._gpu_share)
                logger.info("Drafting with %s (promotion %d)", self._folder.drafter, self._loaded)
                return engine
            except PacelineError as error:
                logger.warning("Drafting without the learned drafter: %s", error)
        return load_drafter(self._settings, self._models, self._gpu_share)

    async def follow(self, use: Callable[[DrafterEngine], object]) -> None:
        """Runs until it is cancelled."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                if await asyncio.to_thread(self._latest) != self._loaded:
                    if self._gpu_share:  # A drafter fills its share, so the old one goes first.
                        use(DrafterEngine(None, self._models.open_sources(self._settings)))
                        gc.collect()
                    use(await asyncio.to_thread(self.load))
            except Exception:
                logger.exception("The drafter could not be replaced")
                await asyncio.sleep(_RESTART_SECONDS)

    def _latest(self) -> int:
        state = self._folder.read()
        return state.progress.promotions if state.beats == configured(self._models) else 0

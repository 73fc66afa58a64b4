"""The stored replies: a bounded sample of what a server has finished lately."""

import contextlib
import logging
import os
import queue
import threading
import time
from pathlib import Path
from typing import NamedTuple

from paceline_workers.errors import PacelineError
from paceline_workers.target.features import FeatureStore
from paceline_workers.target.sequence import Sequence
from paceline_workers.training.corpus import SUFFIX, Answer, Corpus
from paceline_workers.training.recipe import Recipe, digest

logger = logging.getLogger(__name__)

MIN_TOKENS, MAX_TOKENS = 8, 512
MAX_REPLIES = 20_000  # The trainer maps them all, and Linux allows a process 65,530 maps.
# A target that finishes replies faster than this stores only some of them.
_BYTES_PER_SECOND, _MAX_WAITING = 32 * 2**20, 32
_ABANDONED_SECONDS = 600
_HELD_OUT_EVERY = 10


class Stored(NamedTuple):
    written_ns: int
    name: str
    size: int

    @property
    def held_out(self) -> bool:
        """Names come from prompts, so a prompt that recurs is always on the same side."""
        return int(digest(self.name), 16) % _HELD_OUT_EVERY == 0


def list_replies(corpus: Corpus) -> list[Stored]:
    """The oldest first."""
    found = []
    for entry in os.scandir(corpus.folder):
        if entry.name.endswith(SUFFIX):
            with contextlib.suppress(FileNotFoundError):  # Another target has just evicted it.
                stat = entry.stat()
                found.append(Stored(stat.st_mtime_ns, entry.name[: -len(SUFFIX)], stat.st_size))
    return sorted(found)


def remove_abandoned(folder: Path) -> None:
    """What processes were writing when they were killed."""
    for path in folder.rglob("*.partial"):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                path.unlink()


class Recorder:
    """The engine's thread only copies a reply. A thread of its own writes it."""

    def __init__(self, corpus: Corpus, features: FeatureStore, max_bytes: int) -> None:
        self._corpus, self._features, self._max_bytes = corpus, features, max_bytes
        self._waiting: queue.Queue[Answer] = queue.Queue(_MAX_WAITING)
        self._failing = False
        threading.Thread(target=self._run, name="recorder", daemon=True).start()

    def offer(self, sequence: Sequence) -> None:
        apart, short = sequence.request.cache_scope, sequence.generated < MIN_TOKENS
        if not (apart or short or self._waiting.full()):
            self._waiting.put(Answer.of(sequence, self._features, Recipe.window, MAX_TOKENS))

    def flush(self) -> None:
        self._waiting.join()

    def _run(self) -> None:
        while True:
            answer = self._waiting.get()
            try:
                self._store(answer)
                self._failing = False
            except (PacelineError, OSError) as error:
                if not self._failing:
                    logger.warning("Replies are not being stored to learn from: %s", error)
                self._failing = True
            self._waiting.task_done()

    def _store(self, answer: Answer) -> None:
        name = digest(answer.tokens[: answer.prompt_length].tolist())
        if name in self._corpus:
            return
        self._corpus.write(name, answer)
        total = 0
        for count, each in enumerate(reversed(list_replies(self._corpus)), start=1):
            total += each.size
            if total > self._max_bytes or count > MAX_REPLIES:
                self._corpus.path(each.name).unlink(missing_ok=True)
        time.sleep(answer.features.nbytes / _BYTES_PER_SECOND)

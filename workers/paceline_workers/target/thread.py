"""The thread that steps a target engine, and the only way in from other threads."""

import logging
import queue
import threading
import time
from collections.abc import Callable

from paceline_workers.requests import Commit
from paceline_workers.target.engine import TargetEngine
from paceline_workers.target.sequence import Sequence
from paceline_workers.target.timeline import Timelines

logger = logging.getLogger(__name__)

# Every hand-over wakes several processes on its way to the client, so tokens are gathered for this
# long. A request's first and last tokens never wait.
MERGE_SECONDS = 0.05
_IDLE_POLL_SECONDS = 0.02
_CLOSE_SECONDS = 30.0  # A step that waits for a dead rank never ends.


class EngineThread:
    """The callbacks run on the engine's thread. After `on_failure` it does nothing more."""

    def __init__(
        self,
        engine: TargetEngine,
        on_commits: Callable[[list[Commit]], object],
        on_failure: Callable[[Exception], object],
        on_finish: Callable[[Sequence], None] | None = None,
    ) -> None:
        self._on_finish = on_finish
        self._engine, self._on_commits, self._on_failure = engine, on_commits, on_failure
        self.timelines = Timelines(engine)
        self.stepping_since: float | None = None
        self._calls: queue.SimpleQueue[Callable[[TargetEngine], None] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="target", daemon=True)
        self._thread.start()

    def call(self, action: Callable[[TargetEngine], None]) -> None:
        """Run an action between two steps."""
        self._calls.put(action)

    def close(self) -> None:
        self._calls.put(None)
        self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        held: list[Commit] = []
        handed_at = 0.0
        try:
            while self._take_calls():
                self.stepping_since, began = time.monotonic(), time.time()
                commits = self.timelines.stamp(self._engine.step(self._on_finish), began)
                self.stepping_since = None
                held += commits
                urgent = any(commit.round is None or commit.finish_reason for commit in commits)
                if held and (urgent or time.monotonic() - handed_at >= MERGE_SECONDS):
                    self._on_commits(held)
                    held, handed_at = [], time.monotonic()
        except Exception as error:
            logger.exception("The target engine failed")
            self._on_failure(error)

    def _take_calls(self) -> bool:
        """Run calls until none is waiting and there is work to do. False means stop."""
        while not (self._engine.sequences and self._calls.empty()):
            unflushed = not self._engine.sequences and self._engine.drafting.flush()
            try:
                action = self._calls.get(timeout=_IDLE_POLL_SECONDS if unflushed else None)
            except queue.Empty:
                continue
            if action is None:
                return False
            action(self._engine)
        return True

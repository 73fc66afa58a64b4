"""The API as `paceline serve` runs it, but for a target that tests can rig."""

import contextlib
import os
import pickle
import sys
import tempfile
from pathlib import Path

from paceline.config import Settings
from paceline.frontend.frontend import Frontend
from paceline.frontend.preflight import resolve_models
from tests.cluster.harness import Api
from tests.end_to_end.cluster import Cluster, free_port
from tests.support import ROOT


class RayServer(Api):
    def __init__(self, api_key=None, **settings):
        self.settings, self.api_key = Settings(**{"placement": "split"} | settings), api_key
        self.frontend = Frontend(resolve_models(self.settings), target=None)
        self._stack, self._rigs = contextlib.ExitStack(), []

    def __enter__(self):
        with self._stack as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self._publish()
            port = free_port()
            (self._folder / "launch").write_bytes(pickle.dumps((self.settings, port, self.api_key)))
            command = [sys.executable, "-m", "tests.cluster.rigged"]
            paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
            environment = os.environ | {"RIG_FOLDER": str(self._folder), "PYTHONPATH": paths}
            self.cluster = Cluster(self._folder / "log", command, port, environment)
            stack.enter_context(self.cluster)
            self.url, self.http, self._stack = self.cluster.url, self.cluster.http, stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    @contextlib.contextmanager
    def rigged(self, rig):
        self._rigs.append(rig)
        self._publish()
        try:
            yield
        finally:
            self._rigs.remove(rig)
            self._publish()

    def _publish(self):
        (self._folder / "rigs").write_bytes(pickle.dumps((os.urandom(8), self._rigs)))

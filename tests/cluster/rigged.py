"""The process behind `RayServer`. Its targets take their rigs from a file, at each request."""

import contextlib
import os
import pickle
from pathlib import Path

from paceline.deployments import launch
from paceline.logs import configure_logging


def main():
    folder, serve = Path(os.environ["RIG_FOLDER"]), launch._serve

    def serve_rigged(*arguments):
        from paceline import app  # Not before Ray has been confined to loopback.

        class Target(app.Target):
            _rigs = _stack = None

            async def generate(self, *arguments, **routing):
                if (rigs := (folder / "rigs").read_bytes()) != self._rigs:
                    if self._stack:
                        self._stack.close()
                    self._rigs, self._stack = rigs, contextlib.ExitStack()
                    for rig in pickle.loads(rigs)[1]:
                        self._stack.enter_context(rig(self._service))
                async with contextlib.aclosing(super().generate(*arguments, **routing)) as stream:
                    async for message in stream:
                        yield message

            def _use(self, request_id, link):
                from tests.support import ReplayLink

                if not isinstance(self._service.link, ReplayLink):  # A rig's outranks a lease's.
                    super()._use(request_id, link)

        app.Target = Target
        serve(*arguments)

    launch._serve = serve_rigged
    configure_logging()
    settings, port, api_key = pickle.loads((folder / "launch").read_bytes())
    launch.run(settings, None, port, None, api_key)


if __name__ == "__main__":
    main()

"""Simulated time, so that a test of timeouts gives the same result on a busy machine."""

import asyncio
import contextlib
import selectors
from types import SimpleNamespace
from unittest import mock


class _Clock(selectors.DefaultSelector):
    """It stands still while anything can run, and then jumps to the next timer."""

    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and no timer is set"
        self.now += timeout
        return super().select(0)


def simulate(coroutine, *modules):
    """`asyncio.run`, for code that waits for no thread or socket. The modules see its time too."""
    loop = asyncio.SelectorEventLoop(clock := _Clock())
    loop.time = lambda: clock.now
    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(
                mock.patch.object(module, "time", SimpleNamespace(monotonic=loop.time))
            )
        return stack.enter_context(asyncio.Runner(loop_factory=lambda: loop)).run(coroutine)

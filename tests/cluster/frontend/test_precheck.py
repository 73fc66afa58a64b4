"""What is remembered of a grammar's trial."""

import asyncio
import subprocess
from unittest import mock

import pytest

from paceline.frontend.grammar import precheck
from paceline_workers.errors import PacelineError


@pytest.mark.parametrize(
    ("fault", "raised"),
    [
        (subprocess.TimeoutExpired("trial", 10), PacelineError),
        (subprocess.CalledProcessError(-9, "trial"), PacelineError),
        (BlockingIOError("cannot fork"), OSError),
    ],
)
def test_a_verdict_is_kept_and_a_failure_is_not(monkeypatch, fault, raised):
    run = mock.Mock(side_effect=[fault, b"[true]"])
    monkeypatch.setattr(precheck.subprocess, "check_output", run)
    monkeypatch.setattr(precheck, "_trials", {})
    with pytest.raises(raised):
        asyncio.run(precheck.try_out([{}]))
    assert [asyncio.run(precheck.try_out([{}])) for _ in range(2)] == [[True], [True]]
    assert run.call_count == 2

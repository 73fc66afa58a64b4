import contextlib
import os
import random
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Must be set before any kernel is defined.

with contextlib.suppress(ImportError):  # The tests in gpu/ also run where it is not installed.
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        max_examples=60,
        suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
    )
    settings.register_profile("exploring", settings.get_profile("seeded"), derandomize=False)
    settings.load_profile("seeded")
    # It would also draw constants from our source, and so depend on what has been imported.
    pytest.MonkeyPatch().setattr(
        "hypothesis.internal.conjecture.providers.is_local_module_file", lambda _: False
    )

SLOW_FOLDERS = [Path(__file__).parent / name for name in ("end_to_end", "gpu")]


@pytest.fixture(autouse=True, scope="session")
def _patient_engines():
    """A busy machine, or a kernel that compiles, must not cut a draft short."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("paceline_workers.target.peer.DEAD_AFTER_SECONDS", 300)
        patch.setattr("paceline_workers.drafter.stepwise.proposer.MAX_SECONDS", 300)
        yield


@pytest.fixture(autouse=True)
def _same_luck(monkeypatch):
    """Torch's draws, and the seeds of requests that name none, are the same in every run."""
    torch.manual_seed(0)
    bits = random.Random(0).getrandbits
    monkeypatch.setattr("secrets.randbits", bits)
    monkeypatch.setattr("random.SystemRandom.getrandbits", bits)


def pytest_itemcollected(item):
    if item.path.parent in SLOW_FOLDERS and not item.get_closest_marker("quick"):
        item.add_marker(pytest.mark.slow)

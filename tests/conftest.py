import contextlib
import os
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Must be set before any kernel is defined.

with contextlib.suppress(ImportError):  # The tests in gpu/ also run where it is not installed.
    from hypothesis import settings

    settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, max_examples=60
    )
    settings.load_profile("seeded")

SLOW_FOLDERS = [Path(__file__).parent / name for name in ("end_to_end", "gpu")]


def pytest_itemcollected(item):
    if item.path.parent in SLOW_FOLDERS and not item.get_closest_marker("quick"):
        item.add_marker(pytest.mark.slow)

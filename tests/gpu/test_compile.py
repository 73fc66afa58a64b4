"""Every kernel compiles for real cards, within their shared memory."""

import json
import os
import re
import subprocess
import sys

import pytest

from tests.gpu.device import ON_GPU
from tests.support import ROOT

SHARED_KIB = {80: 163, 86: 99, 90: 227}


@pytest.mark.skipif(ON_GPU, reason="the other tests compile for the card that is here")
@pytest.mark.parametrize(
    "architecture", [86, *(pytest.param(roomier, marks=pytest.mark.long) for roomier in (80, 90))]
)
def test_compiles(architecture, tmp_path):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.gpu.compile_ahead", str(architecture)]
    shared = json.loads(
        subprocess.check_output(
            command, env=environment | {"TRITON_CACHE_DIR": str(tmp_path)}, cwd=ROOT
        )
    )
    source = "".join(
        path.read_text() for path in (ROOT / "kernels/paceline_kernels/gpu").glob("*.py")
    )
    assert set(shared) == set(re.findall(r"def (\w+_kernel)\(", source))
    assert max(shared.values()) <= SHARED_KIB[architecture] * 1024

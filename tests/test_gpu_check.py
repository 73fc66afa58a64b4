"""`make gpu-check` at toy sizes, so that it works on the day that a GPU is at hand."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT
from tools.gpu_check import __main__ as gpu_check

pytest.importorskip("triton", reason="Triton is only installed on Linux")


def test_the_timings(tmp_path):
    """Where Ray, the native core and the test libraries cannot be imported."""
    missing = ["ray", "fastapi", "hypothesis", "paceline_kernels.cpu._core"]
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({missing}))"
    )
    arguments = f"--toy --out {tmp_path}/out.json --only {' '.join(gpu_check.TIMINGS)}"
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", f"ARGS={arguments}"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True)
    stages = json.loads((tmp_path / "out.json").read_text())["stages"]
    dense, hybrid = stages["dense"]["figures"], stages["hybrid"]["figures"]
    for figures in (dense["round_colocated"], dense["round_split"], hybrid["round_22_nodes"]):
        assert figures["tokens_per_round"] == 8
    assert set(dense["texts_parting"]["parted"]) == {"chain", "tree"}
    assert set(stages["attention"]["figures"]["context_32"]) == {"triton_ms", "torch_ms"}
    assert "compiled_step_ms" in stages["transformers"]["figures"]


def test_it_goes_on_past_a_failure(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_check, "TESTS", {"right": "walk_and_compaction"})
    monkeypatch.setattr(gpu_check, "TIMINGS", {"slow": 0})
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(sys, "argv", ["", "--out", str(tmp_path / "out.json")])
    with pytest.raises(SystemExit, match="True"):
        gpu_check.main()
    stages = json.loads((tmp_path / "out.json").read_text())["stages"]
    assert (stages["right"]["status"], stages["right"]["passed"]) == ("ok", 3)
    assert stages["slow"]["status"] != "ok"

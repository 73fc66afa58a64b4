"""The short form of `make gpu-rehearse`: every kernel compiles for real cards, within the limits.

It is a program of its own, because a process that interprets kernels cannot also compile them.
"""

import os
import re
import subprocess
import sys

import pytest

from tests.gpu.device import ON_GPU
from tests.support import ROOT

pytestmark = pytest.mark.skipif(ON_GPU, reason="the other tests compile for the card that is here")


def rehearse(arguments):
    """Its tables' rows. `make test` installs the Triton that CUDA builds of torch carry."""
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    paths = [*map(str, ROOT.glob(".venv/triton-*")), environment.get("PYTHONPATH", "")]
    environment["PYTHONPATH"] = os.pathsep.join(paths)
    command = [sys.executable, "-m", "tools.gpu_rehearse", *arguments.split()]
    output = subprocess.check_output(command, env=environment, cwd=ROOT, text=True)
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines()]


def compiled(rows):
    return {row[0] for row in rows if row and row[0].endswith("_kernel")}


def test_every_kernel_compiles():
    common = "--short --steps sampled --architectures 86 --models"
    rows = rehearse(f"{common} 27b")
    folder = ROOT / "kernels/paceline_kernels/gpu"
    source = "".join(path.read_text() for path in folder.glob("*.py"))
    rest = set(re.findall(r"def (\w+_kernel)\(", source)) - compiled(rows)
    assert compiled(rehearse(f"{common} 8b 35b-a3b --kernels ^({'|'.join(rest)})")) == rest
    assert {"Q4_K", "Q6_K", "IQ4_XS"} <= {row[0] for row in rows if row}


def test_whole_steps_keep_to_their_launches_and_bytes():
    rows = rehearse("--models 8b 27b --steps plain chain --architectures 90 --kernels ^$ --no-host")
    read = {(row[0], row[2]): float(row[6]) for row in rows if row[:1] in (["8b"], ["27b"])}
    # The weights but the embedding, and what is cached after 1,024 tokens.
    assert read["8b", "plain"] == pytest.approx(15.14 + 0.15, abs=0.02)
    assert read["27b", "plain"] == pytest.approx(15.8 + 0.22, abs=0.1)
    # The drafter's billion weights and the head, in 8.5 bits each.
    assert read["8b", "chain"] - read["8b", "plain"] == pytest.approx(1.83, abs=0.05)


@pytest.mark.long
@pytest.mark.parametrize("architecture", [80, 90])
def test_other_cards(architecture):
    rows = rehearse(f"--short --steps plain sampled --models 8b 27b --architectures {architecture}")
    assert "matmul_kernel" in compiled(rows)


@pytest.mark.long
def test_sinks_expert_biases_and_heads_of_512():
    rows = rehearse("--short --steps plain tree prompt --models gemma-4 gpt-oss --architectures 86")
    assert {"attend_kernel", "rotate_kernel", "route_kernel", "matmul_kernel"} <= compiled(rows)

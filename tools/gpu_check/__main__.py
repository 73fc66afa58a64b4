"""Runs each stage in a process of its own, goes on past any failure, and writes one JSON file."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

from tools.gpu_check.goals import ratios
from tools.tables import print_table

ROOT = Path(__file__).parents[2]

# These run side by side, since most of their time goes to compiling.
TESTS = sorted({path.stem for path in ROOT.glob("tests/gpu/test_*.py")} - {"test_compile"})
TESTS_SHARE = 0.3
"""The most of the time that they may take."""
# These run in turn, the most telling first.
TIMINGS = [
    *("dense", "hybrid", "split", "dense-deterministic", "hybrid-deterministic"),
    *("head", "tensor-parallel", "attention", "transformers"),
]
STAGE_SECONDS = 600


def run(command: Sequence[str], seconds: float) -> dict[str, Any]:
    if seconds <= 0:
        return {"status": "out of time", "seconds": 0}
    began = time.monotonic()
    with subprocess.Popen(
        [sys.executable, *command],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, status = process.communicate(timeout=seconds)[0], "failed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output, status = process.communicate()[0], "out of time"
    outcome = (
        {"status": status, "output": output[-4000:]} if process.returncode else {"status": "ok"}
    )
    return outcome | {"seconds": round(time.monotonic() - began)}


def run_tests(name: str, report: Path, seconds: float) -> dict[str, Any]:
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={report}"]
    outcome = run(["-m", "pytest", f"tests/gpu/{name}.py", *options], seconds)
    cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    faults = {
        case.get("name"): fault.get("message")
        for case in cases
        for fault in (*case.iter("failure"), *case.iter("error"))
    }
    return outcome | {"passed": sum(len(case) == 0 for case in cases), "faults": faults}


def run_timing(name: str, toy: bool, report: Path, seconds: float) -> dict[str, Any]:
    command = ["-m", "tools.gpu_check.timings", name, str(report), *["toy"] * toy]
    return run(command, seconds) | {
        "figures": json.loads(report.read_text()) if report.exists() else {}
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="make gpu-check", description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--only", nargs="+", choices=[*TESTS, *TIMINGS], default=[*TESTS, *TIMINGS])
    parser.add_argument("--toy", action="store_true", help="tiny models; always so without a GPU")
    parser.add_argument("--seconds", type=float, default=1800, help="the limit on the whole run")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    on_gpu = torch.cuda.is_available()
    toy = options.toy or not on_gpu
    os.environ["HF_HUB_OFFLINE"] = "1"
    if not on_gpu:
        os.environ["TRITON_INTERPRET"] = "1"
    stages: dict[str, dict[str, Any]] = {}
    results: dict[str, Any] = {
        "device": torch.cuda.get_device_name() if on_gpu else "Triton's interpreter",
        "torch": torch.__version__,
        "toy_sizes": toy,
        "note": "Step costs on random weights with scripted acceptance, not measured speed-ups.",
        "stages": stages,
    }

    def record(name: str, outcome: dict[str, Any]) -> None:
        stages[name] = outcome
        figures = {name: stage.get("figures", {}) for name, stage in stages.items()}
        results["ratios"] = [ratio._asdict() for ratio in ratios(figures)]
        options.out.write_text(json.dumps(results, indent=2))
        print(f"{name}: {json.dumps(outcome, indent=2)}", flush=True)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(TESTS)) as pool:
        tests = [name for name in TESTS if name in options.only]
        seconds = options.seconds * (1 if len(tests) == len(options.only) else TESTS_SHARE)
        started = [pool.submit(run_tests, name, Path(folder, name), seconds) for name in tests]
        for name, future in zip(tests, started, strict=True):
            record(name, future.result())
        for name in (name for name in TIMINGS if name in options.only):
            seconds = min(STAGE_SECONDS, deadline - time.monotonic())
            record(name, run_timing(name, toy, Path(folder, name), seconds))
    rows = (["" if cell is None else cell for cell in row.values()] for row in results["ratios"])
    print_table(f"On {results['device']}", ["Figure", "Value", "Goal", "Met"], rows)
    sys.exit(any(stage["status"] != "ok" for stage in stages.values()))


if __name__ == "__main__":
    main()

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

SECONDS = 570
ROOT = Path(__file__).parents[2]

# These run side by side, since most of their time goes to compiling.
TESTS = {
    "attention kernels": "test_kernels and attention or test_flash",
    "matmul kernels": "test_kernels and (linear or gate or embedding)",
    "other kernels": "test_kernels and not (attention or linear or gate or embedding)",
    "drafter goldens": "golden_rounds or ddtree_rounds",
    "heads and link": "beam or two_processes",
    "target goldens": "test_logits or keeps_the_text",
}
TESTS_SECONDS = 200
# These run in turn, each within its seconds. The last also gets what the others leave.
TIMINGS = {"dense": 110, "hybrid": 100, "attention": 40, "transformers": SECONDS}


def run(command: Sequence[str], seconds: float) -> dict[str, Any]:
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
            output, status = process.communicate(timeout=max(seconds, 1))[0], "failed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            output, status = process.communicate()[0], "out of time"
    outcome = (
        {"status": status, "output": output[-4000:]} if process.returncode else {"status": "ok"}
    )
    return outcome | {"seconds": round(time.monotonic() - began)}


def run_tests(selection: str, report: Path) -> dict[str, Any]:
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={report}"]
    outcome = run(["-m", "pytest", "tests/gpu", "-k", selection, *options], TESTS_SECONDS)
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
    options, deadline = parser.parse_args(), time.monotonic() + SECONDS
    on_gpu = torch.cuda.is_available()
    toy = options.toy or not on_gpu
    os.environ["HF_HUB_OFFLINE"] = "1"
    if not on_gpu:
        os.environ["TRITON_INTERPRET"] = "1"
    stages: dict[str, dict[str, Any]] = {}
    results = {
        "device": torch.cuda.get_device_name() if on_gpu else "Triton's interpreter",
        "torch": torch.__version__,
        "toy_sizes": toy,
        "note": "Step costs on random weights with scripted acceptance, not measured speed-ups.",
        "stages": stages,
    }

    def record(name: str, outcome: dict[str, Any]) -> None:
        stages[name] = outcome
        options.out.write_text(json.dumps(results, indent=2))
        print(f"{name}: {json.dumps(outcome, indent=2)}", flush=True)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        tests = [name for name in TESTS if name in options.only]
        started = [pool.submit(run_tests, TESTS[name], Path(folder, name)) for name in tests]
        for name, future in zip(tests, started, strict=True):
            record(name, future.result())
        for name in (name for name in TIMINGS if name in options.only):
            seconds = min(TIMINGS[name], deadline - time.monotonic())
            record(name, run_timing(name, toy, Path(folder, name), seconds))
    sys.exit(any(stage["status"] != "ok" for stage in stages.values()))


if __name__ == "__main__":
    main()

"""Host time for each step, on the real engines with the card simulated."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from tools.gpu_rehearse.host_worker import CASES
from tools.tables import print_table

ROOT = Path(__file__).parents[2]
Figures = dict[str, float]


def measure(
    checkouts: Sequence[Path], names: Sequence[str], repeats: int
) -> dict[str, list[Figures]]:
    """The medians for each batch and checkout. Checkouts take turns, to meet the same load."""
    with ExitStack() as stack:
        workers = [stack.enter_context(_start(checkout)) for checkout in checkouts]
        medians = {}
        for name in names:
            # The first turn touches memory and captures graphs.
            _, *turns = ([_ask(worker, name) for worker in workers] for _ in range(1 + repeats))
            medians[name] = [
                {key: statistics.median(each[key] for each in its) for key in its[0]}
                for its in zip(*turns, strict=True)
            ]
        return medians


def print_host_times(against: Path | None, names: Sequence[str], repeats: int) -> None:
    header = ["Batch", "Drafts", "Accepted", "Waits", "Host ms", "Serial ms"]
    header += ["Their drafts", "Their host ms", "Their serial ms", "Ratio"] if against else []
    rows = []
    for name, (ours, *others) in measure([ROOT, *filter(None, [against])], names, repeats).items():
        row = [
            f"{ours[key]:.3g}" for key in ("drafts", "accepted", "waits", "host_ms", "serial_ms")
        ]
        for theirs in others:
            row += [f"{theirs[key]:.3g}" for key in ("drafts", "host_ms", "serial_ms")]
            row.append(f"{ours['serial_ms'] / theirs['serial_ms']:.2f}")
        rows.append([name, *row])
    print_table("Host time a step. The serial part is that in which the card is idle", header, rows)


def _start(checkout: Path) -> subprocess.Popen[str]:
    """Each checkout runs its own worker, which knows how to build its engines."""
    packages = [checkout.absolute() / part for part in ("kernels", "workers", "cluster")]
    if not (checkout / "tools/gpu_rehearse/host_worker.py").exists():
        sys.exit(f"{checkout} has no tools/gpu_rehearse. docs/gpu-checks.md says how to add it")
    return subprocess.Popen(
        [sys.executable, "-m", "tools.gpu_rehearse.host_worker"],
        cwd=checkout,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, packages))},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _ask(worker: subprocess.Popen[str], name: str) -> Figures:
    assert worker.stdin
    assert worker.stdout
    print(name, file=worker.stdin, flush=True)
    figures: Figures = json.loads(worker.stdout.readline() or sys.exit(f"{name} failed"))
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="compare with its engines")
    parser.add_argument("--batches", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print_host_times(options.against, options.batches, max(options.repeats, 1))

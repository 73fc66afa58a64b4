"""Runs whole steps at real shapes with no card, compiles every launch, and checks the limits."""

import argparse
import re
import sys

import triton

from tools.gpu_rehearse.cuda import CARDS
from tools.gpu_rehearse.formats import FEW_FORMATS, FORMATS, format_launches
from tools.gpu_rehearse.host import print_host_times
from tools.gpu_rehearse.host_worker import CASES
from tools.gpu_rehearse.report import Report
from tools.gpu_rehearse.steps import MODELS, STEPS, rehearse


def main() -> None:
    parser = argparse.ArgumentParser(prog="make gpu-rehearse", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="*", choices=MODELS, default=MODELS)
    add("--formats", nargs="*", choices=FORMATS, help="of weights; all, or a few if --short")
    add("--steps", nargs="+", choices=STEPS, default=STEPS, help="warm-up has every graph")
    add("--architectures", nargs="+", type=int, choices=CARDS, default=[86, 90])
    add("--kernels", default="", metavar="REGEX", help="compile only those whose names match")
    add("--details", action="store_true", help="list every form of a kernel, and every launch")
    add("--short", action="store_true", help="a few layers of each model, and no host times")
    add("--no-host", action="store_true", help="leave out host times")
    options, report = parser.parse_args(), Report()
    if triton.knobs.runtime.interpret:
        parser.error("Triton cannot compile while TRITON_INTERPRET is set")
    if options.formats is None:
        options.formats = FEW_FORMATS if options.short else FORMATS
    print(f"Triton {triton.__version__}. Nothing here ran on a GPU.")
    for architecture in options.architectures:
        for name in options.models:
            print(f"Rehearsing {name} on sm_{architecture}", file=sys.stderr)
            steps = rehearse(MODELS[name], architecture, options.steps, whole=not options.short)
            report.add(name, architecture, steps, options.kernels)
        for kind in () if options.short else options.formats:
            report.compile(format_launches(kind, architecture), architecture, options.kernels)
        if re.search(options.kernels, "matmul_kernel"):
            sizes = [16] if options.short else [1, 16]
            report.count_instructions(architecture, options.formats, sizes)
    report.print(options.details)
    if not (options.short or options.no_host):
        print_host_times(None, list(CASES), repeats=3)
    sys.exit("\n".join(report.faults()) or None)


if __name__ == "__main__":
    main()

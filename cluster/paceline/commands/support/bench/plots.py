"""A benchmark's runs as a picture."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from paceline.commands.support.bench.summary import Run


def draw(runs: Sequence[Run], path: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    speed, acceptance = figure.subplots(1, 2)
    for index, mode in enumerate(dict.fromkeys(run.mode for run in runs)):
        own = sorted((run for run in runs if run.mode == mode), key=lambda run: run.concurrency)
        style = {"label": mode, "color": f"C{index}", "marker": "o", "markersize": 4}
        speed.plot([r.concurrency for r in own], [r.tokens_per_second for r in own], **style)
        if shares := own[0].acceptance_by_position:
            acceptance.plot(range(1, len(shares) + 1), shares, **style)
    counts = sorted({run.concurrency for run in runs})
    speed.set(title="Speed", xlabel="Requests at once", ylabel="Tokens a second", xscale="log")
    speed.set_xticks(counts, map(str, counts))
    speed.minorticks_off()
    speed.legend(frameon=False)
    acceptance.set(title=f"Acceptance, at {counts[0]} at once", xlabel="Position in the draft")
    acceptance.set_ylabel("Share of rounds that accept it")
    acceptance.locator_params("x", integer=True)
    for axes in (speed, acceptance):
        axes.set_ylim(bottom=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    figure.savefig(path, dpi=110)

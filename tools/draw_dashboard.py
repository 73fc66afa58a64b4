"""Draws the Grafana dashboard's panels from a Prometheus, for a machine that has no Grafana.

python -m tools.draw_dashboard http://127.0.0.1:9090 docs/dashboard.png
"""

import json
import math
import re
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import typer
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, Formatter, PercentFormatter, StrMethodFormatter

DASHBOARD = Path(__file__).parents[1] / "deploy" / "monitoring" / "dashboard.json"
_COLUMNS, _POINTS, _MOST_IN_LEGEND = 24, 120, 8
_UNITS: dict[str, Formatter] = {
    "percentunit": PercentFormatter(1, decimals=0),
    "s": EngFormatter("s"),
    **dict.fromkeys(["ops", "reqps"], StrMethodFormatter("{x:.3g}/s")),
}

Panel = dict[str, Any]
Line = tuple[str, list[tuple[float, float]]]


def panels() -> list[Panel]:
    return list(json.loads(DASHBOARD.read_text())["panels"])


def ask(prometheus: str, route: str, **parameters: object) -> Any:
    url = f"{prometheus}/api/v1/{route}?{urlencode(parameters)}"
    with build_opener(ProxyHandler({})).open(url, timeout=60) as response:
        return json.load(response)["data"]


def lines(prometheus: str, target: Panel, seconds: float, window: str) -> list[Line]:
    """One query's series, each with its legend and its points, timed in minutes before now."""
    query = target["expr"].replace("$job", "paceline").replace("$__rate_interval", window)
    now = time.time()
    span = {"start": now - seconds, "end": now, "step": round(seconds / _POINTS, 3)}
    found = []
    for series in ask(prometheus, "query_range", query=query, **span)["result"]:
        legend = re.sub(r"\{(\{\w+\})\}", r"\1", target["legendFormat"]).format(**series["metric"])
        points = [((at - now) / 60, float(value)) for at, value in series["values"]]
        if any(math.isfinite(value) for _, value in points):
            found.append((legend, points))
    return found


def _draw(axes: Axes, panel: Panel, found: list[Line], minutes: float) -> None:
    unit = _UNITS.get(panel["fieldConfig"]["defaults"]["unit"], StrMethodFormatter("{x:.3g}"))
    axes.set_title(panel["title"], loc="left", fontsize=11)
    axes.yaxis.set_major_formatter(unit)
    if panel["type"] == "stat" or not found:
        text = unit(found[0][1][-1][1]) if found else "No data"
        axes.text(0, 0.4, text, fontsize=26, color="C0", va="center", transform=axes.transAxes)
        axes.set_axis_off()
        return
    for legend, points in found:
        axes.plot(*zip(*points, strict=True), label=legend)
    axes.set(xlim=(-minutes, 0), ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if len(found) <= _MOST_IN_LEGEND:
        axes.legend(fontsize=8, ncols=2, framealpha=0.7, edgecolor="none")


def main(prometheus: str, picture: Path, minutes: float = 60, window: str = "1m") -> None:
    """`window` stands for Grafana's rate interval, which is at least four scrapes."""
    rows = max(each["gridPos"]["y"] + each["gridPos"]["h"] for each in panels())
    figure = Figure(figsize=(13, 0.3 * rows))
    figure.supxlabel("Minutes", fontsize=10)
    for panel in panels():
        x, y, w, h = (panel["gridPos"][name] for name in "xywh")
        box = (x + 1.3) / _COLUMNS, 1 - (y + h - 1) / (rows + 1), (w - 1.6) / _COLUMNS
        axes = figure.add_axes((*box, (h - 2.2) / (rows + 1)))
        asked = (lines(prometheus, each, 60 * minutes, window) for each in panel["targets"])
        _draw(axes, panel, [line for found in asked for line in found], minutes)
    figure.savefig(picture, dpi=100)


if __name__ == "__main__":
    typer.run(main)

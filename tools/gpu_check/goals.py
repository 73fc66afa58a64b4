"""The figures that compare one timing with another, and what each should be."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple


class Ratio(NamedTuple):
    name: str
    value: float
    goal: str = ""
    met: bool | None = None


# Each round with the most plain steps that it should cost.
_ROUNDS = [("dense", "chain_15", 1.25), ("split", "chain_15", 1.35), ("hybrid", "tree_22", 1.5)]
_BANDWIDTH_SHARE = 0.75


def ratios(stages: Mapping[str, Mapping[str, Any]]) -> Iterator[Ratio]:
    """From each stage's figures. Those that lack a timing are left out."""
    for stage, batch, most in _ROUNDS:
        if batch in (figures := stages.get(stage, {})):
            steps = round(figures[batch]["ms"] / figures["plain"]["ms"], 3)
            yield Ratio(f"{stage}: {batch} in plain steps", steps, f"at most {most}", steps <= most)
    for stage in ("dense", "hybrid"):
        usual, fixed = stages.get(stage, {}), stages.get(f"{stage}-deterministic", {})
        if share := usual.get("share_of_bandwidth"):
            name, goal = f"{stage}: a plain step's share of the bandwidth", _BANDWIDTH_SHARE
            yield Ratio(name, share, f"at least {goal}", share >= goal)
        for batch in ("plain", "chain_15", "tree_22", "prompt_plain"):
            if batch in usual and batch in fixed:
                cost = round(fixed[batch]["ms"] / usual[batch]["ms"], 3)
                yield Ratio(f"{stage}: {batch}, deterministic over usual", cost)
        if "texts_parting" in usual:
            yield Ratio(f"{stage}: texts that part", sum(usual["texts_parting"]["parted"].values()))
        if "texts_parting" in fixed:
            parted = sum(fixed["texts_parting"]["parted"].values())
            yield Ratio(f"{stage}: texts that part, deterministic", parted, "0", not parted)

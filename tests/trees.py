"""Random trees, as lists of parents."""

from hypothesis import strategies

trees = strategies.lists(strategies.floats(0, 1, exclude_max=True), max_size=24).map(
    lambda draws: [-1, *(int(draw * (row + 1)) for row, draw in enumerate(draws))]
)


def ancestors(parents, row):
    return [*ancestors(parents, parents[row]), row] if row >= 0 else []

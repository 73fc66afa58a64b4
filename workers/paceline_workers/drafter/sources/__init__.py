"""The guess sources that `--drafter` can name, alone or after a `+`."""

from collections.abc import Callable

from paceline_workers.drafter.guesses import GuessSource, Text
from paceline_workers.drafter.sources.lookup import Lookup

SOURCES: dict[str, Callable[[Text], GuessSource]] = {
    "lookup": Lookup,
}

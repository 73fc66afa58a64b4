"""The guess sources that `--drafter` can name, alone or after a `+`."""

from collections.abc import Callable

from paceline_workers.drafter.guesses import Source
from paceline_workers.drafter.sources.lookup import PromptLookup
from paceline_workers.drafter.sources.replies import ReplyStore

SOURCES: dict[str, Callable[..., Source]] = {
    "lookup": PromptLookup,
    "replies": ReplyStore,
}

"""Prints docs/settings.md from the settings' one definition: `python -m tools.settings_page`."""

from typing import Literal, get_args, get_origin

from paceline.config import Settings

_INTRODUCTION = """\
# Settings

A [config file](deploying.md) takes these as its `args`. On the command line, `model` is the first
argument and the others are options with dashes, as in `--max-model-len`. `generate` and `bench`
take those that concern the engines. `python -m tools.settings_page` writes this page.

| Setting | Meaning |
|---|---|
"""


def page() -> str:
    rows = []
    for name, field in Settings.model_fields.items():
        sentences = [field.description or ""]
        if get_origin(field.annotation) is Literal:
            sentences.append(f"One of {', '.join(f'`{v}`' for v in get_args(field.annotation))}.")
        if field.default is not None:
            sentences.append(f"Default: `{str(field.default).lower()}`.")
        rows.append(f"| `{name}` | {' '.join(sentences)} |\n")
    return _INTRODUCTION + "".join(rows)


if __name__ == "__main__":
    print(page(), end="")

"""A command that also takes vLLM's command line, and vLLM's `--config` file of options."""

import json
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from paceline.config import CHOICES
from paceline.vllm_options import name_of, switch_of, translate
from paceline.yaml_file import read_yaml
from paceline_workers.errors import PacelineError

Options = Mapping[str, Any]
"""Typer's, by name."""


class ModelCommand(TyperCommand):
    """Its one argument is MODEL. Typer is handed only Paceline's own spellings."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        known = [each for each in self.get_params(ctx) if each.param_type_name == "option"]
        options = {name_of(flag): each for each in known for flag in each.opts}
        given, extra = _read(args, options)
        if "--help" in given:
            return super().parse_args(ctx, ["--help"])
        if "--config" in given and (stated := _options_in(Path(given["--config"]), options)):
            del given["--config"]
            typed = {_subject(key, options) for key in given}
            given = {k: v for k, v in stated.items() if _subject(k, options) not in typed} | given
        try:
            values = translate(given, {name: CHOICES.get(name, ()) for name in ("model", *options)})
        except ValueError as error:
            raise PacelineError(str(error)) from None
        values = {name: value for name, value in values.items() if value is not None}
        model = [str(values.pop("model"))] if "model" in values else []
        words = [word for name, value in values.items() for word in _words(name, value, options)]
        return super().parse_args(ctx, [*words, "--", *model, *extra])


def _subject(key: object, options: Options) -> str:
    return (switch_of(key, options) or [name_of(key)])[0]


def _is_flag(word: str) -> bool:
    return word.startswith("-") and not word[1:2].isdigit()


def _read(args: list[str], options: Options) -> tuple[dict[str, Any], list[str]]:
    """Each flag as it was typed, with its last value, and the words that belong to none."""
    given, bare, words = dict[str, Any](), list[str](), deque(args)
    typed: dict[str, str] = {}
    has_model = any(word.partition("=")[0] == "--model" for word in args)
    while words and (word := words.popleft()) != "--":
        if not _is_flag(word):
            bare.append(word)
            continue
        flag, equals, text = word.partition("=")
        name = _subject(flag, options)
        option, values = options.get(name), [text] if equals else []
        is_switch = switch_of(flag, options) or (option and option.is_flag)
        if not (values or is_switch) and (option or name == "model"):
            if not words:
                raise PacelineError(f"{flag} needs a value")
            values.append(words.popleft())
        # In vLLM one flag takes a whole list. Here MODEL may follow it, if it has not come yet.
        listing = option and option.multiple and (has_model or bare)
        while words and not (_is_flag(words[0]) or is_switch) and (listing or not values):
            values.append(words.popleft())
        if option and option.multiple:
            given.setdefault(typed.setdefault(name, flag), []).extend(values)
        else:
            given.pop(typed.get(name, ""), None)
            given[flag], typed[name] = values[0] if values else True, flag
    bare += words
    if bare and not has_model:
        given["model"] = bare.pop(0)
    return given, bare


def _options_in(path: Path, options: Options) -> dict[Any, Any] | None:
    """None for a Serve config, if that is this command's own `--config`."""
    if "config" in options and not path.is_file():  # A pipe can be read only once.
        return None
    values = read_yaml(path)
    if isinstance(values, dict) and values and not values.keys() & {"applications", "http_options"}:
        return values
    if "config" not in options:
        raise PacelineError(f"{path} must hold options, one a line, as in `max-model-len: 4096`")
    return None


def _words(name: str, value: Any, options: Options) -> Iterator[str]:
    option = options[name]
    if not option.is_flag:
        values = value if isinstance(value, list) else [value]
        if len(values) != 1 and not option.multiple:
            raise PacelineError(f"{name} takes one value, not a list")
        for each in values:
            yield option.opts[0]
            yield json.dumps(each, default=str) if isinstance(each, dict) else str(each)
    elif (state := str(value).lower()) in ("true", "false"):
        yield from (option.opts if state == "true" else option.secondary_opts)[:1]
    else:
        raise PacelineError(f"{name} is true or false, and cannot be {value!r}")

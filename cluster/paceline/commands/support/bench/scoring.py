"""Marking answers in the manner of GSM8K and MATH: the final value must match, in any notation."""

import re
from fractions import Fraction

_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)(?:/\d+)?")
_DECORATION = re.compile(r"\\(?:left|right|[!,;$% ])|\^\{?\\circ\}?|[\s$%]|,(?=\d{3}\b)")


def is_right(reply: str, answer: str) -> bool:
    """`answer` is the value alone, or a worked solution that marks it."""
    given = _marked(reply) or next(reversed(_NUMBER.findall(reply)), None)
    return given is not None and _plain(given) == _plain(_marked(answer) or answer)


def _marked(text: str) -> str | None:
    """What is in the last box, or else after a last `####` that is not a heading."""
    _, boxed, rest = text.rpartition("\\boxed{")
    depth = 1
    for at, character in enumerate(rest if boxed else ""):
        if not (depth := depth + (character == "{") - (character == "}")):
            return rest[:at]
    found = re.search(r"####\s*(\S*\d\S*)\s*$", text)
    return found[1] if found else None


def _plain(value: str) -> Fraction | str:
    value = re.sub(r"\\text\{([^}]*)\}", r"\1", _DECORATION.sub("", value)).rstrip(".")
    value = re.sub(r"\\[dt]frac", r"\\frac", value)
    value = re.sub(r"\\frac(?:\{(\d+)\}|(\d))(?:\{(\d+)\}|(\d))", r"\1\2/\3\4", value)
    is_number = re.fullmatch(r"-?(\d{1,99}(/0*[1-9]\d{0,99})?|\d{0,99}\.\d{1,99})", value)
    return Fraction(value) if is_number else value

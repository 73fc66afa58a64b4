"""The same reply in each family's syntax, and a small chat template that writes calls that way."""

import json
from typing import NamedTuple

from paceline.frontend.reply.syntax import CALL_SYNTAXES, THINKINGS

WRITE = {
    "name": "write",
    "parameters": {
        "type": "object",
        "properties": {
            "at": {"type": "array", "items": {"type": "integer", "minimum": 0}},
            "mode": {"enum": ["7", "new"]},
            "text": {"type": "string", "description": "All of it."},
        },
        "required": ["text"],
        "additionalProperties": False,
    },
}
TEXT = 'one "é"\n<b>\\ two'
ARGUMENTS = {"at": [1, 20], "mode": "7", "text": TEXT}
_JSON, _VALUES = json.dumps(ARGUMENTS, ensure_ascii=False), ARGUMENTS | {"at": "[1, 20]"}


class Family(NamedTuple):
    name: str
    call: str
    """With NAME, and @ for the arguments."""
    pair: str = ""
    """With KEY and VALUE, if the arguments are not JSON."""
    calls: tuple[str, str, str] = ("", "", "")
    thought: tuple[str, str] = ("<think>", "</think>")

    @property
    def syntaxes(self):
        (thinking,) = (each for each in THINKINGS if each.opener == self.thought[0])
        return CALL_SYNTAXES[self.name], thinking

    @property
    def reply(self):
        pairs = (self.pair.replace("KEY", k).replace("VALUE", v) for k, v in _VALUES.items())
        arguments = "".join(pairs) or _JSON
        if self.name == "gemma":
            arguments = f'at:[1,20],mode:<|"|>7<|"|>,text:<|"|>{TEXT}<|"|>'
        call = self._call("write", arguments)
        opening, between, closing = self.calls
        return "So.".join(self.thought) + opening + call + between + call + closing

    @property
    def template(self):
        pair = self.pair.replace("KEY", "{{ k }}").replace("VALUE", "{{ v }}")
        loop = "{% for k, v in c.function.arguments.items() %}{{ '' }}" + pair + "{% endfor %}"
        arguments = loop if pair else "{{ c.function.arguments | tojson }}"
        call = self._call("{{ c.function.name }}", arguments).replace("{{%", "{{ '{' }}{%")
        return (
            "{% for t in tools or [] %}{{ t.function.description }}{% endfor %}"
            "{% for m in messages %}|{{ m.role }}:{{ m.content }}{% for c in m.tool_calls %}"
            f"{self.calls[0]}{call.replace('a1b2c3d4e', '{{ c.id }}')}"
            "{% endfor %}{% endfor %}|assistant:{#" + "".join(self.thought) + "#}"
        )

    def _call(self, name, arguments):
        return self.call.replace("NAME", name).replace("@", arguments)


_DEEPSEEK = "<｜tool▁call▁begin｜>%s<｜tool▁call▁end｜>"
_SECTION = "<｜tool▁calls▁begin｜>", "\n", "<｜tool▁calls▁end｜>"
_LINES, _THINK, _TURN = ("", "\n", ""), ("[THINK]", "[/THINK]"), "<|start|>assistant"
_ALL = [
    Family("hermes", '<tool_call>\n{"name": "NAME", "arguments": @}\n</tool_call>', "", _LINES),
    Family(
        "qwen3-coder",
        "<tool_call>\n<function=NAME>\n@</function>\n</tool_call>",
        "<parameter=KEY>\nVALUE\n</parameter>\n",
        _LINES,
    ),
    Family(
        "glm", "<tool_call>NAME@</tool_call>", "<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>"
    ),
    Family("llama", '{"name": "NAME", "parameters": @}', calls=("", "; ", "")),
    Family("mistral", "[TOOL_CALLS]NAME[ARGS]@", thought=_THINK),
    Family("mistral-small", "[TOOL_CALLS]NAME[CALL_ID]a1b2c3d4e[ARGS]@", thought=_THINK),
    Family(
        "mistral-nemo",
        '{"name": "NAME", "arguments": @, "id": "a1b2c3d4e"}',
        calls=("[TOOL_CALLS][", ", ", "]"),
    ),
    Family("deepseek-v3.1", _DEEPSEEK % "NAME<｜tool▁sep｜>@", "", (_SECTION[0], "", _SECTION[2])),
    Family("deepseek-r1", _DEEPSEEK % "function<｜tool▁sep｜>NAME\n```json\n@\n```", "", _SECTION),
    Family(
        "gemma",
        "<|tool_call>call:NAME{@}<tool_call|>",
        'KEY:<|"|>VALUE<|"|>',
        thought=("<|channel>thought\n", "<channel|>"),
    ),
    Family(
        "harmony",
        " to=functions.NAME<|channel|>commentary json<|message|>@<|call|>",
        calls=("", _TURN, ""),
        thought=("<|channel|>analysis<|message|>", "<|end|>" + _TURN),
    ),
]
FAMILIES = {family.name: family for family in _ALL}

"""Every order of messages, on templates that each refuse or drop something."""

import json
import random
import re
from pathlib import Path

import pytest

from paceline.frontend.prompt.rendering import template_inputs
from paceline.frontend.prompt.template import Template
from paceline.frontend.prompt.tokenizer import Tokenizer
from paceline.frontend.reply.syntax import CALL_SYNTAXES
from paceline.frontend.request.chat import Chat
from paceline_workers.checkpoints.targets import read_target_config
from paceline_workers.errors import PacelineError
from tests.cluster.families import FAMILIES, WRITE
from tests.support import TINY

PUBLISHED = Path(__file__).parents[4] / "shared" / "outside" / "templates"
TOOLS = [{"function": WRITE}]


def turns(check="", text="m.content", calls="m.tool_calls", arguments="| tojson"):
    return (
        "{{ tools or '' }}{% set ns = namespace(turn=0) %}{% for m in messages %}"
        + (check and "{% if " + check + " %}{{ raise_exception('No') }}{% endif %}")
        + "{% if m.role in ('user', 'assistant') and not m.tool_calls %}"
        "{% set ns.turn = ns.turn + 1 %}{% endif %}"
        "|{{ m.role }}:{{ " + text + " }}{% for c in " + calls + " %}"
        "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments " + arguments + " }}"
        "{% endfor %}{% endfor %}"
    )


_OUT_OF_TURN = "m.role == ('assistant', 'user')[ns.turn % 2] and not m.tool_calls"
_MUTE_CALLS = "'' if m.tool_calls else m.content"
FUSSY = {
    "easy": turns(),
    "one system": turns("m.role == 'system' and not loop.first"),
    "no system": turns("m.role == 'system'"),
    "drops system": turns(text="m.content * (m.role != 'system' or loop.first)"),
    "hoists system": "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
    + turns(text="m.content * (m.role != 'system')"),
    "alternates": turns(_OUT_OF_TURN),
    "mute calls": turns(text=_MUTE_CALLS),
    "alternates and mute": turns(_OUT_OF_TURN, _MUTE_CALLS),
    "first call": turns(calls="(m.tool_calls or [])[:1]"),
    "short ids": turns("m.role == 'tool' and m.tool_call_id | length != 9"),
    "no strays": turns("m.role == 'tool' and (loop.first or loop.previtem.role == 'user')"),
    "objects": turns(arguments="| dictsort and c.function.arguments | tojson"),
    "text": turns(arguments="+ ''"),
    "no empty reply": turns("m.role == 'assistant' and not (m.content or m.tool_calls)"),
    "two roles": turns("m.role != ('user', 'assistant')[loop.index0 % 2]", calls="[]"),
}


class Renderer:
    def __init__(self, source):
        self.tokenizer = Tokenizer(read_target_config(Path(TINY)), TOKENS, source)
        self.template = Template(source, self.tokenizer.render_chat)

    def __call__(self, messages, **fields):
        chat = Chat.read({"messages": messages} | fields)
        messages, variables = template_inputs(chat, self.template)
        return self.tokenizer.render_chat(messages, True, variables)


TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def chat_of(order):
    """s, u, a and t are roles. c calls, C also talks, p calls twice, x was cut off, e is empty."""
    messages, waiting = [], []
    for at, kind in enumerate(order):
        role = {"s": "system", "u": "user", "t": "tool"}.get(kind, "assistant")
        message = {"role": role, "content": "" if kind in "cpxe" else f"text{at}."}
        if kind in "cCpx":
            waiting = [f"call_{at}_{n}" for n in range(1 + (kind == "p"))]
            texts = [json.dumps({"text": f"text{at}{'ab'[n]}."}) for n in range(len(waiting))]
            message["tool_calls"] = [
                {
                    "id": id,
                    "function": {"name": "write", "arguments": text[: -2 * (kind == "x") or None]},
                }
                for id, text in zip(waiting, texts, strict=True)
            ]
        if kind == "C":
            message["reasoning"] = "Hm"
        if kind == "t":
            message["tool_call_id"] = waiting.pop(0) if waiting else "lost"
        messages.append(message)
    return messages


def orders(count):
    choose = random.Random(0).choices
    yield from ("sus", "uu", "uctu", "suCtsCtau", "s", "a", "t", "uptt", "uxt", "ueu")
    for at in range(count):
        yield "".join(choose([*"suuatcCe", "ct", "Ct", "ptt", "xt"], k=1 + at % 8))


def check_no_text_is_lost(render, count):
    for at, order in enumerate(orders(count)):
        messages = chat_of(order)
        text = render(messages, tools=TOOLS[: at % 3])
        for said in re.findall(r"text\d+[ab]?\.", json.dumps(messages)):
            assert text.count(said) == 1, (order, said)
        assert at % 3 == 0 or "All of it." in text, order


@pytest.mark.parametrize("name", FUSSY)
def test_any_order_renders_with_all_its_text(name):
    check_no_text_is_lost(Renderer(FUSSY[name]), 60)


@pytest.mark.slow
@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="needs the published templates in ../shared")
def test_any_order_renders_on_published_templates():
    for path in sorted(PUBLISHED.glob("*.jinja")):
        check_no_text_is_lost(Renderer(path.read_text()), 60)


def call(at):
    return f'[TOOL_CALLS]write[ARGS]{{"text": "text{at}."}}'


@pytest.mark.parametrize(
    ("name", "order", "expected"),
    [
        ("easy", "suus", "|system:text0.|user:text1.|user:text2.|system:text3."),
        (
            "one system",
            "susau",
            "|system:text0.|user:text1.\n\ntext2.|assistant:text3.|user:text4.",
        ),
        ("one system", "suctss", f"{call('2a')}|tool:text3.\n\ntext4.\n\ntext5."),
        ("hoists system", "suas", "text0.|system:|user:text1.|assistant:text2.|user:text3."),
        ("no system", "su", "|user:text0.\n\ntext1."),
        ("alternates", "uu", "|user:text0.\n\ntext1."),
        ("alternates", "uctu", f"|assistant:{call('1a')}|tool:text2.|assistant:OK.|user:text3."),
        ("mute calls", "uCt", f"|assistant:text1.|assistant:{call('1a')}|tool:text2."),
        ("alternates and mute", "uCta", f"{call('1a')}|tool:text1.\n\ntext2.|assistant:text3."),
        ("first call", "uptt", f"{call('1a')}|tool:text2.|assistant:{call('1b')}|tool:text3."),
        ("easy", "uxt", '[ARGS]"{\\"text\\": \\"text1a."|tool:text2.'),
        ("objects", "uxt", '[ARGS]{"arguments": "{\\"text\\": \\"text1a."}|tool:text2.'),
        ("text", "uct", f"{call('1a')}|tool:text2."),
    ],
)
def test_only_what_a_template_needs_is_changed(name, order, expected):
    assert Renderer(FUSSY[name])(chat_of(order)).endswith(expected)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_template_s_syntax_is_learnt_by_rendering_it(name):
    template = Renderer(FAMILIES[name].template).template
    assert (template.calls, template.thinking) == FAMILIES[name].syntaxes


def test_tools_that_a_template_does_not_show_are_listed_with_its_own_syntax():
    render = Renderer(FUSSY["easy"].replace("{{ tools or '' }}", ""))
    assert render.template.calls is CALL_SYNTAXES["mistral"]
    assert (
        '[TOOL_CALLS]<its name>[ARGS]<a JSON object>\nThese are the tools:\n{"name": "write"'
        in (render(chat_of("u"), tools=TOOLS))
    )


@pytest.mark.parametrize(
    ("taken", "asked", "given"),
    [
        ("low medium xhigh", "high", "xhigh"),
        ("low medium xhigh", "medium", "medium"),
        ("low medium xhigh", "none", "low"),
        ("none high", "minimal", "high"),
        ("none high", "max", "high"),
        ("none high", "none", "none"),
    ],
)
def test_an_effort_that_the_template_refuses_becomes_the_nearest(taken, asked, given):
    check = f"reasoning_effort is defined and reasoning_effort not in {taken.split()}"
    render = Renderer(turns(check) + "|{{ reasoning_effort }} {{ enable_thinking }}")
    assert render(chat_of("u"), reasoning_effort=asked).endswith(f"|{given} {asked != 'none'}")
    with pytest.raises(PacelineError, match="refuses"):
        render(chat_of("u"), reasoning_effort=asked, chat_template_kwargs={"reasoning_effort": 1})

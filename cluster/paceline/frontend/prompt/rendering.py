"""A chat as its template wants it."""

from collections.abc import Iterable
from itertools import takewhile

from paceline.frontend.prompt.repairs import REPAIRS, Repair, calls_as_text, merged, one_call_each
from paceline.frontend.prompt.template import Template
from paceline.frontend.reply.syntax import CALL_SYNTAXES, HERMES, CallSyntax
from paceline.frontend.reply.values import dumped
from paceline.frontend.request.chat import Chat, Message
from paceline.frontend.request.fields import Json


def template_inputs(chat: Chat, template: Template) -> tuple[list[Json], Json]:
    """The messages, and the template's other variables."""
    messages = [_plain(message) for message in chat.messages]
    variables: Json = {}
    if effort := chat.reasoning_effort:
        variables = {"enable_thinking": effort != "none"}
    variables |= chat.chat_template_kwargs
    if effort and "reasoning_effort" not in variables:
        variables["reasoning_effort"] = template.nearest_effort(effort, variables)
    if template.calls is None:
        messages = list(calls_as_text(messages))
    elif template.calls is CALL_SYNTAXES["llama"]:
        messages = list(one_call_each(messages))
    if chat.callable:
        functions = [
            t.function.model_dump(exclude_none=True, exclude={"strict"}) for t in chat.tools
        ]
        if tools := template.calls and _as_tools(functions, template, variables):
            variables["tools"] = tools
        else:
            listed = {"role": "system", "content": _listing(functions, template.calls or HERMES)}
            messages.insert(int(messages[0]["role"] == "system"), listed)
    if system := list(takewhile(lambda each: each["role"] == "system", messages)):
        messages[: len(system)] = [merged(system)]  # Many templates allow only one.
    repairs = _needed(messages, template, chat.add_generation_prompt, variables)
    return list(map(template.spelling.spell, _repaired(messages, repairs))), variables


def _plain(message: Message) -> Json:
    values = message.model_dump(
        exclude_none=True, exclude=None if message.tool_calls else {"tool_calls"}
    )
    return values | {"role": "system"} if message.role == "developer" else values


def _as_tools(functions: list[Json], template: Template, variables: Json) -> list[Json] | None:
    """Some templates fail on a function without a description, and some show no tools at all."""
    for defaults in ({}, {"description": "", "parameters": {"type": "object", "properties": {}}}):
        tools = [{"type": "function", "function": f | defaults | f} for f in functions]
        if template.takes(tools, variables):
            return tools
    return None


def _listing(functions: list[Json], syntax: CallSyntax) -> str:
    example = (HERMES if syntax.pairs else syntax).written("<its name>", "<a JSON object>")
    listed = "\n".join(map(dumped, functions))
    return f"To use a tool, write:\n{example}\nThese are the tools:\n{listed}"


def _needed(messages: list[Json], template: Template, reply: bool, variables: Json) -> list[Repair]:
    """The repairs without which the template would fail, or lose some text.

    What a template takes depends on the whole order of a chat, so this is tried on its outline.
    """
    outline, keeps = template.outline(messages, reply, variables)
    repairs = list(REPAIRS)
    if keeps(outline) or not keeps(sound := _repaired(outline, repairs)):
        return []
    for repair in sorted(REPAIRS, key=REPAIRS.__getitem__, reverse=True):
        fewer = [each for each in repairs if each is not repair]
        if (plainer := _repaired(outline, fewer)) == sound or keeps(plainer):
            repairs, sound = fewer, plainer
    return repairs


def _repaired(messages: list[Json], repairs: Iterable[Repair]) -> list[Json]:
    for repair in repairs:
        messages = list(repair(messages))
    return messages

"""A chat as its template wants it."""

import json
from collections.abc import Sequence

from paceline.frontend.reply.syntax import CALL, END_CALL, Syntax
from paceline.frontend.request.chat import Chat, Message
from paceline.frontend.request.fields import Json

_HOW_TO_CALL = f"""To use a tool, write:
{CALL}
{{"name": <its name>, "arguments": <a JSON object>}}
{END_CALL}
These are the tools:
"""


def template_inputs(chat: Chat, syntax: Syntax) -> tuple[list[Json], Json]:
    """The messages, and the template's other variables."""
    messages = [_plain(message) for message in chat.messages]
    tools = [
        {
            "type": "function",
            "function": tool.function.model_dump(exclude_none=True, exclude={"strict"}),
        }
        for tool in (chat.tools if chat.callable else ())
    ]
    variables: Json = {}
    if effort := chat.reasoning_effort:
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    if syntax.calls is None:
        messages = _with_tools_as_text(messages, tools)
    elif tools:
        variables["tools"] = tools
    if syntax.calls == "bare":
        messages = [piece for message in messages for piece in _one_call_each(message)]
    while len(messages) > 1 and messages[0]["role"] == messages[1]["role"] == "system":
        _join(messages[0], messages.pop(1)["content"])  # Many templates allow only one.
    return messages, variables | chat.chat_template_kwargs


def _plain(message: Message) -> Json:
    values = message.model_dump(
        exclude_none=True, exclude=None if message.tool_calls else {"tool_calls"}
    )
    return values | {"role": "system"} if message.role == "developer" else values


def _one_call_each(message: Json) -> list[Json]:
    """Llama 3's template refuses more."""
    return [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())] or [message]


def _with_tools_as_text(messages: Sequence[Json], tools: Sequence[Json]) -> list[Json]:
    """For a template that would drop them."""
    written: list[Json] = []
    answering = False
    for message in messages:
        for call in message.pop("tool_calls", ()):
            _join(
                message, f"{CALL}\n{json.dumps(call['function'], ensure_ascii=False)}\n{END_CALL}"
            )
        if message["role"] == "tool":
            if not answering:
                written.append({"role": "user", "content": ""})
            _join(written[-1], f"<tool_response>\n{message['content']}\n</tool_response>")
        else:
            written.append(message)
        answering = message["role"] == "tool"
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        at = int(written[0]["role"] == "system")
        written.insert(at, {"role": "system", "content": _HOW_TO_CALL + listed})
    return written


def _join(message: Json, more: str) -> None:
    message["content"] = "\n\n".join(filter(None, [message["content"], more]))

"""Ways to put messages in a form that more templates take. None loses any text.

With all of them made, only the user and the assistant are left, and they take turns.
"""

import base64
import hashlib
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby

from paceline.frontend.reply.syntax import HERMES
from paceline.frontend.reply.values import dumped
from paceline.frontend.request.fields import Json

Repair = Callable[[list[Json]], Iterable[Json]]

# For a turn that a template insists on.
_QUESTION, _REPLY = {"role": "user", "content": "Go on."}, {"role": "assistant", "content": "OK."}


def joined(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def merged(messages: list[Json]) -> Json:
    """One message that says all that these do."""
    message = messages[0] | {"content": joined(*(each["content"] for each in messages))}
    if reasoning := joined(*(each.get("reasoning_content") for each in messages)):
        message["reasoning_content"] = reasoning
    if calls := [call for each in messages for call in each.get("tool_calls", ())]:
        message["tool_calls"] = calls
    return message


def short_ids(messages: list[Json]) -> Iterator[Json]:
    """Mistral's templates want nine letters or digits."""

    def short(call_id: str) -> str:
        return base64.b32encode(hashlib.sha256(call_id.encode()).digest()).decode()[:9]

    for message in messages:
        if message["role"] == "tool":
            yield message | {"tool_call_id": short(message.get("tool_call_id", ""))}
        else:
            yield with_calls(message, lambda call: call | {"id": short(call["id"])})


def arguments_as_objects(messages: list[Json]) -> Iterator[Json]:
    """Those of a past call that was cut off are text."""
    for message in messages:
        yield with_arguments(message, lambda a: a if isinstance(a, dict) else {"arguments": a})


def late_system_as_user(messages: list[Json]) -> Iterator[Json]:
    """One after a result joins that. At a user's turn, templates drop all the reasoning so far."""
    first = int(messages[0]["role"] == "system")
    yield from messages[:first]
    runs: list[list[Json]] = []
    for message in messages[first:]:
        if message["role"] == "system" and runs and runs[-1][0]["role"] == "tool":
            runs[-1].append(message)
        else:
            runs.append([message])
    yield from system_as_user(list(map(merged, runs)))


def system_as_user(messages: list[Json]) -> Iterator[Json]:
    for _, group in groupby(messages, lambda each: each["role"] in ("system", "user")):
        run = list(group)
        if any(each["role"] == "system" for each in run):
            yield merged(run) | {"role": "user"}
        else:
            yield from run


def stray_results_as_text(messages: list[Json]) -> Iterator[Json]:
    for message, results in _exchanges(messages):
        ids = {call["id"] for each in message for call in each.get("tool_calls", ())}
        yield from message
        yield from (each for each in results if each.get("tool_call_id", "") in ids)
        yield from _as_user([each for each in results if each.get("tool_call_id", "") not in ids])


def calls_as_text(messages: list[Json]) -> Iterator[Json]:
    for message, results in _exchanges(messages):
        for each in message:
            functions = (call["function"] for call in each.get("tool_calls", ()))
            calls = (HERMES.written(dumped(f["name"]), dumped(f["arguments"])) for f in functions)
            yield _without(each, "tool_calls") | {"content": joined(each["content"], *calls)}
        yield from _as_user(results)


def merge_neighbours(messages: list[Json]) -> Iterator[Json]:
    for role, group in groupby(messages, lambda each: each["role"]):
        run = list(group)
        yield from run if role == "tool" else [merged(run)]


def fill_empty_replies(messages: list[Json]) -> Iterator[Json]:
    for message in messages:
        empty = message["role"] == "assistant" and not message["content"]
        yield message | _REPLY if empty and "tool_calls" not in message else message


def remarks_in_results(messages: list[Json]) -> Iterator[Json]:
    """For templates with no place for what is said beside a call, nor for a turn that says it."""
    for message, results in _exchanges(messages):
        if message and results and "tool_calls" in message[0]:
            yield message[0] | {"content": ""}
            yield results[0] | {"content": joined(message[0]["content"], results[0]["content"])}
            yield from results[1:]
        else:
            yield from message + results


def remarks_as_turns(messages: list[Json]) -> Iterator[Json]:
    for message in messages:
        if message["content"] and "tool_calls" in message:
            yield {"role": "assistant", "content": message["content"]}
            yield message | {"content": ""}
        else:
            yield message


def one_call_each(messages: list[Json]) -> Iterator[Json]:
    for message in messages:
        calls = message.get("tool_calls", ())
        yield message | {"tool_calls": calls[:1]} if calls else message
        for call in calls[1:]:
            yield {"role": "assistant", "content": "", "tool_calls": [call]}


def result_after_each_call(messages: list[Json]) -> Iterator[Json]:
    """A template that takes one call a message names a result after the last call."""
    for message, results in _exchanges(messages):
        waiting = defaultdict[str, deque[Json]](deque)
        for result in results:
            waiting[result.get("tool_call_id", "")].append(result)
        for each in one_call_each(message):
            yield each
            for call in each.get("tool_calls", ()):
                if waiting[call["id"]]:
                    yield waiting[call["id"]].popleft()
        yield from (result for rest in waiting.values() for result in rest)


def user_first(messages: list[Json]) -> Iterator[Json]:
    first = int(messages[0]["role"] == "system")
    yield from messages[:first]
    if [each["role"] for each in messages[first : first + 1]] != ["user"]:
        yield _QUESTION
    yield from messages[first:]


def reply_before_user(messages: list[Json]) -> Iterator[Json]:
    """Mistral's templates do not count calls and results as a reply."""
    asked = called = False
    for message in messages:
        if message["role"] == "tool" or "tool_calls" in message:
            called = True
        else:
            if asked and called and message["role"] == "user":
                yield _REPLY
            asked, called = message["role"] == "user", False
        yield message


REPAIRS: dict[Repair, int] = {
    arguments_as_objects: 1,
    late_system_as_user: 1,
    system_as_user: 3,
    user_first: 2,
    stray_results_as_text: 2,
    calls_as_text: 5,
    merge_neighbours: 2,
    fill_empty_replies: 2,
    remarks_in_results: 4,
    result_after_each_call: 2,
    remarks_as_turns: 2,
    reply_before_user: 2,
    short_ids: 1,
}
"""In the order in which they are made, with how far each strays from what the client sent."""


def with_calls(message: Json, change: Callable[[Json], Json]) -> Json:
    calls = list(map(change, message.get("tool_calls", ())))
    return message | {"tool_calls": calls} if calls else message


def with_arguments(message: Json, change: Callable[[Json | str], Json | str]) -> Json:
    def changed(call: Json) -> Json:
        function = call["function"]
        return call | {"function": function | {"arguments": change(function["arguments"])}}

    return with_calls(message, changed)


def _exchanges(messages: list[Json]) -> list[tuple[list[Json], list[Json]]]:
    """Each message, in a list, with the results that follow it. Results may also come first."""
    exchanges: list[tuple[list[Json], list[Json]]] = [([], [])]
    for message in messages:
        if message["role"] == "tool":
            exchanges[-1][1].append(message)
        else:
            exchanges.append(([message], []))
    return exchanges


def _as_user(results: list[Json]) -> list[Json]:
    texts = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in results)
    return [{"role": "user", "content": joined(*texts)}] if results else []


def _without(message: Json, key: str) -> Json:
    return {name: value for name, value in message.items() if name != key}

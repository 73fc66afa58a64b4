"""Speed where `paceline bench` does not reach: a second turn, a schema, an edit, and scale.

All run the default model in this process, greedily, and take turns with what they are compared to.
"""

import asyncio
import random
import resource
import time
import uuid
from collections.abc import Sequence
from statistics import median
from typing import Any

from paceline.config import Settings
from paceline.frontend.frontend import Frontend
from paceline.frontend.reply.account import Account
from paceline.frontend.request.chat import Chat
from paceline.frontend.request.options import Options
from paceline.serving.local import local_frontend

_CITIES = ["Oslo", "Lima", "Cairo", "Hanoi", "Perth", "Quito", "Turin", "Dakar", "Kyoto", "Boston"]
_TEXT, _NUMBER = {"type": "string"}, {"type": "integer"}
_FIELDS = {"name": _TEXT, "country": _TEXT, "population": _NUMBER, "description": _TEXT}
_SCHEMA = {
    "type": "object",
    "properties": _FIELDS,
    "required": list(_FIELDS),
    "additionalProperties": False,
}
_ROME = '{"name": "Rome", "country": "Italy", "population": 2750000, "description": "An old city."}'


async def _ask(frontend: Frontend, *turns: str, **fields: Any) -> tuple[str, Account]:
    roles = ("system", "user", "assistant", "user")[len(turns) == 1 :]
    messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
    options = {"temperature": 0, "max_tokens": 128, "cache_salt": uuid.uuid4().hex} | fields
    answer = await frontend.chat(Chat.read({"messages": messages}), Options.read(options))
    (whole,) = await answer.whole()
    return whole.text, answer.completions[0].account


def _report(name: str, accounts: Sequence[Account]) -> None:
    decoded = sum(each.tokens - 1 for each in accounts)
    seconds = sum(each.last_token_at - each.first_token_at for each in accounts)
    first = median(each.first_token_at - each.began for each in accounts)
    print(
        f"{name}: {median(len(each.request.prompt) for each in accounts):.0f} prompt tokens,",
        f"{median(each.tokens for each in accounts):.0f} output,",
        f"first after {1000 * first:.0f} ms,",
        f"{decoded / seconds:.1f} tokens/s,",
        f"{decoded / sum(len(each.rounds) for each in accounts):.2f} a round",
    )


def _timetable(lines: int, seed: int) -> str:
    pick = random.Random(seed).choice
    return " ".join(
        f"The train from {pick(_CITIES)} to {pick(_CITIES)} leaves at {pick(range(1, 10))}."
        for _ in range(lines)
    )


async def second_turn(frontend: Frontend) -> None:
    warm, cold, tree = [], [], {"mode": "tree", "budget": 7}
    for seed, city in enumerate(_CITIES[:3]):
        first = _timetable(160, seed), "What is this list about?"
        reply, _ = await _ask(frontend, *first, cache_salt=city, max_tokens=32)
        turns = *first, reply, f"Plan a day in {city}."
        warm.append((await _ask(frontend, *turns, speculation=tree, cache_salt=city))[1])
        cold.append((await _ask(frontend, *turns, speculation=tree))[1])
    _report("Second turn, cold", cold)
    _report("Second turn, cached", warm)


async def schema(frontend: Frontend) -> None:
    """Without an example, the free answer is mostly prose, and so not the same work."""
    question = f"Describe {{}} as JSON, with its {', '.join(_FIELDS)}."
    example = "You reply in JSON.", question.format("Rome"), _ROME
    for name, before in (("no example", ()), ("after an example", example)):
        free, bound = [], []
        for city in _CITIES * 2:
            turns = *before, question.format(city)
            free.append((await _ask(frontend, *turns))[1])
            bound.append((await _ask(frontend, *turns, structured_outputs={"json": _SCHEMA}))[1])
        _report(f"Free, {name}", free)
        _report(f"With a schema, {name}", bound)


async def edit(frontend: Frontend) -> None:
    pick = random.Random(0).randrange
    kinds = ("port", "delay", "limit", "size", "depth", "rate")
    lines = [f"{city.lower()}_{kind} = {pick(1000)}" for city in _CITIES for kind in kinds]
    file = "```python\n" + "\n".join(lines) + "\n```"
    change = "Rewrite this file with oslo_port = 5. Keep every other line the same."
    prompt = f"Here is a file:\n{file}\n{change}"
    ways: dict[str, Any] = {
        "plain": {"speculation": {"mode": "off"}},
        "auto": {},
        "predicted": {"prediction": file},
    }
    accounts: dict[str, list[Account]] = {name: [] for name in ways}
    for name in [*ways] * 2:
        text, account = await _ask(frontend, prompt, max_tokens=620, **ways[name])
        accounts[name].append(account)
    print(f"The answer keeps {sum(line in text for line in lines)} of {len(lines)} lines")
    for name, its in accounts.items():
        _report(f"Edit, {name}", its)


async def scale(frontend: Frontend) -> None:
    """In order of size, since the peak of memory never falls."""
    for lines, at_once in ((6, 4), (6, 40), (83, 4), (83, 40)):
        began, options = time.monotonic(), {"max_tokens": 128, "ignore_eos": True}
        asked = (_ask(frontend, _timetable(lines, seed), **options) for seed in range(at_once))
        prompts = [len(each.request.prompt) for _, each in await asyncio.gather(*asked)]
        print(
            f"{at_once} prompts of {median(prompts):.0f}: {time.monotonic() - began:.1f} s,",
            f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3:.0f} MB at the peak",
        )


async def main() -> None:
    async with local_frontend(Settings(enable_prefix_caching=False)) as frontend:
        await scale(frontend)
    async with local_frontend(Settings()) as frontend:
        for scenario in (second_turn, schema, edit):
            await scenario(frontend)


if __name__ == "__main__":
    asyncio.run(main())

"""How long a chat waits beside greedy neighbours, in engine steps and in seconds.

Runs the default model in this process. The chat arrives when the neighbours have run ten steps.
"""

import asyncio
import time
import uuid
from itertools import pairwise
from statistics import median
from typing import Any, NamedTuple

from paceline.config import Settings
from paceline.frontend.frontend import Frontend
from paceline.frontend.request.chat import Chat
from paceline.frontend.request.options import Options
from paceline.serving.local import local_frontend
from paceline_workers.requests import Commit
from paceline_workers.target.engine import TargetEngine

_CITIES = ["Oslo", "Lima", "Cairo", "Hanoi", "Perth", "Quito", "Turin", "Dakar"]
_AMBIGUOUS = {"grammar": "start: s\ns: s s | /[a-z ]/"}
NEIGHBOURS: dict[str, list[dict[str, Any]]] = {
    "none": [],
    "8 of tree:255": [{"speculation": {"mode": "tree", "budget": 255}, "max_tokens": 64}] * 8,
    "n=128": [{"n": 128, "temperature": 1, "seed": 0, "max_tokens": 48}],
    "a slow grammar": [{"structured_outputs": _AMBIGUOUS, "ignore_eos": False, "max_tokens": 64}],
}


class Moment(NamedTuple):
    step: int
    time: float


class Recorder:
    """Notes the steps of every engine in this process."""

    def __init__(self) -> None:
        self.steps = 0
        self.commits: dict[str, list[Moment]] = {}
        step = TargetEngine.step

        def recorded(*arguments: Any) -> list[Commit]:
            commits = step(*arguments)
            self.steps += 1
            for commit in commits:
                self.commits.setdefault(commit.request_id, []).append(self.now())
            return commits

        TargetEngine.step = recorded  # type: ignore[method-assign, assignment]

    def now(self) -> Moment:
        return Moment(self.steps, time.monotonic())


async def _ask(frontend: Frontend, city: str, fields: dict[str, Any]) -> str:
    chat = Chat.read({"messages": [{"role": "user", "content": f"Plan a long day in {city}."}]})
    usual = {"temperature": 0, "ignore_eos": True, "cache_salt": uuid.uuid4().hex}
    answer = await frontend.chat(chat, Options.read(usual | fields))
    await answer.whole()
    return answer.id


def _gaps(moments: list[Moment]) -> list[Moment]:
    return [Moment(b.step - a.step, b.time - a.time) for a, b in pairwise(moments)]


def _shown(gap: Moment) -> str:
    return f"{gap.step} steps, {gap.time:.2f} s"


async def main() -> None:
    recorder = Recorder()
    async with local_frontend(Settings()) as frontend:
        for name, neighbours in NEIGHBOURS.items():
            recorder.commits, began = {}, recorder.now()
            asked = (_ask(frontend, *each) for each in zip(_CITIES, neighbours, strict=False))
            others = asyncio.gather(*asked)
            while not others.done() and recorder.steps < began.step + 10:  # noqa: ASYNC110
                await asyncio.sleep(0.005)
            arrived = recorder.now()
            chat = recorder.commits[await _ask(frontend, "Rome", {"max_tokens": 48})]
            await others
            gaps = [gap for moments in recorder.commits.values() for gap in _gaps(moments)]
            print(
                f"Beside {name}: first token {_shown(_gaps([arrived, chat[0]])[0])};",
                f"then one round each {median(gap.time for gap in _gaps(chat)):.3f} s;",
                f"the whole chat {chat[-1].time - arrived.time:.1f} s;",
                f"anyone's longest gap {_shown(Moment(*map(max, zip(*gaps, strict=True))))};",
                f"everything {time.monotonic() - began.time:.1f} s",
                flush=True,
            )


if __name__ == "__main__":
    asyncio.run(main())

"""Tokens a round, and bytes on the link, with each value of `link_features`.

The drafter is behind a real socket and has no prompt lookup, which would hide a loss.
"""

import argparse
from contextlib import closing
from pathlib import Path

from paceline.commands.support.prompts import read_prompts
from paceline.config import Settings
from paceline.frontend.preflight import resolve_models
from paceline.frontend.prompt.prompter import Prompter
from paceline.frontend.request.chat import Chat
from paceline.loading.engines import load_drafter, load_target
from paceline_workers.link.client import SocketLink
from paceline_workers.link.messages import DraftRequest
from paceline_workers.link.server import DraftServer
from paceline_workers.link.wire import encode
from paceline_workers.requests import Plan, Request

_PLAN = Plan("tree", 7, wait_for_draft=True)


class CountingLink(SocketLink):
    sent = 0

    def send(self, request: DraftRequest) -> None:
        self.sent += sum(map(len, encode(request)))
        super().send(request)


def measure(settings: Settings, prompts: list[str], max_tokens: int) -> dict[str, list[int]]:
    """Returns the greedy replies."""
    models = resolve_models(settings)
    engine, rounds, accepted, positions = load_target(settings, models), 0, 0, 0
    prompter, replies = Prompter(engine.model.config, models), dict[str, list[int]]()
    with closing(DraftServer(load_drafter(settings, models), "127.0.0.1")) as server:
        link, ends = CountingLink(server.lease("target"), 60), prompter.tokenizer.end_token_ids
        for text in prompts:
            prompt = prompter.chat(Chat.read({"messages": [{"role": "user", "content": text}]}))
            engine.add(Request(text, prompt.tokens, max_tokens, stop_token_ids=ends), _PLAN, link)
            positions += len(prompt.tokens)
        while engine.sequences:
            for commit in engine.step():
                replies.setdefault(commit.request_id, []).extend(commit.tokens)
                if commit.round:
                    rounds, accepted = rounds + 1, accepted + commit.round.accepted
    positions += sum(map(len, replies.values()))
    print(
        f"{settings.link_features}: {1 + accepted / rounds:.4f} tokens a round in {rounds} rounds,",
        f"{link.sent / positions:.0f} bytes a token",
        flush=True,
    )
    return replies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, help="JSON Lines, as for `paceline bench`")
    parser.add_argument("--limit", type=int, default=60)
    parser.add_argument("--max-tokens", type=int, default=128)
    parser.add_argument("--model")
    parser.add_argument("--drafter", default="default")
    given = parser.parse_args()
    prompts = list(dict.fromkeys(each.prompt for each in read_prompts(given.prompts, given.limit)))
    common = {"model": given.model, "drafter": given.drafter, "enable_prefix_caching": False}
    first, *others = (
        measure(Settings(**common, link_features=form), prompts, given.max_tokens)
        for form in ("taps", "projected", "q8_0")
    )
    print("The texts are", "equal." if all(each == first for each in others) else "NOT equal.")


if __name__ == "__main__":
    main()

"""How often a small model could foresee the verdict on its own tree, and so draft ahead of it.

A verdict is a path and then one token outside the tree. The drafter ranks them by its own chances.
"""

import argparse
from pathlib import Path

from paceline import LLM, SamplingParams
from paceline.commands.support.prompts import read_prompts
from paceline.config import Settings
from paceline.frontend.preflight import resolve_models
from paceline.frontend.prompt.prompter import Prompter
from paceline.frontend.request.chat import Chat
from paceline.loading.engines import load_colocated
from paceline.loading.models import CPU_MODEL
from paceline_workers.link.local import LocalLink
from paceline_workers.requests import Plan, Request, Round
from tools.tables import print_table

_GUESSES = (1, 2, 4, 8, 16)
_PLANS = Plan("chain", 4, wait_for_draft=True), Plan("tree", 15, wait_for_draft=True)


def likeliest_verdicts(small: LLM, context: list[int], tree: Round) -> list[tuple[int, ...]]:
    paths: list[tuple[int, ...]] = [()]
    for token, parent in zip(tree.tokens, tree.parents[1:], strict=True):
        paths.append((*paths[parent], token))
    asking = SamplingParams(max_tokens=1, temperature=0, logprobs=20)
    outputs = small.generate([[*context, *path] for path in paths], asking)
    scores = {paths[0]: 0.0}
    for path, output in zip(paths, outputs, strict=True):
        (following,) = output.outputs[0].logprobs or []
        if path in scores:
            scores |= {(*path, at): scores[path] + each.logprob for at, each in following.items()}
    return sorted(scores.keys() - paths, key=scores.__getitem__, reverse=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", type=Path, help="JSON Lines, as for `paceline bench`")
    parser.add_argument("--limit", type=int, default=8)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--drafter", default=CPU_MODEL)
    given, rows = parser.parse_args(), []
    settings = Settings(model=given.model, drafter=given.drafter)
    engine, drafter = load_colocated(settings, models := resolve_models(settings))
    assert drafter
    prompter, link = Prompter(engine.model.config, models), LocalLink(drafter)
    ends = prompter.tokenizer.end_token_ids
    with LLM(given.drafter, drafter="none") as small:
        for plan in _PLANS:
            hits: list[list[bool]] = []
            for each in read_prompts(given.prompts, given.limit):
                chat = Chat.read({"messages": [{"role": "user", "content": each.prompt}]})
                context = list(prompter.chat(chat).tokens)
                request = Request(each.prompt, context[:], given.max_tokens, stop_token_ids=ends)
                engine.add(request, plan, link)
                while engine.sequences:
                    for commit in engine.step():
                        if commit.round and not commit.finish_reason:
                            ranked = likeliest_verdicts(small, context, commit.round)
                            hits.append([tuple(commit.tokens) in ranked[:n] for n in _GUESSES])
                        context += commit.tokens
            rates = (f"{sum(its) / len(hits):.0%}" for its in zip(*hits, strict=True))
            rows.append([f"{plan.mode}:{plan.budget}", len(hits), *rates])
    columns = ["Plan", "Rounds", *map(str, _GUESSES)]
    print_table("Verdicts that are among so many guesses", columns, rows)


if __name__ == "__main__":
    main()

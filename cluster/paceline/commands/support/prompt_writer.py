"""Prompts from the model itself: given the start of a user's turn, it goes on as a user would."""

import re
from collections.abc import Sequence

from paceline.frontend.prompt.tokenizer import Tokenizer
from paceline_workers.requests import Plan, Request, Sampling
from paceline_workers.target.engine import TargetEngine

MAX_TOKENS = 64
# Left to itself, a model keeps to a few subjects, and one that was tuned only on replies rambles.
_OPENINGS = (
    *("Write a", "Write a Python function that", "Write a program that", "Fix this code:"),
    *("Solve this problem:", "Find the", "How many", "A shop sells", "If a", "Let"),
    *("What is", "Why", "How do I", "Explain how", "Compare", "Give me", "Describe"),
    *("I need", "Can you", "Rewrite this", "Summarize this:", "Imagine that", "Plan a"),
)
_MARK = "@PROMPT@"


def write_prompts(
    engine: TargetEngine, tokenizer: Tokenizer, seeds: range, first_words: Sequence[str] = _OPENINGS
) -> list[str]:
    """One for each seed."""
    lead = tokenizer.render_chat([{"role": "user", "content": _MARK}]).partition(_MARK)[0]
    openings = {str(seed): first_words[seed % len(first_words)] for seed in seeds}
    starts, outputs = {}, {name: list[int]() for name in openings}
    for name, opening in openings.items():
        prompt = tokenizer.encode(lead + opening, add_special_tokens=False)
        starts[name] = prompt[-1:]
        limit = min(MAX_TOKENS, engine.model.positions - len(prompt))
        if limit > 0:
            sampling = Sampling(1.0, top_p=0.95, seed=int(name))
            engine.add(Request(name, prompt, limit, sampling, tokenizer.end_token_ids), Plan())
    while engine.sequences:
        for commit in engine.step():
            outputs[commit.request_id] += commit.tokens

    def text(name: str) -> str:
        # Some tokenizers drop the space of a text's first token, so start one token early.
        before, whole = map(tokenizer.decode, (starts[name], starts[name] + outputs[name]))
        written = openings[name] + whole.removeprefix(before)
        cut_short = len(outputs[name]) == MAX_TOKENS
        return _whole_sentences(written) if cut_short else written.strip()

    return list(map(text, openings))


def _whole_sentences(text: str) -> str:
    found = re.match(r".*[.?!](?=\s)", text, re.DOTALL)
    return found[0] if found else text

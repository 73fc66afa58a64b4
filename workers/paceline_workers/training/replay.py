"""Judging a drafter without the target, whose answers already say which drafts it would accept."""

from collections.abc import Iterable

from torch.nn import functional

from paceline_workers.drafter.engine import DrafterEngine
from paceline_workers.link.messages import Ask, Draft, DraftRequest, Update
from paceline_workers.target.peer import PIECE_ROWS
from paceline_workers.training.corpus import Answer

# Rows have a price, as they do under the router, so that guessing wildly gains nothing.
PRICES = (0.2,) * 7


def tokens_per_round(drafter: DrafterEngine, answers: Iterable[Answer]) -> float:
    tokens = rounds = 0
    for answer in answers:
        tokens += len(answer.output) - 1
        rounds += _rounds(drafter, answer)
    return tokens / rounds


def _rounds(drafter: DrafterEngine, answer: Answer) -> int:
    """It sends what a target would have, with zeros for features that no window reaches."""
    text, sent, rounds = answer.tokens.tolist(), 0, 0

    def send(anchor: int, ask: Ask | None) -> dict[str, Draft]:
        nonlocal sent
        start = max(sent - 1, 0)
        rows = answer.features[max(0, start - answer.first) : max(0, anchor - answer.first)]
        features = functional.pad(rows, (0, 0, anchor - start - len(rows), 0))
        update = Update("replay", text[sent : anchor + 1], len(features), ask)
        sent, updates = anchor + 1, [update._replace(prompt_length=answer.prompt_length)]
        message = drafter.accept(send, DraftRequest(rounds, [], updates, features))
        return drafter.answer([message])[0].drafts

    for position in range(PIECE_ROWS, answer.prompt_length, PIECE_ROWS):
        send(position, None)
    anchor = answer.prompt_length
    while (left := len(text) - 1 - anchor) > 0:
        ask = Ask(True, len(PRICES), max(left - 1, 1), PRICES, answer.temperature, answer.seed)
        anchor += 1 + _accepted(send(anchor, ask)["replay"], text[anchor + 1 :])
        rounds += 1
    drafter.forget(send)
    return rounds


def _accepted(draft: Draft, coming: list[int]) -> int:
    node = depth = 0
    for child, (token, parent) in enumerate(zip(draft.tokens, draft.parents[1:], strict=True), 1):
        if parent == node and [token] == coming[depth : depth + 1]:
            node, depth = child, depth + 1
    return depth

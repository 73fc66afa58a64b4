"""Drafts from earlier replies: what is remembered, and for whom."""

from paceline_workers.drafter.engine import DrafterEngine
from paceline_workers.link.local import LocalLink
from paceline_workers.requests import Request
from tests.support import GREEDY, OFF, PROMPT, chain, rounds_of, run, target_engine, tokens_of


def test_a_reply_that_was_decoded_plainly_is_remembered_to_its_last_token():
    engine, link = target_engine(), LocalLink(DrafterEngine(None, ["replies"]))
    run(engine, Request("a", PROMPT, 12), OFF, link)
    commits = run(engine, Request("b", PROMPT, 20), chain(11), link)
    assert tokens_of(commits) == GREEDY[:20]
    assert rounds_of(commits)[0].tokens == GREEDY[1:12]

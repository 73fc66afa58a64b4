"""Drafting while the target verifies, across several drafters and targets."""

import pytest

from paceline_workers.link.local import LocalLink
from paceline_workers.requests import Request
from paceline_workers.target import peer
from tests.support import (
    GREEDY,
    PROMPT,
    drafter_engine,
    finish,
    rounds_of,
    run,
    target_engine,
    tokens_of,
    tree,
)


class Recording(LocalLink):
    def __init__(self, engine):
        super().__init__(engine)
        self.messages = []

    def send(self, request):
        self.messages.append(request)
        super().send(request)

    def asked(self):
        return {update.request_id for update in self.messages[-1].updates if update.ask}


@pytest.fixture(scope="module")
def alone():
    request = Request("a", PROMPT, 64)
    return rounds_of(run(target_engine(), request, tree(3), LocalLink(drafter_engine())))


def test_one_half_is_drafted_for_while_the_other_is_verified(alone):
    engine, link = target_engine(), Recording(drafter_engine())
    engine.drafting.overlap = True
    for name in "abcd":
        engine.add(Request(name, PROMPT, 64), tree(3), link)
    engine.step()
    for verified, drafted in [("ac", "bd"), ("bd", "ac")] * 2:
        assert {commit.request_id for commit in engine.step()} == set(verified)
        assert link.asked() == set(drafted)
    rest = finish(engine)
    assert [rounds_of(rest[name]) for name in "abcd"] == [alone[2:]] * 4


def test_the_halves_even_out_when_one_has_dwindled():
    engine, link = target_engine(), LocalLink(drafter_engine())
    engine.drafting.overlap = True
    for name in "abcdefgh":
        engine.add(Request(name, PROMPT, 64), tree(3), link)
    engine.step(), engine.step()
    for commit in engine.step()[1:]:
        engine.remove(commit.request_id)
    assert sorted([len(engine.step()) for _ in range(6)][2:]) == [2, 2, 3, 3]


def test_a_target_spreads_over_two_drafters(alone):
    engine, links = target_engine(), [LocalLink(drafter_engine()) for _ in range(2)]
    for index, name in enumerate("abcd"):
        engine.add(Request(name, PROMPT, 64), tree(3), links[index % 2])
    engine.step(), engine.step()
    assert [link.engine.requests for link in links] == [2, 2]
    assert [rounds_of(commits) for commits in finish(engine).values()] == [alone[1:]] * 4


def test_one_pass_of_the_drafter_serves_two_targets():
    messages, apart = [], []
    for prompt in (PROMPT, PROMPT[::-1]):
        link = Recording(drafter_engine())
        apart += rounds_of(run(target_engine(), Request("a", prompt, 8), tree(3), link))[:1]
        messages.append(link.messages[0])
    shared, batches = drafter_engine(), []
    blocks_run = shared.proposer.propose
    shared.proposer.propose = lambda wanted, _: batches.append(len(wanted)) or blocks_run(wanted)
    replies = shared.answer([shared.accept(*each) for each in enumerate(messages)])
    assert batches == [2]
    assert [reply.shared for reply in replies] == [[2], [2]]
    assert [reply.drafts["a"].tokens for reply in replies] == [each.tokens for each in apart]


def test_a_long_prompt_stalls_no_other_stream_on_either_side(monkeypatch):
    monkeypatch.setattr(peer, "PIECE_ROWS", 40)
    engine, link = target_engine(chunk_rows=32), Recording(drafter_engine())
    engine.add(Request("short", PROMPT, 64), tree(1), link)
    commits = engine.step()
    engine.add(Request("long", PROMPT * 35, 4), tree(3), link)
    while "long" in engine.sequences:
        commits.append(next(each for each in engine.step() if each.request_id == "short"))
        assert commits[-1].round.tokens
    assert tokens_of(commits + finish(engine)["short"]) == GREEDY
    assert max(sum(each.rows for each in message.updates) for message in link.messages) <= 40

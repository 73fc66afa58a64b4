"""Drafts from earlier replies: what is remembered, and for whom."""

import random
import tracemalloc

import pytest
from hypothesis import given, strategies

from paceline_workers.drafter.engine import DrafterEngine
from paceline_workers.drafter.guesses import NO_GUESSES, Guesses, Text
from paceline_workers.drafter.sources.replies import ReplyStore, owner_of
from paceline_workers.link.client import SocketLink
from paceline_workers.link.local import LocalLink
from paceline_workers.link.messages import Ask, DraftRequest, Finished, Update
from paceline_workers.link.server import DraftServer
from paceline_workers.requests import Request
from tests.support import GREEDY, OFF, PROMPT, chain, rounds_of, run, target_engine, tokens_of, tree
from tools.agent_traffic import conversations


def matches(store, reply, salt=""):
    return sorted(store.matches(owner_of(salt), Text([7, *reply], 1), ()))


@pytest.mark.parametrize("split", [False, True])
def test_a_reply_that_was_decoded_plainly_is_remembered_to_its_last_token(split):
    engine, server = target_engine(), DraftServer(DrafterEngine(None, ["replies"]), "127.0.0.1")
    link = SocketLink(server.lease("target"), 5) if split else LocalLink(server.engine)
    run(engine, Request("a", PROMPT, 12), OFF, link)
    commits = run(engine, Request("b", PROMPT, 20), chain(11), link)
    link.close(), server.close()
    assert tokens_of(commits) == GREEDY[:20]
    assert rounds_of(commits)[0].tokens == GREEDY[1:12]


def test_a_reply_that_a_stop_string_cut_short_is_remembered():
    engine, link = target_engine(), LocalLink(DrafterEngine(None, ["replies"]))
    engine.add(Request("a", PROMPT, 64), OFF, link)
    made = sum(len(commit.tokens) for _ in range(5) for commit in engine.step())
    engine.remove("a")
    commits = run(engine, Request("b", PROMPT, 20), chain(made - 1), link)
    assert rounds_of(commits)[0].tokens == GREEDY[1:made]


def test_another_salt_s_replies_change_no_draft():
    def rounds(earlier_salts):
        engine, link = target_engine(), LocalLink(DrafterEngine(None, ["lookup", "replies"]))
        for salt in earlier_salts:
            run(engine, Request("a", PROMPT, 32, cache_salt=salt), tree(7), link)
        return rounds_of(run(engine, Request("b", PROMPT, 32, cache_salt="b"), tree(7), link))

    assert rounds(["", "a", "B"]) == rounds([]) != rounds(["b"])


def test_no_draft_holds_another_salt_s_text_when_the_ring_wraps_and_hashes_collide():
    chance, engine, drafted = random.Random(0), DrafterEngine(None, [ReplyStore(capacity=50)]), 0
    for turn in range(1000):
        salt = chance.randrange(4)
        secrets = range(10 + 3 * salt, 13 + 3 * salt)
        reply = chance.choices([0, 1, 2, *secrets], k=chance.randrange(1, 70 if turn % 9 else 9))
        # The asker knows how any reply may begin, and even other salts' tokens.
        begun = [5, *chance.choices([0, 1, 2, 0, 1, 2, *range(10, 22)], k=3)]
        ask, asker = Ask(True, 16, 9, (), 0, 0), chance.randrange(4)
        update = Update("a", begun, 0, ask, cache_salt=str(asker), prompt_length=1)
        request = DraftRequest(1, ["a"], [update], finished=[Finished(reply, str(salt))])
        tokens = engine.answer([engine.accept(0, request)])[0].drafts["a"].tokens
        assert set(tokens) <= {0, 1, 2, *range(10 + 3 * asker, 13 + 3 * asker)}
        drafted += len(tokens)
    assert drafted > 1000


@given(strategies.lists(strategies.lists(strategies.integers(0, 3), max_size=4), max_size=2))
def test_matches_are_those_of_a_plain_search(replies):
    """They are too few to reach the limit on candidates."""
    store, wanted, expected = ReplyStore(capacity=2**12), [3, 2, 1, 0], []
    for reply in replies:
        store.remember([9, *reply], "")
        for at, token in enumerate(reply):
            lengths = [n for n in range(1, at + 1) if reply[at - n : at] == wanted[-n:]]
            expected += [(token, n) for n in lengths[-1:]]
    assert matches(store, wanted) == sorted(expected)


def test_the_oldest_replies_go_first_and_many_salts_take_no_more_memory():
    store = ReplyStore(capacity=1000)
    tracemalloc.start()
    for salt in range(3000):
        store.remember([1, 2, salt], str(salt))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 10_000
    assert [len(matches(store, [1, 2], str(salt))) for salt in (0, 2700, 2800)] == [0, 0, 1]


def test_a_guess_reads_few_matches_and_among_them_a_long_old_one():
    store = ReplyStore(capacity=2**14)
    store.remember([*range(20, 0, -1), 77], "")
    store.remember([3, 2, 1, 88] * 1000, "")
    found = matches(store, range(20, 0, -1))
    assert len(found) <= 24
    assert (77, 16) in found


def test_replies_add_to_other_guesses():
    store = ReplyStore(capacity=100)
    store.remember([*range(20), 77], "")
    source, found = store.start(Text([*range(18)])), Guesses([5, 6], [0.3, 0.2])
    guesses = source.guesses((18, 19), 0, found)
    assert (guesses.tokens, sum(guesses.chances) < 1) == ([77, 5, 6], True)
    assert source.guesses((50,), 0, NO_GUESSES) == NO_GUESSES


def test_a_reply_outside_the_vocabulary_is_refused():
    request = DraftRequest(1, [], [], finished=[Finished([2**32 - 1], "")])
    with pytest.raises(ValueError, match="outside the vocabulary"):
        DrafterEngine(None).accept(0, request)


def test_the_measured_requests_all_differ():
    assert len({chat[1]["content"] for chat in conversations("held-out", 200, 1)}) == 200

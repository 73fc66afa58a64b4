"""Lookup, prices, batching, and a drafter that runs out of room."""

import torch
from hypothesis import given, strategies

from paceline_workers.drafter.engine import DrafterEngine
from paceline_workers.drafter.guesses import Guesses, Text
from paceline_workers.drafter.sources.lookup import MAX_MATCH, Lookup
from paceline_workers.drafter.tree import grow_tree
from paceline_workers.link.local import LocalLink
from paceline_workers.link.messages import Ask, DraftRequest, Update
from paceline_workers.requests import Plan, Request
from tests.support import (
    GREEDY,
    PROMPT,
    chain,
    drafter_engine,
    finish,
    rounds_of,
    run,
    target_engine,
    tokens_of,
    tree,
)


def look_up(tokens, branching, budget):
    update = Update("a", tokens, 0, Ask(branching, budget, 99, (), 0, 0))
    engine = DrafterEngine(None, ["lookup"])
    (reply,) = engine.answer([engine.accept(0, DraftRequest(1, [], [update]))])
    return reply.drafts["a"]


def test_lookup_continues_the_longest_match():
    assert look_up([1, 2, 3, 4, 5, 9, 3, 7, 2, 3], False, 3).tokens == [4, 5, 9]


def test_lookup_follows_a_loop_past_the_end_of_the_text():
    assert look_up([0xD800, 150_000, 0xD800], False, 5).tokens == [150_000, 0xD800] * 2 + [150_000]


def test_lookup_branches_to_a_shorter_match():
    tokens, parents = look_up([1, 2, 3, 4, 5, 9, 3, 7, 2, 3], True, 8)
    assert [token for token, parent in zip(tokens, parents[1:], strict=True) if parent == 0] == [
        4,
        7,
    ]


def test_lookup_has_nothing_to_say_after_a_new_token():
    assert look_up([1, 2, 3], True, 7).tokens == []


@given(
    strategies.lists(strategies.integers(0, 2), min_size=2, max_size=40), strategies.integers(1, 40)
)
def test_lookup_matches_a_plain_search(tokens, split):
    expected = {}
    for length in range(1, MAX_MATCH + 1):
        ends = [
            end
            for end in range(length, len(tokens))
            if tokens[end - length : end] == tokens[-length:]
        ]
        expected |= {tokens[end]: length for end in ends[-1:]}
    lookup = Lookup(text := Text(tokens[: split // 2 + 1]))
    lookup.matches(())
    text.tokens.extend(tokens[split // 2 + 1 : split])
    assert dict(lookup.matches(tuple(tokens[split:]))) == expected


def test_lookup_adds_to_a_learned_drafter():
    lookup = Lookup(Text([*range(20), 77, *range(20)]))
    guesses = lookup.guesses((), 0, Guesses([5, 6], [0.3, 0.2]))
    assert guesses.tokens == [77, 5, 6]
    assert sum(guesses.chances) < 1


def test_a_tree_grows_only_while_its_nodes_are_worth_their_rows():
    def source(path, reach, price):
        return Guesses([1, 2], [0.6, 0.3])

    def grow(*prices):
        return grow_tree(source, Ask(True, len(prices), 9, prices, 0, 0))

    assert grow(0.7, 0.7).tokens == []
    assert grow(0.1, 0.1, 0.25, 0.25, 0.25) == ([1, 1, 2], [-1, 0, 1, 0])
    assert grow(0.1, 0.1, 0.35, 0.35) == ([1, 1], [-1, 0, 1])


def test_a_confidence_head_ends_a_chain_that_is_not_worth_its_price():
    def first_draft(confidence):
        drafter = drafter_engine()
        drafter.proposer.model.head.confidence = lambda node: torch.tensor(confidence)
        drafter._greedy.chance = lambda seen: 0.99
        plan = Plan("chain", 3, (0.2,) * 3)
        commits = run(target_engine(), Request("a", PROMPT, 8), plan, LocalLink(drafter))
        return rounds_of(commits)[0].tokens

    assert [len(first_draft(confidence)) for confidence in (0.19, 0.21)] == [0, 3]


def test_one_drafter_keeps_two_targets_apart():
    drafter, engines = drafter_engine(), [target_engine(), target_engine()]
    alone = rounds_of(run(engines[0], Request("a", PROMPT, 40), tree(7), LocalLink(drafter)))
    other = LocalLink(drafter)
    engines[1].add(Request("a", PROMPT[::-1], 40), tree(7), other)
    engines[1].step(), engines[1].step()
    assert (
        rounds_of(run(engines[0], Request("a", PROMPT, 40), tree(7), LocalLink(drafter))) == alone
    )
    other.close()
    assert (drafter.requests, drafter.proposer.contexts.pool.used) == (0, 0)


def test_a_request_that_outgrows_the_drafter_decodes_plainly_beside_others():
    for drafter in (drafter_engine(positions=100), drafter_engine(pages=11)):
        engine, link, long = target_engine(), LocalLink(drafter), Request("long", PROMPT * 7, 100)
        engine.add(Request("short", PROMPT, 32), chain(7), link)
        engine.add(long, chain(7), link)
        commits = finish(engine)
        assert tokens_of(commits["short"]) == GREEDY[:32]
        assert all(each.tokens for each in rounds_of(commits["short"])[:-1])
        assert tokens_of(commits["long"]) == tokens_of(run(engine, long))
        assert [len(rounds_of(commits["long"])[at].tokens) for at in (0, -10)] == [7, 0]


def test_a_request_that_the_drafter_had_no_room_for_is_drafted_for_once_it_has():
    engine, link = target_engine(), LocalLink(drafter_engine(pages=16))
    alone = rounds_of(run(engine, Request("alone", PROMPT, 64), chain(3), link))
    engine.add(Request("long", (PROMPT * 20)[:230], 64), chain(3), link)
    for _ in range(5):
        engine.step()
    engine.add(Request("a", PROMPT, 64), chain(3), link)
    early = [each for _ in range(4) for each in engine.step() if each.request_id == "a"]
    assert [each.tokens for each in rounds_of(early)] == [[]] * 3
    engine.remove("long")
    later = finish(engine)["a"]
    assert tokens_of(early + later) == GREEDY
    assert rounds_of(later)[-10:] == alone[-10:]
    assert link.engine.proposer.contexts.pool.used == 0


def test_a_preempted_request_gives_its_pages_to_the_others():
    engine, link = target_engine(pages=8), LocalLink(drafter_engine(pages=10))
    for name in "abc":
        engine.add(Request(name, PROMPT, 64), chain(3), link)
    commits = finish(engine)
    assert engine.scheduler.preemptions
    for each in commits.values():
        assert tokens_of(each) == GREEDY
        assert all(verified.tokens for verified in rounds_of(each)[:-1])


def test_features_that_overflow_spoil_no_other_request():
    engine, ask = drafter_engine(), Ask(False, 3, 9, (1e-9,) * 3, 0, 0)

    def drafted(target, tokens, features):
        update = Update("a", tokens, len(features), ask)
        (reply,) = engine.answer([engine.accept(target, DraftRequest(1, [], [update], features))])
        return len(reply.drafts["a"].tokens)

    assert drafted(0, [1, 2], torch.full((1, 192), torch.inf)) == 0
    drafted(0, [3], torch.zeros(1, 192))
    assert drafted(1, [1, 2], torch.ones(1, 192)) == 3

"""A hit changes no token and no draft, and every page is accounted for on both sides."""

import itertools
from dataclasses import replace

import pytest
from hypothesis import settings, strategies
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from paceline_kernels.layout import PAGE_SIZE
from paceline_workers.checkpoints.targets import open_target
from paceline_workers.link.local import LocalLink
from paceline_workers.prefixes import PAGE_TOKENS, routing_hashes
from paceline_workers.requests import Request, Sampling
from tests.support import (
    OFF,
    PROMPT,
    TARGETS,
    ReplayLink,
    backend,
    chain,
    drafter_engine,
    rounds_of,
    run,
    target_engine,
    tokens_of,
    tree,
)

SYSTEM = [(7 * index) % 97 + 3 for index in range(300)]
FIRST = Request("a", SYSTEM + PROMPT, 24, marks=[len(SYSTEM)])
SECOND = Request("b", SYSTEM + PROMPT[::-1], 24, marks=[len(SYSTEM)])
SHARED = len(SYSTEM) // PAGE_SIZE * PAGE_SIZE


class Counting(LocalLink):
    rows = 0

    def send(self, request):
        self.rows += sum(update.rows for update in request.updates)
        super().send(request)


def test_keys_and_kernels_agree_on_a_page():
    assert PAGE_TOKENS == PAGE_SIZE


@pytest.mark.parametrize("drafter_kept_it", [True, False])
def test_a_hit_drafts_as_a_cold_start_does(drafter_kept_it):
    cold = run(target_engine(), SECOND, tree(7), LocalLink(drafter_engine()))
    engine, drafter = target_engine(max_cached=None), drafter_engine()
    run(engine, FIRST, tree(7), LocalLink(drafter))
    link = Counting(drafter if drafter_kept_it else drafter_engine())
    warm = run(engine, SECOND, tree(7), link)
    assert (cold[0].cached_tokens, warm[0].cached_tokens) == (0, SHARED)
    assert (tokens_of(warm), rounds_of(warm)) == (tokens_of(cold), rounds_of(cold))
    assert (link.rows < SHARED) == drafter_kept_it


def test_a_plain_request_leaves_what_a_drafter_needs():
    engine = target_engine(max_cached=None)
    run(engine, FIRST)
    warm, cold = (
        run(each, SECOND, tree(7), LocalLink(drafter_engine()))
        for each in (engine, target_engine())
    )
    assert (warm[0].cached_tokens, rounds_of(warm)) == (SHARED, rounds_of(cold))


def test_a_reply_is_cached_for_the_next_turn():
    engine = target_engine(max_cached=None)
    reply = tokens_of(run(engine, Request("a", PROMPT, 60), tree(7), LocalLink(drafter_engine())))
    turn = Request("b", [*PROMPT, *reply, 5, 6], 16)
    warm = run(engine, turn)
    assert warm[0].cached_tokens == 64
    assert tokens_of(warm) == tokens_of(run(target_engine(), turn))


@pytest.mark.parametrize("name", ["qwen35/hf", "laguna/hf"])
def test_recurrent_and_sliding_targets_resume_from_a_snapshot(name):
    options = {"target": open_target(str(TARGETS / name)), "taps": ()}
    cold = tokens_of(run(target_engine(**options), SECOND))
    engine = target_engine(**options, max_cached=None, snapshots=2)
    run(engine, FIRST)
    for _ in range(2):  # The first hit must leave the snapshot as it was.
        warm = run(engine, SECOND, tree(7), ReplayLink([*SECOND.prompt, *cold]))
        assert (warm[0].cached_tokens, tokens_of(warm)) == (SHARED, cold)
    hits = [run(engine, Request("c", [*SYSTEM[:100], *[n] * 40], 8)) for n in (1, 2)]
    assert [commits[0].cached_tokens for commits in hits] == [0, 96]


@pytest.mark.parametrize("cache", ["int8", "fp8"])
@pytest.mark.parametrize("name", ["qwen35/hf", "laguna/hf", "gemma4small/hf"])
def test_neither_a_hit_nor_a_tree_changes_the_logits_over_an_8_bit_cache(name, cache):
    options = {"target": open_target(str(TARGETS / name)), "taps": (), "on": backend(cache=cache)}
    request = replace(SECOND, logprobs=1)
    cold = run(target_engine(**options), request)
    engine = target_engine(**options, max_cached=None, snapshots=2)
    run(engine, FIRST)
    warm = run(engine, request, tree(7), ReplayLink([*request.prompt, *tokens_of(cold)]))
    assert (warm[0].cached_tokens, tokens_of(warm)) == (SHARED, tokens_of(cold))
    ours, theirs = ([x.chosen for commit in each for x in commit.logprobs] for each in (warm, cold))
    assert ours == pytest.approx(theirs, abs=1e-4)


def test_a_salt_keeps_prefixes_apart():
    engine = target_engine(max_cached=None)
    hits = [run(engine, replace(FIRST, cache_salt=salt))[0].cached_tokens for salt in "aba"]
    assert hits == [0, 0, 304]
    assert set(routing_hashes(FIRST.prompt, "=a")) <= set(engine.scheduler.pool.routing_hashes)
    assert not set(routing_hashes(FIRST.prompt, "=c")) & set(engine.scheduler.pool.routing_hashes)


def test_an_abort_leaves_nothing_stale():
    """With room for two prefixes: A; B, hung up halfway; C; D; then A and B again."""
    prompts = {name: [ord(name), *SYSTEM[:120]] for name in "ABCD"}
    engine, link = target_engine(pages=20, max_cached=None), LocalLink(drafter_engine(pages=20))
    for name in "ABCD":
        if name == "B":
            engine.add(Request(name, prompts[name], 8), tree(3), link)
            engine.step(), engine.remove(name)
        else:
            run(engine, Request(name, prompts[name], 8), tree(3), link)
    for name in "DAB":
        turn = Request(name, prompts[name] + PROMPT, 8)
        fresh = run(target_engine(), turn, tree(3), LocalLink(drafter_engine()))
        assert rounds_of(run(engine, turn, tree(3), link)) == rounds_of(fresh)


class Pages(RuleBasedStateMachine):
    """Requests with shared starts come and go on caches that are far too small."""

    reference = None

    def __init__(self):
        super().__init__()
        Pages.reference = Pages.reference or target_engine()
        self.engine = target_engine(pages=12, max_num_seqs=4, chunk_rows=48, max_cached=None)
        self.drafter = drafter_engine(pages=14)
        self.link, self.names, self.requests = LocalLink(self.drafter), itertools.count(), {}

    @rule(
        start=strategies.integers(0, 1),
        length=strategies.integers(1, 70),
        count=strategies.integers(1, 50),
        plan=strategies.sampled_from([OFF, chain(3), tree(9), tree(30)]),
    )
    def add(self, start, length, count, plan):
        name = next(self.names)
        request = Request(str(name), SYSTEM[start : start + length], count, Sampling(name % 2))
        self.requests[request.id] = request, []
        self.engine.add(request, plan, self.link)

    @rule(count=strategies.integers(1, 12))
    def step(self, count):
        for commit in (commit for _ in range(count) for commit in self.engine.step()):
            request, output = self.requests[commit.request_id]
            output += commit.tokens
            if commit.finish_reason:
                assert output == tokens_of(run(self.reference, request))

    @precondition(lambda self: self.engine.sequences)
    @rule(index=strategies.integers(0, 9))
    def abort(self, index):
        self.engine.remove(list(self.engine.sequences)[index % len(self.engine.sequences)])

    @rule()
    def break_the_link(self):
        self.link.close()
        self.link = LocalLink(self.drafter)
        for name in self.engine.sequences:
            self.engine.attach(name, self.link)

    @invariant()
    def pages_add_up(self):
        contexts = [
            state.context for states in self.drafter._targets.values() for state in states.values()
        ]
        for pool, holders in (
            (self.engine.scheduler.pool, self.engine.sequences.values()),
            (self.drafter.proposer.contexts.pool, contexts),
        ):
            held = {page for holder in holders for page in holder.pages}
            assert pool.used == len(held)
            assert sorted([*pool._free, *pool._cached, *held]) == list(range(pool.total))

    def teardown(self):
        while self.engine.sequences:
            self.step(1)
        self.engine.drafting.flush()
        for pool in (self.engine.scheduler.pool, self.drafter.proposer.contexts.pool):
            assert pool.free + pool.cached == pool.total


Pages.TestCase.settings = settings(max_examples=30, stateful_step_count=25)
TestPages = pytest.mark.slow(Pages.TestCase)

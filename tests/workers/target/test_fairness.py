"""No request starves another. Waits are counted in steps."""

import random
from collections import Counter
from itertools import pairwise
from types import SimpleNamespace

import pytest

from paceline_kernels.rules import mask_words
from paceline_workers.link.local import LocalLink
from paceline_workers.paging import PagePool
from paceline_workers.requests import Plan, Request
from paceline_workers.target import grammar as grammars
from paceline_workers.target.grammar import Grammar
from paceline_workers.target.logits_processor import LogitsProcessor
from paceline_workers.target.prefix_cache import PrefixCache
from paceline_workers.target.scheduler import Scheduler
from paceline_workers.target.sequence import Sequence
from tests.support import (
    GREEDY,
    OFF,
    PROMPT,
    ReplayLink,
    chain,
    drafter_engine,
    finish,
    rounds_of,
    target_engine,
    tokens_of,
    tree,
)


class Modelless:
    """A scheduler whose rounds each give one token."""

    def __init__(self, slots=8, pages=1000, chunk_rows=64, max_drafts=1024):
        pool, self.steps, self.tokens_at = PagePool(pages), 0, {}
        self.prefixes = PrefixCache(pool, None, None)
        self.scheduler = Scheduler(pool, self.prefixes, slots, chunk_rows, 512, max_drafts)

    def add(self, group, count=1, prompt=8, max_tokens=20, plan=OFF, priority=0):
        tokens = [len(self.tokens_at)] * prompt
        for index in range(count):
            request = Request(f"{group}{index}", tokens, max_tokens, group=group, priority=priority)
            sequence = Sequence(request, plan, LogitsProcessor(request, 1), list(tokens))
            self.scheduler.waiting.append(sequence)
            self.tokens_at[sequence] = []
        return sequence

    def step(self):
        batch = self.scheduler.schedule()
        self.steps += 1
        self.budgets = [each.budget for each in batch.rounds]
        for sequence, rows in (dict.fromkeys(batch.rounds, 1) | batch.chunks).items():
            assert len(sequence.tokens) + sequence.budget <= 16 * len(sequence.pages)
            sequence.cached += rows
            self.prefixes.note(sequence, sequence.cached - rows)
            if sequence.cached == len(sequence.tokens):
                sequence.extend([0])
                self.tokens_at[sequence].append(self.steps)
            if sequence.finish_reason:
                self.scheduler.remove(sequence)
        return batch

    def run(self, steps=None):
        until = self.steps + (steps or 20_000)
        while self.steps < until and (self.scheduler.running or self.scheduler.waiting):
            self.step()
        assert steps or self.steps < until

    def running(self):
        return Counter(each.group for each in self.scheduler.running)

    def started(self):
        return [each.id for each in sorted(self.tokens_at, key=self.tokens_at.get)]


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(12, 100))]
)
def test_waits_are_bounded_in_a_random_mix(seed):
    """Fewer groups than slots, and pages for one completion of each: all else may be short."""
    rng = random.Random(seed)
    slots, max_drafts = rng.choice([6, 8, 16, 64]), rng.choice([256, 1024])
    mix = Modelless(slots, rng.choice([140, 2000]), 64, max_drafts)
    scheduler, chats, served_at = mix.scheduler, {}, {}
    for name in range(400):
        live = {each.group for each in scheduler.running + scheduler.waiting}
        if len(live) < 6 and rng.random() < 0.3:
            if live.isdisjoint(each.group for each in chats) and rng.random() < 0.5:
                chats[mix.add(f"{name}.", 1, 24, 10, rng.choice([OFF, tree(7)]))] = mix.steps
            elif len(live) < 5:
                count, budget = rng.choice([1, 1, 3, 128]), rng.choice([0, 7, 32, 100, 255])
                mix.add(f"{name}.", count, rng.randint(1, 250), rng.randint(1, 30), tree(budget))
        decoding = {each for each in scheduler.running if not each.backlog}
        batch = mix.step()
        assert decoding <= {*batch.rounds, *batch.preempted}
        assert sum(mix.budgets) <= max_drafts
        running = mix.running()
        ran = {each.group for each in (*batch.rounds, *batch.chunks)}
        assert {each.group for each in scheduler.waiting} <= ran | set(running)
        served_at |= dict.fromkeys(ran, mix.steps)
        if scheduler.running:
            assert mix.steps - served_at.get(scheduler.running[0].group, mix.steps) <= 3
    mix.run()
    assert len(chats) > 3
    for chat, arrived in chats.items():
        assert mix.tokens_at[chat][0] - arrived <= 3
        assert {after - before for before, after in pairwise(mix.tokens_at[chat])} == {1}


@pytest.mark.parametrize(
    ("budgets", "max_drafts", "allowed"),
    [
        ([255] * 4, 1024, [255] * 4),
        ([255, 7, 0], 1024, [255, 7, 0]),
        ([255, 64], 1024, [255, 64]),
        ([32] * 8 + [0], 1024, [32] * 8 + [0]),
        ([255] * 8, 1024, [128] * 8),
        ([255] * 8 + [7], 1024, [32] * 8 + [7]),
        ([255, 255, 40, 0], 1024, [107, 107, 40, 0]),
        ([32] * 9, 256, [28] * 9),
    ],
)
def test_budgets_shrink_only_to_fit_the_step_or_to_spare_a_modest_request(
    budgets, max_drafts, allowed
):
    mix = Modelless(slots=9, chunk_rows=128, max_drafts=max_drafts)
    for index, budget in enumerate(budgets):
        mix.add(str(index), plan=tree(budget))
    mix.run(2)
    assert mix.budgets == allowed


def test_a_group_has_one_share_of_the_drafts():
    mix = Modelless()
    mix.add("many", 5, plan=tree(200)), mix.add("chat", plan=tree(7))
    mix.run(2)
    assert sorted(mix.budgets) == [7] + [51] * 5


def test_a_large_tree_gives_up_its_pages_before_anyone_waits():
    mix = Modelless(pages=20)
    mix.add("tree", plan=tree(255))
    mix.run(2)
    assert mix.budgets == [255]
    mix.add("chat", prompt=64, max_tokens=2)
    assert mix.step().chunks
    assert mix.budgets == [32]
    mix.run(2)
    assert (mix.budgets, mix.scheduler.preemptions) == ([255], 0)


def test_groups_share_the_slots():
    mix = Modelless()
    mix.add("a", 128, max_tokens=100), mix.step()
    assert mix.running() == {"a": 7}
    mix.add("chat"), mix.step()
    assert (mix.running(), mix.scheduler.preemptions) == ({"a": 7, "chat": 1}, 0)
    mix.add("b", 128), mix.run(10)
    assert (mix.running(), mix.scheduler.preemptions) == ({"a": 4, "b": 3, "chat": 1}, 3)


def test_a_group_that_fits_runs_all_at_once():
    mix = Modelless()
    mix.add("a", 8), mix.step()
    assert mix.running() == {"a": 8}


def test_groups_take_turns_at_a_single_slot():
    mix = Modelless(slots=1)
    mix.add("a", 3), mix.add("b", 2), mix.run()
    assert mix.started() == ["a0", "b0", "a1", "b1", "a2"]


def test_a_lower_priority_is_admitted_first_but_displaces_no_other_request():
    mix = Modelless(slots=1)
    mix.add("a", priority=9), mix.step()
    for name, priority in zip("bcde", [1, 0, -5, 0], strict=True):
        mix.add(name, priority=priority)
    mix.run()
    assert (mix.started(), mix.scheduler.preemptions) == (["a0", "d0", "c0", "e0", "b0"], 0)


def test_a_lower_priority_reads_its_prompt_first_but_a_short_prompt_still_starts():
    mix = Modelless()
    mix.add("a", prompt=640), mix.run(2)
    urgent, short = mix.add("b", prompt=640, priority=-1), mix.add("c", priority=5)
    first, second = mix.step(), mix.step()
    assert (first.chunks[short], second.chunks) == (8, {urgent: 64})


def test_a_higher_priority_is_preempted_first_though_it_is_older():
    mix = Modelless(pages=4)
    older = mix.add("a", max_tokens=40, priority=1)
    mix.step(), mix.add("b", max_tokens=40)
    assert [each for _ in range(30) for each in mix.step().preempted] == [older]


def test_eight_full_trees_and_a_chat_all_gain_tokens_in_every_step():
    engine, link = target_engine(chunk_rows=128), LocalLink(drafter_engine())
    for name in "abcdefgh":
        engine.add(Request(name, PROMPT, 48), tree(255), link)
    commits = engine.step() + (crowded := engine.step())
    assert [len(each.tokens) for each in rounds_of(crowded)] == [128] * 8
    engine.add(Request("chat", PROMPT, 48), OFF)
    for _ in range(3):
        commits += (step := engine.step())
        assert [len(each.tokens) for each in rounds_of(step)][:8] == [32] * 8
        assert step[-1].request_id == "chat"
    for name, rest in finish(engine).items():
        assert (
            tokens_of([each for each in commits if each.request_id == name] + rest) == GREEDY[:48]
        )


def test_both_halves_take_turns_though_the_drafter_never_answers():
    class Silent(ReplayLink):
        def receive(self, timeout):
            return None

    engine, link = target_engine(), Silent([])
    engine.drafting.overlap = True
    for name in "abcd":
        engine.add(Request(name, PROMPT, 64), Plan("chain", 3), link)
    engine.step()
    assert ["".join(each.request_id for each in engine.step()) for _ in range(4)] == [
        "ac",
        "bd",
    ] * 2


@pytest.fixture
def add_slow(monkeypatch):
    """Adds a request whose grammar allows everything, and takes so long over a mask."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(grammars, "time", SimpleNamespace(thread_time=lambda: clock.now))
    monkeypatch.setattr("paceline_workers.target.engine.time", SimpleNamespace(perf_counter=float))

    def add(engine, name, seconds, plan=OFF):
        vocab_size = engine.model.config.vocab_size

        def compute_bitmask():
            clock.now += seconds
            return b"\xff" * 4 * mask_words(vocab_size)

        matcher = SimpleNamespace(
            compute_bitmask=compute_bitmask,
            compute_ff_tokens=list,
            get_error=str,
            **dict.fromkeys(["consume_tokens", "validate_tokens", "rollback"], bool),
        )
        request = Request(name, PROMPT, 64, grammar="any", group="slow")
        processor = LogitsProcessor(request, vocab_size, Grammar(matcher, vocab_size))
        engine.add(request, plan, ReplayLink(PROMPT + GREEDY), processor)
        return clock

    return add


@pytest.mark.parametrize("count", [1, 4])
def test_a_slow_grammar_takes_a_bounded_share_of_a_chat_s_time(add_slow, count):
    engine, commits = target_engine(), []
    for index in range(count):
        clock = add_slow(engine, str(index), 0.05)
    engine.add(Request("chat", PROMPT, 300), OFF)
    while "chat" in engine.sequences:
        commits += (step := engine.step())
        assert "chat" in [each.request_id for each in step]
    assert clock.now == pytest.approx(300 * 0.01, abs=0.2)
    for name, rest in finish(engine).items():
        early = [each for each in commits if each.request_id == name]
        assert len(early) > 50 // count
        assert tokens_of(early + rest) == GREEDY


@pytest.mark.parametrize(("seconds", "drafts"), [(0.001, 7), (0.03, 2), (0.2, 0)])
def test_a_slow_grammar_gets_fewer_drafts_but_alone_never_waits(add_slow, seconds, drafts):
    engine = target_engine()
    add_slow(engine, "a", seconds, chain(7))
    steps = [engine.step() for _ in range(6)]
    assert all(steps)
    assert len(steps[-1][0].round.tokens) == drafts


def test_a_mask_past_the_time_limit_ends_its_own_request(add_slow):
    engine = target_engine()
    add_slow(engine, "a", 1.5)
    engine.add(Request("chat", PROMPT, 8), OFF)
    commits = finish(engine)
    assert commits["a"][-1].error.endswith("one token takes over 1 s")
    assert tokens_of(commits["chat"]) == GREEDY[:8]

"""The loop: whatever is drafted, batched, chunked or preempted, the tokens are the same."""

import itertools

import pytest
import torch
from hypothesis import given, settings, strategies

from paceline_kernels.layout import Layout, Segment
from paceline_workers.link.local import LocalLink
from paceline_workers.requests import Request, Sampling
from tests.support import (
    GREEDY,
    OFF,
    PROMPT,
    ReplayLink,
    backend,
    chain,
    drafter_engine,
    finish,
    rounds_of,
    run,
    target_engine,
    tokens_of,
    tree,
)

PLANS = [OFF, chain(1), chain(7), tree(7), tree(22)]
SAMPLINGS = [
    Sampling(),
    Sampling(logit_bias={GREEDY[1]: -100, 7: 2.5}),
    Sampling(temperature=0.3, seed=42),
    Sampling(temperature=1, top_k=5, top_p=0.8, seed=-3),
]


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_all_modes_in_one_batch_equal_plain_alone(sampling, quantized):
    engine, link = target_engine(on=backend(quantized)), LocalLink(drafter_engine(lookup=True))
    plain = tokens_of(run(engine, Request("alone", PROMPT, 48, sampling)))
    for index, plan in enumerate(PLANS):
        engine.add(Request(str(index), PROMPT, 48, sampling), plan, link)
    engine.add(Request("long", PROMPT * 20, 5), tree(3), link)
    commits = finish(engine)
    for index, plan in enumerate(PLANS):
        rounds = rounds_of(commits[str(index)])
        assert tokens_of(commits[str(index)]) == plain
        assert {each.mode for each in rounds} == {plan.mode}
        assert len(rounds[0].tokens) == plan.budget
    assert link.engine.requests == 0
    assert link.engine.proposer.contexts.pool.used == 0


def test_seeds_differ():
    engine = target_engine()
    texts = {
        tuple(tokens_of(run(engine, Request("a", PROMPT, 16, Sampling(1, seed=seed)))))
        for seed in (42, 43)
    }
    assert len(texts) == 2


@pytest.mark.parametrize("plan", [chain(15), tree(15)])
def test_max_tokens_is_exact_inside_a_block(plan):
    engine = target_engine()
    for count in range(1, 21):
        commits = run(engine, Request("a", PROMPT, count), plan, ReplayLink(PROMPT + GREEDY))
        assert tokens_of(commits) == GREEDY[:count]
        assert commits[-1].finish_reason == "length"
        assert len(rounds_of(commits)) <= 2


@pytest.mark.parametrize("plan", [chain(15), tree(15)])
def test_a_draft_past_the_end_token_is_cut(plan):
    request = Request("a", PROMPT, 64, stop_token_ids=frozenset({GREEDY[6]}))
    first, last = run(target_engine(), request, plan, ReplayLink(PROMPT + GREEDY))
    assert [*first.tokens, *last.tokens] == GREEDY[:7]
    assert (last.finish_reason, len(last.round.tokens), last.round.accepted) == ("stop", 15, 5)


def test_a_tree_at_the_context_limit():
    engine, link = target_engine(), LocalLink(drafter_engine(lookup=True))
    request = Request("a", (PROMPT * 40)[:490], 22)
    commits = run(engine, request, tree(255), link)
    assert tokens_of(commits) == tokens_of(run(engine, request))
    assert len(rounds_of(commits)[0].tokens) == 255
    with pytest.raises(ValueError, match="context limit"):
        engine.add(Request("b", request.prompt, 23), OFF)


@pytest.mark.slow
@settings(max_examples=15)
@given(
    lengths=strategies.lists(strategies.integers(1, 50), min_size=4, max_size=7),
    chunk_rows=strategies.integers(1, 40),
)
def test_chunks_and_preemption_change_nothing(lengths, chunk_rows):
    requests = [
        Request(str(index), (PROMPT * 4)[:length], 40, Sampling(index % 2, seed=index))
        for index, length in enumerate(lengths)
    ]
    roomy, tight = target_engine(), target_engine(pages=8, chunk_rows=chunk_rows)
    link = LocalLink(drafter_engine())
    for request, plan in zip(requests, itertools.cycle(PLANS)):
        tight.add(request, plan, link)
    commits = finish(tight)
    for request in requests:
        assert tokens_of(commits[request.id]) == tokens_of(run(roomy, request))
    assert tight.scheduler.pool.used == 0


def test_a_preempted_request_drafts_as_if_it_had_not_been():
    engine, link = target_engine(pages=8), LocalLink(drafter_engine())
    alone = rounds_of(run(engine, Request("alone", PROMPT, 64), tree(7), link))
    for name in "abc":
        engine.add(Request(name, PROMPT, 64), tree(7), link)
    commits = finish(engine)
    assert engine.scheduler.preemptions > 0
    assert [rounds_of(commits[name]) for name in "abc"] == [alone] * 3


def test_removing_a_request_frees_both_sides():
    engine, link = target_engine(max_num_seqs=1), LocalLink(drafter_engine())
    for name in ("running", "waiting"):
        engine.add(Request(name, PROMPT, 64), tree(7), link)
    engine.step(), engine.step()
    assert link.engine.requests == 1
    engine.remove("waiting"), engine.remove("running"), engine.drafting.flush()
    assert (link.engine.requests, engine.scheduler.pool.used) == (0, 0)


@pytest.mark.slow
def test_drafts_do_not_bias_sampling():
    """Pearson's test of 2,000 three-token samples against the model's own probabilities."""
    engine, link, samples = target_engine(max_num_seqs=64), LocalLink(drafter_engine()), 2000
    for seed in range(samples):
        engine.add(Request(str(seed), PROMPT, 3, Sampling(1, top_k=4, seed=seed)), tree(4), link)
    commits = finish(engine).values()
    assert sum(each.accepted for request in commits for each in rounds_of(request)) > samples / 10
    drawn = [tuple(tokens_of(request)) for request in commits]

    chances = {(): 1.0}
    for _ in range(3):
        longer = {}
        for prefix, chance in chances.items():
            tokens = [*PROMPT, *prefix]
            layout = Layout([Segment([0], 0, range(-1, len(tokens) - 1))], torch.device("cpu"))
            top = engine.model.logits(engine.model.forward(torch.tensor(tokens), layout)[0])[
                -1
            ].topk(4)
            for token, share in zip(
                top.indices.tolist(), top.values.softmax(0).tolist(), strict=True
            ):
                longer[*prefix, token] = chance * share
        chances = longer
    assert set(drawn) <= set(chances)
    statistic = sum(
        (drawn.count(text) - samples * p) ** 2 / (samples * p) for text, p in chances.items()
    )
    assert statistic < 103.4  # The 99.9th percentile at 63 degrees of freedom.

"""Small models as drafters, and the search by depth that every stepwise drafter shares."""

import json
import random
from pathlib import Path

import pytest
import torch

from paceline.loading.pairing import match_vocabularies
from paceline_kernels.layout import Layout, Segment, pages_for
from paceline_kernels.layout import chain as chain_of
from paceline_workers.checkpoints.drafters import Overrides, open_drafter
from paceline_workers.checkpoints.targets import open_target
from paceline_workers.drafter.engine import DrafterEngine
from paceline_workers.drafter.guesses import Guesses
from paceline_workers.drafter.tree import grow_tree
from paceline_workers.errors import PacelineError
from paceline_workers.link.client import SocketLink
from paceline_workers.link.local import LocalLink
from paceline_workers.link.messages import Ask, DraftRequest, Update
from paceline_workers.link.server import DraftServer
from paceline_workers.models.target import TargetModel
from paceline_workers.requests import Request, Sampling
from tests.support import (
    TARGETS,
    backend,
    chain,
    edited,
    finish,
    rounds_of,
    run,
    stepwise_drafter,
    target_engine,
    tokens_of,
    tree,
)

QWEN = str(TARGETS / "qwen3" / "hf")
FAMILIES = [
    "qwen3/hf",
    "llama/hf",
    "qwen35/hf",
    "laguna/hf",
    "qwen3moe/model-f32.gguf",
    "gemma4small/hf",
]
TEXT = [random.Random(at).randrange(256) for at in range(75)]


def count_rows(drafter):
    """Each pass's rows, from now on."""
    rows, forward = [], drafter.model.forward

    def counting(tokens, states, layout):
        rows.append(len(tokens))
        return forward(tokens, states, layout)

    drafter.model.forward = counting
    return rows


def ask_all(engine, updates):
    (reply,) = engine.answer([engine.accept(0, DraftRequest(1, [], updates))])
    return reply


def plain_tree(model, tokens, ask):
    """Every node from a pass of its own over the whole text."""

    def source(path, reach, price):
        text = [*tokens, *path]
        segment = Segment(range(pages_for(len(text))), 0, chain_of(len(text)), settled=True)
        residual, _ = model.forward(torch.tensor(text), Layout([segment], model.backend.device))
        best = model.logits(residual[-1:])[0].softmax(0).topk(8)
        return Guesses(best.indices.tolist(), best.values.tolist())

    return grow_tree(source, ask)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("branching", [False, True])
def test_trees_are_those_of_a_node_by_node_search_after_any_verdict(family, branching):
    target, rng = open_target(str(TARGETS / family)), random.Random(0)
    engine = DrafterEngine(stepwise_drafter(TARGETS / family, target))
    model, ask = TargetModel(target, backend(), 256, 16), Ask(branching, 10, 99, (), 0, 0)
    texts = {"a": [], "b": []}
    fresh = {"a": TEXT[:40], "b": TEXT[40:45]}
    for _ in range(4):
        updates = [Update(k, new, len(new) - (not texts[k]), ask) for k, new in fresh.items()]
        for key, draft in ask_all(engine, updates).drafts.items():
            texts[key] += fresh[key]
            assert draft == plain_tree(model, texts[key], ask)
            path = Segment((), 0, draft.parents).path_to(rng.randrange(11))
            fresh[key] = [*(draft.tokens[node - 1] for node in path[1:]), rng.randrange(256)]


@pytest.mark.parametrize("family", FAMILIES[::2])
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.9, seed=5)])
def test_a_model_that_drafts_for_itself_is_always_right(family, sampling):
    target = open_target(str(TARGETS / family))
    engine = target_engine((), target=target)
    link = LocalLink(DrafterEngine(stepwise_drafter(TARGETS / family, target)))
    request = Request("a", TEXT, 21, sampling)
    commits = run(engine, request, chain(4), link)
    assert tokens_of(commits) == tokens_of(run(engine, request))
    assert [each.accepted for each in rounds_of(commits)] == [4] * 4
    assert link.engine.proposer.contexts.pool.used == 0


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.9, seed=5)])
def test_another_model_and_lookup_leave_a_batch_its_text(sampling):
    target = open_target(QWEN)
    engine = target_engine((), target=target, pages=24)
    drafter = stepwise_drafter(TARGETS / "qwen35" / "hf", target, max_rows=64)
    link = LocalLink(DrafterEngine(drafter, ["lookup"]))
    requests = [Request(str(n), TEXT[n : 30 + 9 * n] * 2, 20, sampling) for n in range(4)]
    for request, plan in zip(requests, [chain(3), tree(40), tree(5), chain(30)], strict=True):
        engine.add(request, plan, link)
    drafted = finish(engine)
    assert link.alive
    for request in requests:
        assert all(each.tokens for each in rounds_of(drafted[request.id])[:-1])
        assert tokens_of(drafted[request.id]) == tokens_of(run(engine, request))


def test_a_batch_shares_its_passes_and_a_chain_reruns_nothing():
    drafter, ask = stepwise_drafter(QWEN, open_target(QWEN)), Ask(False, 4, 99, (), 0, 0)
    engine, rows = DrafterEngine(drafter), count_rows(drafter)
    drafts = ask_all(engine, [Update(key, TEXT[:5], 4, ask) for key in "abc"]).drafts
    assert rows == [15, 3, 3, 3]
    rows.clear()
    ask_all(engine, [Update("a", [*drafts["a"].tokens, 7], 5, ask)])
    assert rows == [2, 1, 1, 1]


def test_a_pass_is_run_only_if_it_saves_more_than_it_takes():
    def passes(rate):
        drafter = stepwise_drafter(QWEN, open_target(QWEN))
        drafter._seconds[1], rows = 1000.0, count_rows(drafter)
        ask_all(
            DrafterEngine(drafter), [Update("a", [1], 0, Ask(0, 3, 9, (0.0,) * 3, 0, 0, 0, rate))]
        )
        return len(rows)

    # The root is worth 0.7 tokens, and a random model's next nodes far less.
    assert [passes(rate) for rate in (1e-12, 0.00069, 0.00071)] == [3, 1, 0]


def test_what_lookup_guesses_is_scored_in_one_pass():
    drafter = stepwise_drafter(QWEN, open_target(QWEN))
    engine, rows = DrafterEngine(drafter, ["lookup"]), count_rows(drafter)
    reply = ask_all(engine, [Update("a", TEXT[:20] * 2, 39, Ask(False, 6, 99, (), 0, 0))])
    assert (reply.drafts["a"].tokens, rows) == (TEXT[:6], [39, 6])


def test_a_prefix_hit_spares_the_drafter_too_but_not_across_salts():
    target = open_target(QWEN)
    engine, drafter = (
        target_engine((), target=target, max_cached=64),
        stepwise_drafter(QWEN, target),
    )
    link, rows, work = LocalLink(DrafterEngine(drafter)), count_rows(drafter), []
    for salt in ("", "", "other"):
        commits = run(engine, Request("a", TEXT, 6, cache_salt=salt), chain(4), link)
        assert rounds_of(commits)[0].accepted == 4
        work.append(sum(rows) - sum(work))
    assert work == [79, 79 - 64, 79]


@pytest.mark.parametrize(
    ("seconds_a_row", "pieces"), [(1e-4, [64, 128, 185]), (1 / 64, [64, 32, 32, 32])]
)
def test_a_new_drafter_catches_up_in_pieces_that_follow_its_speed(seconds_a_row, pieces):
    class Timed(LocalLink):
        def receive(self, timeout):
            return super().receive(timeout)._replace(seconds=rows[-1] * seconds_a_row)

    target = open_target(QWEN)
    engine = target_engine((), target=target)
    engine.add(Request("a", TEXT * 5, 12), chain(3))
    while engine.sequences["a"].generated < 3:
        engine.step()
    drafter = stepwise_drafter(QWEN, target, max_rows=512)
    rows = count_rows(drafter)
    engine.attach("a", Timed(DrafterEngine(drafter)))
    assert [each.accepted for each in rounds_of(finish(engine)["a"])] == [3, 3, 0]
    assert rows[: len(pieces)] == pieces


def test_a_stream_moves_from_a_split_drafter_to_another():
    target = open_target(QWEN)
    engine, request = (
        target_engine((), target=target),
        Request("a", TEXT, 21, Sampling(0.9, seed=1)),
    )
    servers = [
        DraftServer(DrafterEngine(stepwise_drafter(QWEN, target)), "127.0.0.1") for _ in "12"
    ]
    try:
        first, second = (SocketLink(server.lease("target"), 5) for server in servers)
        engine.add(request, chain(4), first)
        commits = [commit for _ in range(4) for commit in engine.step()]
        first.close()
        engine.attach("a", second)
        commits += finish(engine)["a"]
    finally:
        for server in servers:
            server.close()
    assert [each.accepted for each in rounds_of(commits)] == [4] * 4
    assert tokens_of(commits) == tokens_of(run(engine, request))


def retokenized(tmp_path, change):
    folder = edited(QWEN, tmp_path)
    path = Path(folder) / "tokenizer.json"
    change(tokenizer := json.loads(path.read_text()))
    path.write_text(json.dumps(tokenizer))
    return folder


def test_other_ordinary_tokens_are_refused_though_the_sizes_agree(tmp_path):
    def swap(tokenizer):
        vocab = tokenizer["model"]["vocab"]
        vocab["a"], vocab["b"] = vocab["b"], vocab["a"]

    target = open_target(QWEN).config
    with pytest.raises(PacelineError, match=r"2 tokens differ.*'b' to the first and 'a' to"):
        match_vocabularies(open_drafter(retokenized(tmp_path, swap), target), target)


def test_an_added_token_with_other_text_is_never_drafted(tmp_path):
    changed = []

    def rename(tokenizer):
        token, vocab = tokenizer["added_tokens"][-1], tokenizer["model"]["vocab"]
        if token["content"] in vocab:
            vocab["<other>"] = vocab.pop(token["content"])
        token["content"] = "<other>"
        changed.append(token["id"])

    target = open_target(QWEN)
    drafter = stepwise_drafter(retokenized(tmp_path, rename), target, matched=True)
    assert changed[0] not in drafter.model.token_ids
    request = Request("a", [*TEXT, *changed], 12)
    commits = run(
        target_engine((), target=target), request, tree(6), LocalLink(DrafterEngine(drafter))
    )
    assert tokens_of(commits) == tokens_of(run(target_engine((), target=target), request))
    assert all(each.tokens for each in rounds_of(commits)[:-1])


def test_a_block_drafters_overrides_are_refused():
    with pytest.raises(PacelineError, match=r"drafter_block_size is set.*ordinary model"):
        open_drafter(QWEN, None, Overrides(block_size=4))

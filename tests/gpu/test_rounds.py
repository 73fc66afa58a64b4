"""What a round asks of the host: which graphs it replays, when it waits, and what it copies."""

import random
from functools import partial

import pytest
import torch

from paceline_kernels.graphs import Graphs
from paceline_kernels.layout import pages_for
from paceline_kernels.transfers import Download
from paceline_workers.checkpoints.drafters import open_drafter
from paceline_workers.drafter.block.device import DeviceDrafter
from paceline_workers.drafter.block.host import BlockDrafter
from paceline_workers.drafter.engine import DrafterEngine
from paceline_workers.link.local import LocalLink
from paceline_workers.link.messages import Ask, DraftRequest, Update
from paceline_workers.models.dflash import DFlashModel
from paceline_workers.models.target import TargetModel
from paceline_workers.requests import Plan, Request, Sampling
from paceline_workers.target import device_verifier
from paceline_workers.target.device_verifier import DeviceVerifier
from paceline_workers.target.engine import TargetEngine
from paceline_workers.target.features import Encoder
from paceline_workers.target.verifier import Verifier
from tests import support
from tests.gpu.device import triton
from tests.support import DSPARK, GREEDY, PROMPT, block_drafter, rounds_of, run, tokens_of


@pytest.fixture
def events(monkeypatch):
    """Each replay, by its class and stage, and each wait of the engine's thread."""
    log, add, result = [], Graphs.add, Download.result

    def noted_add(graphs, shape, *stages):
        add(graphs, shape, *stages)
        names = [getattr(stage, "func", stage).__name__.strip("_") for stage in stages]
        graphs[shape] = [
            lambda name=name, replay=replay: log.append(name) or replay()
            for name, replay in zip(names, graphs[shape], strict=True)
        ]

    def noted_result(download):
        if not download._copy.is_floating_point():
            log.append("wait")
        return result(download)

    monkeypatch.setattr(Graphs, "add", noted_add)
    monkeypatch.setattr(Download, "result", noted_result)
    return log


def colocated(lookup=False):
    drafter = DeviceDrafter(block_drafter(on=triton()).model, graphs=True)
    model = TargetModel(support.tiny_target(), triton(), 512, 64, (1, 3, 4), state_slots=4)
    return TargetEngine(DeviceVerifier(model, True), 64), LocalLink(
        DrafterEngine(drafter, ["lookup"] * lookup)
    )


def test_a_chain_and_its_features_stay_on_the_device(events):
    engine, link = colocated()
    sampling = Sampling(0.1, 20, 0.9, 5, {7: 1.0}, 0.01, presence_penalty=0.1)
    request, plan = (
        Request("a", PROMPT, 9, sampling),
        Plan("chain", 7, (0.1,) * 7, True, expected=3),
    )
    engine.add(request, plan, link)
    commits, send = engine.step(), link.send

    def checked_send(message):
        assert message.features.data_ptr() == engine.features._latest.data_ptr()
        send(message)

    link.send = checked_send
    events.clear()
    commits += engine.step()
    assert events == ["store_loaded", "search", "forward_to_buffers", "settle", "wait", "wait"]

    # The copy in the store serves a later drafter.
    link.close()
    engine.attach("a", LocalLink(support.drafter_engine()))
    engine.replan({"a": support.chain(3)})
    commits += engine.step()
    host = run(
        support.target_engine(), request, support.chain(3), LocalLink(support.drafter_engine())
    )
    assert (tokens_of(commits), rounds_of(commits)) == (tokens_of(host[:3]), rounds_of(host[:3]))


def test_a_thin_link_drafts_as_it_does_on_the_host(events):
    target = support.tiny_target()
    projection, rest = open_drafter(DSPARK, target.config).cut_after_projection()

    def rounds(on, verifier, drafter):
        model = TargetModel(target, on, 512, 64, (1, 3, 4))
        engine = TargetEngine(verifier(model), 64, encoder=Encoder(projection, on, quantized=True))
        link = LocalLink(DrafterEngine(drafter(DFlashModel(rest, target, on, 512, 64))))
        link.local = False
        return rounds_of(run(engine, Request("a", PROMPT, 3), support.chain(1), link))

    graphed = (partial(each, graphs=True) for each in (DeviceVerifier, DeviceDrafter))
    assert rounds(triton(), *graphed) == rounds(support.backend(), Verifier, BlockDrafter)
    assert "store_loaded" in events


def test_a_long_match_needs_no_block_and_a_mask_sees_the_drafts(events):
    engine, link = colocated(lookup=True)
    engine.add(Request("repeats", PROMPT[:5] * 2, 9, output=PROMPT[:1]), support.chain(2), link)
    engine.step()
    assert (engine.step()[0].round.tokens, "search" in events) == (PROMPT[1:3], False)
    engine.remove("repeats")
    request = Request("a", PROMPT, 4, stop_token_ids=frozenset(GREEDY[1:3]), min_tokens=3)
    assert tokens_of(run(engine, request, support.chain(2), link)) == tokens_of(
        run(support.target_engine(), request)
    )


def test_a_prompt_waits_only_after_its_last_chunk(events):
    model = TargetModel(support.tiny_target(), triton(), 512, 64)
    commits = run(TargetEngine(DeviceVerifier(model, True), 8), Request("a", PROMPT, 1))
    assert (tokens_of(commits), events) == (
        GREEDY[:1],
        [*["forward_to_buffers", "settle"] * 2, "wait"],
    )


@pytest.mark.quick
@pytest.mark.parametrize("state_slots", [1, 5, 256])
def test_warm_up_covers_every_batch(state_slots):
    model = TargetModel(support.tiny_target(), triton(), 64, 4, state_slots=state_slots)
    shapes, chance = {*DeviceVerifier(model, True).shapes, None}, random.Random(0)
    for _ in range(3000):
        most, count = chance.choice([1, 2, 5, 16, 40, 256]), chance.choice([2, 9, 40, 256])
        lengths = [
            chance.randint(1, most) for _ in range(chance.randint(1, min(state_slots, count)))
        ]
        shape = device_verifier._shape(sum(lengths), len(lengths), max(lengths))
        assert shape in shapes
        assert (shape is None) == (sum(lengths) > 256)


@pytest.fixture
def unrun(tmp_path):
    """A drafter for long contexts whose model does not run. It records each search."""
    folder = support.edited(DSPARK, tmp_path, {"max_position_embeddings": 9000})
    drafter = DeviceDrafter(block_drafter(folder, 2600, 8900, on=triton()).model, graphs=False)
    model, drafter.searches = drafter.model, []
    model.extend_context = lambda features, layout: None

    def search(count, kind):
        drafter.searches.append((count, kind))
        shape = count, model.config.num_drafts, kind.beam, max(kind.width, 1)
        return [torch.zeros(shape, dtype=torch.int32), torch.ones(shape)]

    drafter._search = search
    return drafter


def test_requests_that_share_a_long_prefix_draft_on(unrun):
    engine, prefix = DrafterEngine(unrun), [n % 200 for n in range(8000)]
    first = Update("first", [*prefix, 0], 8000, None)
    engine.answer([engine.accept(0, DraftRequest(1, [], [first], torch.zeros(8000, 192)))])
    ask = Ask(False, 7, 7, (), 0, 0)
    updates = [Update(str(n), [*prefix, n], 0, ask, reuse=8000) for n in range(16)]
    (reply,) = engine.answer([engine.accept(0, DraftRequest(2, [], updates))])
    assert set(reply.reused.values()) == {8000}
    assert [len(draft.tokens) for draft in reply.drafts.values()] == [7] * 16
    assert unrun.contexts.pool.used == pages_for(8000) + 17


def test_only_trees_search_a_beam_and_every_search_is_warmed(unrun):
    request = support.wanted(unrun, torch.zeros(3, 192), 0, Ask(False, 15, 15, (), 0, 0))
    unrun.propose([request] * 3)
    assert [kind.beam for _, kind in unrun.searches] == [1]
    for budget, count in [(1, 1), (9, 5), (32, 20), (63, 3), (255, 40)]:
        tree = request._replace(ask=request.ask._replace(branching=True, budget=budget))
        assert len(unrun.propose([tree, request] * count)) == 2 * count
    assert set(unrun.searches) <= set(unrun.shapes)

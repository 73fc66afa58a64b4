"""What replicas ask of Ray, with stand-ins for it."""

import asyncio
import os
from types import SimpleNamespace
from unittest import mock

import pytest
from ray.serve.context import _get_serve_request_context, _set_request_context
from ray.serve.handle import DeploymentResponseGenerator

from paceline.deployments import calls, ranks


def test_each_call_has_an_id_of_its_own_and_its_request_s_name():
    async def serve_a_request():
        _set_request_context(request_id="name", _internal_request_id="shared")
        method = SimpleNamespace(remote=_get_serve_request_context)
        return [calls.send(method), calls.send(method), _get_serve_request_context()]

    *sent, own = asyncio.run(serve_a_request())
    assert own._internal_request_id == "shared"
    assert len({each._internal_request_id for each in [*sent, own]}) == 3
    assert {each.request_id for each in sent} == {"name"}


@pytest.mark.parametrize("assigned", [False, True])
def test_a_call_is_cancelled_even_before_it_is_read(assigned):
    async def cancelled():
        assignment, on_replica = asyncio.Future(), mock.Mock()
        if assigned:
            assignment.set_result(on_replica)
        calls.cancel(DeploymentResponseGenerator(assignment, None, False))
        await asyncio.sleep(0)
        return assignment.cancelled(), on_replica.cancel.called

    assert asyncio.run(cancelled()) == (not assigned, assigned)


@pytest.mark.parametrize(("cards", "visible"), [([["5"], ["2"], ["7"]], "5,2,7"), ([[]] * 3, None)])
def test_every_rank_sees_the_cards_of_all_and_takes_its_own(monkeypatch, cards, visible):
    def start(rank, gpu_share, log_format):
        with mock.patch.object(ranks, "gpu_ids", return_value=cards[rank]):
            actor = ranks.Rank(log_format)
        return SimpleNamespace(
            cards=SimpleNamespace(remote=lambda: asyncio.sleep(0, actor.cards())),
            follow=SimpleNamespace(remote=actor.follow),
        )

    def follow_target(rank, folder, card):
        seen.append((card, os.environ.pop("CUDA_VISIBLE_DEVICES", None)))

    seen = []
    monkeypatch.setattr(ranks, "_start", start)
    monkeypatch.setattr(ranks, "configure_logging", lambda _: None)
    monkeypatch.setattr(ranks, "gpu_ids", lambda: cards[0])
    monkeypatch.setattr("paceline.loading.engines.follow_target", follow_target)
    with mock.patch.dict(os.environ):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        group = ranks.Ranks(3, gpu_share=1)
        asyncio.run(group.share_cards())
        follow_target(0, None, card=0)
        for rank in (1, 2):
            group.launch(rank, None)
    assert seen == [(0, visible), (1, visible), (2, visible)]

"""A split drafter that can no longer draft must say so, and be replaced."""

import threading

import pytest
import torch

from paceline_workers.link import server as link_server
from paceline_workers.link.client import SocketLink
from paceline_workers.requests import Plan, Request
from tests.support import GREEDY, PROMPT, chain, drafter_engine, run, target_engine, tokens_of

REQUEST = Request("a", PROMPT, 16)


@pytest.fixture
def server():
    server = link_server.DraftServer(drafter_engine(), "127.0.0.1")
    yield server
    server.close()


def test_a_fault_of_the_device_ends_every_link_and_fails_the_check(server):
    def fault(messages):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    link, idle = (SocketLink(server.lease(name), 5) for name in "ab")
    server.check()
    server.engine.answer = fault
    assert tokens_of(run(target_engine(), REQUEST, chain(7), link)) == GREEDY[:16]
    assert (idle.receive(20), idle.alive, link.alive) == (None, False, False)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        server.check()
    with pytest.raises(ConnectionRefusedError):
        SocketLink(server.lease("c"), 5)


def test_a_batch_that_never_ends_fails_the_check(server, monkeypatch):
    entered, release, answer = threading.Event(), threading.Event(), server.engine.answer

    def stuck(messages):
        entered.set()
        release.wait(30)
        return answer(messages)

    server.engine.answer = stuck
    run(target_engine(), REQUEST, Plan("chain", 7), SocketLink(server.lease("a"), 5))
    assert entered.wait(20)
    server.check()
    monkeypatch.setattr(link_server, "HUNG_SECONDS", 0)
    with pytest.raises(RuntimeError, match="has taken over"):
        server.check()
    release.set()

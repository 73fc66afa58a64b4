"""The socket between the engines, and what a target does when a drafter is late, wrong or dead."""

import socket
import struct
import threading
import time

import msgpack
import pytest
import torch
from hypothesis import given, settings, strategies
from pydantic import TypeAdapter

from paceline_workers.link.client import SocketLink
from paceline_workers.link.local import LocalLink
from paceline_workers.link.messages import Ask, Draft, DraftReply, DraftRequest, Update
from paceline_workers.link.server import DraftServer
from paceline_workers.link.wire import Frame, decode, encode
from paceline_workers.requests import Plan, Request
from paceline_workers.target import peer
from tests.support import (
    GREEDY,
    PROMPT,
    ReplayLink,
    chain,
    drafter_engine,
    finish,
    rounds_of,
    run,
    target_engine,
    tokens_of,
    tree,
)

REQUEST = Request("a", PROMPT, 64)


@pytest.fixture
def server():
    server = DraftServer(drafter_engine(), "127.0.0.1")
    yield server
    server.close()


def frame(message, payload=b""):
    return struct.pack(">II", len(message), len(payload)) + message + payload


def test_the_socket_gives_the_same_rounds_even_in_pieces(server, monkeypatch):
    request = Request("a", PROMPT * 30, 30)
    expected = run(target_engine(), request, tree(7), LocalLink(drafter_engine()))
    assert run(target_engine(), request, tree(7), SocketLink(server.lease("target"), 5)) == expected
    monkeypatch.setattr(peer, "PIECE_BYTES", 5000)
    assert run(target_engine(), request, tree(7), SocketLink(server.lease("target"), 5)) == expected


def test_a_wrong_ticket_is_turned_away(server):
    with pytest.raises(ConnectionError, match="did not take the ticket"):
        SocketLink(server.lease("target")._replace(ticket="guess"), 5)


@pytest.mark.parametrize("with_ticket", [False, True])
@pytest.mark.parametrize("junk", [frame(b"\xc1"), frame(msgpack.packb([1, 2])), b"\xff" * 8])
def test_junk_ends_only_its_own_connection(server, with_ticket, junk):
    link = SocketLink(server.lease("target"), 5)
    with socket.create_connection(server.lease("target")[:2], timeout=20) as other:
        other.sendall(frame(msgpack.packb(server.lease("target").ticket)) * with_ticket + junk)
        assert other.makefile("rb").read() == frame(msgpack.packb(True)) * with_ticket
    assert rounds_of(run(target_engine(), REQUEST, chain(7), link))[0].accepted == 2


def test_a_dead_drafter_means_plain_rounds_until_another_is_attached(server):
    engine, link = target_engine(), SocketLink(server.lease("target"), 5)
    unbroken = {r.start: r for r in rounds_of(run(engine, REQUEST, chain(7), link))}
    engine.add(REQUEST, chain(7), link)
    commits = engine.step() + engine.step()
    server.close()
    commits += engine.step()
    engine.attach("a", LocalLink(drafter_engine()))
    commits += finish(engine)["a"]
    assert tokens_of(commits) == GREEDY
    assert [each.mode for each in rounds_of(commits)[:3]] == ["chain", "off", "chain"]
    assert rounds_of(commits)[2] == unbroken[17]  # The new drafter was given the whole context.


def stall(server):
    """Hold the drafter's answers until the returned event is set."""
    release, answer = threading.Event(), server.engine.answer

    def late(*arguments):
        release.wait(30)
        return answer(*arguments)

    server.engine.answer = late
    return release


def test_auto_goes_on_without_a_late_draft_and_drops_it(server):
    engine, link, release = target_engine(), SocketLink(server.lease("target"), 5), stall(server)
    engine.add(REQUEST, Plan("chain", 7), link)
    commits = [commit for _ in range(5) for commit in engine.step()]
    assert [(each.mode, each.missed) for each in rounds_of(commits)] == [("off", True)] * 4
    release.set()
    engine.replan({"a": chain(7)})
    commits += finish(engine)["a"]
    assert tokens_of(commits) == GREEDY
    assert rounds_of(commits)[4].accepted == 7


def test_a_named_mode_waits_for_a_late_draft(server):
    link = SocketLink(server.lease("target"), 5)
    threading.Timer(0.5, stall(server).set).start()
    assert {each.mode for each in rounds_of(run(target_engine(), REQUEST, chain(7), link))} == {
        "chain"
    }


def test_a_named_mode_gives_up_on_a_frozen_drafter(server, monkeypatch):
    monkeypatch.setattr(peer, "DEAD_AFTER_SECONDS", 0.2)
    link, release = SocketLink(server.lease("target"), 5), stall(server)
    commits = run(target_engine(), REQUEST, chain(7), link)
    release.set()
    assert tokens_of(commits) == GREEDY
    assert not link.alive


def test_a_closed_link_frees_the_drafter(server):
    engine, link = target_engine(), SocketLink(server.lease("target"), 5)
    engine.add(REQUEST, chain(7), link)
    engine.step(), engine.step()
    assert (server.engine.requests, server.is_connected("target")) == (1, True)
    link.close()
    deadline = time.monotonic() + 20
    while (server.engine.requests or server.is_connected("target")) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert (server.engine.requests, server.is_connected("target")) == (0, False)


@pytest.mark.parametrize(
    "draft",
    [
        Draft([999], [-1, 0]),
        Draft([-1], [-1, 0]),
        Draft([1], [-1, 1]),
        Draft([1], [-1, -1]),
        Draft([1], [0, 0]),
        Draft([1], [-1]),
        Draft([], []),
        Draft([1] * 4, [-1, 0, 0, 0, 0]),
        Draft([1] * 3, [-1, 0, 1, 2]),
    ],
)
def test_an_unsound_draft_is_dropped(draft):
    class Unsound(ReplayLink):
        def send(self, request):
            self.reply = DraftReply(request.round, {"a": draft})

    commits = run(target_engine(), Request("a", PROMPT, 4), tree(3), Unsound([]))
    assert tokens_of(commits) == GREEDY[:4]
    assert not any(each.tokens for each in rounds_of(commits))


VALID = DraftRequest(
    1,
    ["z"],
    [Update("a", [1, 2], 1, Ask(True, 3, 9, (0.1,), 0.5, 7), 0, "")],
    torch.zeros(1, 192),
)
ROWS = msgpack.ExtType(2, b"\1")


@pytest.mark.parametrize(
    "message",
    [
        VALID._replace(features=None, released=ROWS),
        VALID._replace(features=None, updates=[Update("a", ROWS, 0, None)]),
        VALID._replace(features=None, released=[0] * 1000),
        VALID._replace(features=[1, 2]),
        VALID._replace(features=msgpack.ExtType(3, b"\1")),
        dict.fromkeys(map(str, range(1000))),
    ],
)
def test_a_misplaced_tensor_or_many_wrong_values_are_refused_in_few_words(message):
    arrived = Frame(msgpack.packb(message), torch.ones(1000, dtype=torch.uint8))
    with pytest.raises(ValueError, match=r"validation error|wrong values") as refusal:
        decode(TypeAdapter(DraftRequest), arrived)
    assert len(repr(refusal.value)) < 1000


_scalars = strategies.one_of(
    strategies.none(),
    strategies.booleans(),
    strategies.sampled_from([-1, 0, 255, 256, 2**31, 2**64 - 1, -(2**63)]),
    strategies.floats(),
    strategies.text(max_size=3),
    strategies.builds(
        msgpack.ExtType, strategies.integers(0, 2), strategies.sampled_from([b"", b"\1", b"\xc0"])
    ),
)
_values = strategies.recursive(_scalars, lambda inner: strategies.lists(inner, max_size=3))


@strategies.composite
def altered(draw, value):
    """The message with one part, at any depth, replaced."""
    if not isinstance(value, list | tuple) or not value or not draw(strategies.integers(0, 9)):
        return draw(_values)
    at = draw(strategies.sampled_from([*range(len(value)), *[2, 3][: max(0, len(value) - 2)] * 3]))
    return [draw(altered(each)) if index == at else each for index, each in enumerate(value)]


@strategies.composite
def corrupted(draw):
    data = bytearray(b"".join(encode(VALID)))
    for _ in range(draw(strategies.integers(1, 3))):
        data[draw(strategies.integers(0, 70))] = draw(strategies.integers(0, 255))
    return bytes(data[: draw(strategies.none() | strategies.integers(0, len(data)))])


@settings(max_examples=300)
@given(
    strategies.binary(max_size=40)
    | corrupted()
    | strategies.builds(
        frame,
        altered(VALID._replace(features=msgpack.ExtType(0, b"\xc0"))).map(msgpack.packb),
        strategies.sampled_from([0, 1, 768, 768 * 600]).map(lambda size: b"\xff" * size),
    )
)
def test_no_bytes_harm_another_connection(server, data):
    bystander = SocketLink(server.lease("target"), 5)
    with socket.create_connection(server.lease("fuzzer")[:2], timeout=20) as other:
        other.sendall(frame(msgpack.packb(server.lease("fuzzer").ticket)))
        other.recv(9)
        other.sendall(data)
        bystander.send(VALID)
        assert bystander.receive(20).drafts["a"].tokens
    bystander.close()


def test_a_message_that_fails_in_the_model_ends_only_its_own_link(server):
    release, links = stall(server), [SocketLink(server.lease(name), 5) for name in "abc"]
    links[0].send(VALID)
    time.sleep(0.2)  # The other two now arrive as one batch.
    links[1].send(VALID._replace(updates=VALID.updates * 2))
    links[2].send(VALID)
    release.set()
    assert [link.receive(20) is None for link in links] == [False, True, False]

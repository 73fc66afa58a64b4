"""The link under Ray's TLS."""

import os
import socket
import ssl
from contextlib import closing
from unittest.mock import patch

import pytest
import torch

from paceline_workers.link.client import SocketLink
from paceline_workers.link.local import LocalLink
from paceline_workers.link.messages import DraftRequest
from paceline_workers.link.server import DraftServer
from paceline_workers.requests import Request
from tests.certificates import certificates
from tests.support import PROMPT, drafter_engine, run, target_engine, tree


@pytest.fixture
def server(tmp_path):
    with (
        patch.dict(os.environ, certificates(tmp_path)),
        closing(DraftServer(drafter_engine(), "127.0.0.1")) as server,
    ):
        yield server


def test_the_rounds_are_the_same_beside_a_handshake_that_never_ends(server):
    request, lease = Request("a", PROMPT * 30, 30), server.lease("target")
    expected = run(target_engine(), request, tree(7), LocalLink(drafter_engine()))
    with socket.create_connection(lease[:2]) as stalled:
        stalled.sendall(b"\x16\x03")
        assert run(target_engine(), request, tree(7), SocketLink(lease, 5)) == expected


@pytest.mark.parametrize("rows", [1, 40_000])
def test_features_of_any_size_arrive_whole(server, rows):
    features, accept, arrived = torch.rand(rows, 192), server.engine.accept, []
    small = DraftRequest(1, [], [])
    server.engine.accept = lambda link, got: arrived.append(got.features) or accept(link, small)
    link = SocketLink(server.lease("target"), 5)
    link.send(small._replace(features=features))
    assert link.receive(20)
    assert torch.equal(arrived[0], features)


def test_a_target_needs_tls_and_a_certificate_from_the_same_authority(server, tmp_path):
    other = certificates(tmp_path / "other")
    for wrong in ({"RAY_USE_TLS": "0"}, other | {"RAY_TLS_CA_CERT": os.environ["RAY_TLS_CA_CERT"]}):
        with patch.dict(os.environ, wrong), pytest.raises(ConnectionError, match="did not take"):
            SocketLink(server.lease("target"), 5)
    with patch.dict(os.environ, other), pytest.raises(ssl.SSLCertVerificationError):
        SocketLink(server.lease("target"), 5)
    assert SocketLink(server.lease("target"), 5).alive


def test_a_drafter_s_certificate_must_name_its_address(tmp_path):
    with (
        patch.dict(os.environ, certificates(tmp_path, "elsewhere.test")),
        closing(DraftServer(drafter_engine(), "127.0.0.1")) as server,
        pytest.raises(ssl.SSLCertVerificationError, match="IP address mismatch"),
    ):
        SocketLink(server.lease("target"), 5)

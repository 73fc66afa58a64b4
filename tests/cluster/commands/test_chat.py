"""`paceline chat`, when its stream breaks."""

import pytest
from typer.testing import CliRunner

from paceline.cli import app
from paceline.commands.support import client
from tests.cluster.cutting import cutting_proxy
from tests.cluster.harness import Server
from tests.cluster.scripted import Scripted

TEXT = "The quick brown fox jumps over the lazy dog."


@pytest.mark.parametrize("hangs", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_broken_reply_is_resumed_for_a_while(monkeypatch, hangs):
    monkeypatch.setattr(client, "SILENT_SECONDS", 4 if hangs else 60)
    monkeypatch.setattr(client, "RETRY_SECONDS", 0)
    scripted = Scripted(Server, "plain")
    with scripted as server, server.saying(TEXT), cutting_proxy(server, hangs) as (url, asked):
        arguments = ["chat", "--url", url, "--speculation", "off"]
        result = CliRunner().invoke(app, arguments, input="Hi\n")
        assert (result.exit_code, result.stdout) == (0, f"{TEXT}\n")
        assert asked[0] is None
        assert asked[1] == asked[2] != asked[3]
        monkeypatch.setattr(client, "MAX_RETRIES", 1)
        assert "502" in str(CliRunner().invoke(app, arguments, input="Hi\n").exception)

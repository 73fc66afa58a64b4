import sys

import pytest

from paceline import cli


@pytest.fixture
def paceline(monkeypatch, capsys):
    """Runs a command. Returns its output, or the message that it exits with."""
    monkeypatch.setattr(cli, "configure_logging", lambda: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["paceline", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code or capsys.readouterr().out

    return run

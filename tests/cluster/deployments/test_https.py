"""The API's certificate is checked before Ray starts."""

from pathlib import Path

import pytest

from paceline.deployments.https import tls_options
from paceline_workers.errors import PacelineError
from tests.certificates import certificates

PAIR = {"ssl_certfile": "RAY_TLS_SERVER_CERT", "ssl_keyfile": "RAY_TLS_SERVER_KEY"}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    certificates(tmp_path)
    monkeypatch.chdir(tmp_path)


def test_paths_are_made_absolute_unless_they_are_another_machine_s():
    assert tls_options(PAIR, here=True) == {k: str(Path.cwd() / v) for k, v in PAIR.items()}
    elsewhere = dict.fromkeys(PAIR, "/tls/absent")
    assert tls_options(elsewhere, here=False) == elsewhere
    assert tls_options({"ssl_certfile": None}, here=True) == {}


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"ssl_keyfile": None}, "must be given together"),
        ({"ssl_keyfile": "absent"}, "cannot read .*absent: No such file"),
        (dict.fromkeys(PAIR, ""), "cannot read"),
        ({"ssl_certfile": "RAY_TLS_CA_CERT"}, "must be a PEM certificate and its key"),
        ({"ssl_ca_certs": "RAY_TLS_CA_CERT"}, "never asks a client"),
    ],
)
def test_what_would_not_work_is_refused(change, complaint):
    with pytest.raises(PacelineError, match=complaint):
        tls_options(PAIR | change, here=True)

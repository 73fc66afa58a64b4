"""A rank that fails as it starts. The followers here are threads."""

import threading
from multiprocessing.connection import Client

import pytest

from paceline_workers.errors import PacelineError
from paceline_workers.target import parallel
from paceline_workers.target.parallel import Followers, follow


def in_thread(work):
    return lambda rank, folder: threading.Thread(target=work, args=[folder]).start()


def unreadable(*_):
    raise PermissionError(13, "Permission denied")


@pytest.mark.parametrize(("prepare", "passes"), [(unreadable, 0), (lambda _: unreadable, 1)])
def test_a_follower_s_own_error_is_reported(monkeypatch, prepare, passes):
    monkeypatch.setattr(parallel, "_exit_with", lambda *_: None)
    followers = Followers(2, in_thread(lambda folder: follow(folder, prepare)))
    followers.send("settings")
    for _ in range(passes):
        followers.gather()
    with pytest.raises(PacelineError, match=r"a rank failed as it started: .*Permission denied"):
        followers.gather()
    followers.close()


def test_a_follower_that_dies_at_once_leaves_no_folder():
    folders = []

    def die(folder):
        folders.append(folder)
        Client(str(folder / parallel._SOCKET)).close()

    with pytest.raises(PacelineError, match="a rank died"):
        Followers(2, in_thread(die))
    assert not folders[0].exists()

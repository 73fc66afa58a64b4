"""Asks a route ten times a second, from a process of its own, so that no client delays it."""

import contextlib
import http.client
import json
import select
import subprocess
import sys
import time


@contextlib.contextmanager
def probing(cluster, route="/health"):
    """Yields a list, which on leaving gets each answer's status and seconds."""
    command = [sys.executable, "-P", __file__, cluster.url.removeprefix("http://"), route]
    answers = []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as prober:
        yield answers
        answers += json.loads(prober.communicate()[0])


def _probe(address, route):
    while not select.select([sys.stdin], [], [], 0.1)[0]:
        began = time.monotonic()
        with contextlib.closing(http.client.HTTPConnection(address, timeout=120)) as connection:
            connection.request("GET", route)
            yield connection.getresponse().status, time.monotonic() - began


if __name__ == "__main__":
    print(json.dumps(list(_probe(*sys.argv[1:]))))

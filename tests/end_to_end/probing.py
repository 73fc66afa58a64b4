"""Asks for `/health` ten times a second, from a process of its own, so that no client delays it."""

import contextlib
import http.client
import json
import select
import subprocess
import sys
import time

import psutil


@contextlib.contextmanager
def probing(cluster, **headers):
    """Yields a list, which on leaving gets each answer's status and seconds."""
    command = [sys.executable, "-P", __file__, cluster.url.removeprefix("http://")]
    command.append(json.dumps(headers))
    answers = []
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as prober:
        yield answers
        answers += json.loads(prober.communicate()[0])


def check_probes_skip_the_ingress(cluster):
    (ingress,) = (psutil.Process(each["pid"]) for each in cluster.replicas()["ingresses"])
    ingress.suspend()
    try:
        assert [cluster.http.get(path).status_code for path in ("/health", "/live")] == [200, 200]
    finally:
        ingress.resume()
    assert ingress.is_running(), "the answers came from its replacement"


def _probe(address, headers):
    while not select.select([sys.stdin], [], [], 0.1)[0]:
        began = time.monotonic()
        with contextlib.closing(http.client.HTTPConnection(address, timeout=120)) as connection:
            connection.request("GET", "/health", headers=json.loads(headers))
            yield connection.getresponse().status, time.monotonic() - began


if __name__ == "__main__":
    print(json.dumps(list(_probe(*sys.argv[1:]))))

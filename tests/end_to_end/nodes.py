"""Several Ray nodes on this machine, on loopback, in a child process that owns them."""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from paceline.deployments.loopback import LOOPBACK, private_ray_environment


@contextlib.contextmanager
def private_environment():
    with tempfile.TemporaryDirectory(prefix="pl", dir="/tmp", ignore_cleanup_errors=True) as home:
        environment = os.environ | private_ray_environment(Path(home)) | {"RAY_AUTH_MODE": "token"}
        environment["RAY_AUTH_TOKEN"] = secrets.token_hex()
        environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
        environment["RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S"] = "60"  # For a busy machine.
        environment.pop("CUDA_VISIBLE_DEVICES", None)
        try:
            yield environment
        finally:
            end_all(processes_in(home))


def processes_in(home):
    """Those that were started with this private home, since Ray's outlive their parents."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get("RAY_TMPDIR") == home:
                found += [process, *process.children(recursive=True)]
    return list(set(found))


def end_all(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


class Nodes:
    def __init__(self, environment, **head):
        self.environment = environment
        self._process = subprocess.Popen(
            [sys.executable, __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=environment,
        )
        self.head = self.add(include_dashboard=False, **head)
        self.address = self._ask(address=True)

    def add(self, **options):
        """Returns the node's id."""
        return self._ask(add=options)

    def remove(self, node):
        """Without warning, as when a machine is lost."""
        self._ask(remove=node)

    def _ask(self, **command):
        print(json.dumps(command), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


def _own_nodes():
    answers, nodes = os.fdopen(os.dup(1), "w"), {}
    os.dup2(2, 1)
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    for command in map(json.loads, sys.stdin):
        answer = cluster.address
        if "add" in command:
            node = cluster.add_node(node_ip_address=LOOPBACK, **command["add"])
            nodes[answer := node.node_id] = node
        elif "remove" in command:
            cluster.remove_node(nodes.pop(command["remove"]), allow_graceful=False)
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    _own_nodes()

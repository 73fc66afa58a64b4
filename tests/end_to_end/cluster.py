"""A real cluster in a child process, on loopback."""

import contextlib
import ipaddress
import random
import socket
import subprocess
import sys

import httpx2
import psutil

from tests.cluster.harness import Measured, eventually


def free_port():
    """Below the ephemeral range, from which Ray takes many ports before Serve binds this one."""
    for port in random.sample(range(20_000, 30_000), 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no free port")


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Cluster(Measured):
    def __init__(self, log, command, port, environment=None, **popen):
        self.log, self.url = log, f"http://127.0.0.1:{port}"
        self.http = httpx2.Client(base_url=self.url, timeout=120, trust_env=False)
        with log.open("w") as output:
            self.process = psutil.Popen(
                command, stdout=output, stderr=subprocess.STDOUT, env=environment, **popen
            )

    @classmethod
    def serve(cls, log, *arguments, environment=None, **popen):
        port = free_port()
        command = [sys.executable, "-m", "paceline", "serve", *arguments, "--port", str(port)]
        return cls(log, command, port, environment, **popen)

    def __enter__(self):
        try:
            eventually(self._healthy, seconds=480)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        print(self.log.read_text())
        self.http.close()
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in self.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.wait()

    def _healthy(self):
        assert self.process.poll() is None, self.log.read_text()
        with contextlib.suppress(httpx2.TransportError):
            return self.http.get("/health").status_code == 200

    def processes(self):
        return [self.process, *self.process.children(recursive=True)]

    def replicas(self):
        return self.http.get("/v1/cluster").json()

    def sizes(self):
        """A replica is listed a little before it serves, and is not counted until then."""
        return {pool: sum(r["serving"] for r in its) for pool, its in self.replicas().items()}

    def requests_held(self):
        pools = self.replicas()
        return [replica["requests"] for replica in pools["targets"] + pools["drafters"]]

    def check_listeners(self, others=()):
        listeners = [
            ipaddress.ip_address(connection.laddr.ip.removeprefix("::ffff:"))
            for process in [*self.processes(), *others]
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]
        assert len(listeners) > 5
        assert [address for address in listeners if not address.is_loopback] == []

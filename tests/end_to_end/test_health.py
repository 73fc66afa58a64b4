"""Probes on real Ray: under load, and while a request kills targets."""

import statistics
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from tests.cluster.harness import eventually
from tests.cluster.on_ray import RayServer
from tests.cluster.poison import POISON, failing_on_poison
from tests.end_to_end.cluster import Cluster
from tests.end_to_end.probing import probing
from tests.end_to_end.traffic import Traffic
from tests.support import PROMPT, SMOL, TINY

pytestmark = pytest.mark.long


@pytest.mark.download
def test_health_under_three_hundred_streams(tmp_path):
    """With `-s`, it prints how long the probes took."""
    with Cluster.serve(tmp_path / "log", SMOL) as cluster, ThreadPoolExecutor(300) as pool:
        unlimited = httpx2.Limits(max_connections=None)
        cluster.http = httpx2.Client(
            base_url=cluster.url, timeout=600, trust_env=False, limits=unlimited
        )
        traffic = Traffic(cluster, "Chapter {}. The clockmaker".format, max_tokens=32)
        with probing(cluster) as proxy, probing(cluster, Origin="http://test") as ingress:
            streams = [pool.submit(traffic.stream, each, {"mode": "auto"}) for each in range(300)]
            for stream in streams:
                stream.result()
        for name, answers in ("proxy", proxy), ("ingress", ingress):
            seconds = [each for _, each in answers]
            median, most = statistics.median(seconds), max(seconds)
            print(f"{len(seconds)} probes of the {name}: median {median:.3f} s, most {most:.3f} s")
        assert {status for status, _ in proxy} == {200}


def test_a_request_that_breaks_engines_leaves_one_serving():
    with RayServer(model=TINY, drafter="none", targets=2, cpu_threads=1) as server:
        cluster = server.cluster
        with server.rigged(failing_on_poison), probing(cluster) as answers:
            refused = server.http.post("/v1/completions", json={"prompt": POISON}, timeout=300)
            assert server.http.post("/v1/completions", json={"prompt": PROMPT}).status_code == 200
        assert "3 targets were lost" in refused.json()["error"]["message"]
        assert {status for status, _ in answers} == {200}


def test_with_no_target_the_server_is_live_and_not_healthy():
    with RayServer(model=TINY, drafter="none", api_key="sesame") as server:
        key = {"x-api-key": "sesame"}
        with server.rigged(failing_on_poison), pytest.raises(httpx2.ReadTimeout):
            server.http.post("/v1/completions", json={"prompt": POISON}, headers=key, timeout=1)
        eventually(lambda: server.http.get("/health").status_code == 503)
        assert server.http.get("/live").status_code == 200
        eventually(lambda: server.http.get("/health").status_code == 200, seconds=180)

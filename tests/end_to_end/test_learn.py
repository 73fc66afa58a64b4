"""`paceline serve --learn` on real Ray, from the first reply to a restart."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from paceline.config import Settings
from paceline.deployments.serve_config import serve_config
from tests.cluster.harness import eventually
from tests.end_to_end.cluster import Cluster, has_ended
from tests.end_to_end.nodes import private_environment
from tests.end_to_end.test_deploy import Head
from tests.support import PROMPT, TINY

pytestmark = [pytest.mark.ray, pytest.mark.long]


@contextlib.contextmanager
def serving(folder, how):
    learn = str(folder / "learned")
    if how == "serve deploy":
        config = serve_config(Settings(model=TINY, learn=learn, cpu_threads=1), "127.0.0.1", 0)
        with private_environment() as variables, Head(folder, variables).serving(config) as cluster:
            yield cluster
    else:
        options = [TINY, "--learn", learn, "--cpu-threads", "1", *how.split()]
        with Cluster.serve(folder / "log", *options) as cluster:
            yield cluster


def complete(cluster, number, mode="auto", **fields):
    """Replies to these prompts have much in common, and repeat little within themselves."""
    body = {"prompt": [number % 200, number // 200, *PROMPT * 3], "max_tokens": 100}
    body |= {"temperature": 2, "seed": 1, "ignore_eos": True, "return_token_ids": True}
    body["speculation"] = {"mode": mode, "budget": 3}
    response = cluster.http.post("/v1/completions", json=body | fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]["token_ids"], response.json()["speculation"]["rounds"]


def trainers(cluster):
    return [p for p in cluster.processes() if "paceline.loading.learner" in p.cmdline()]


@pytest.mark.parametrize("how", ["--targets 2", "--placement colocated", "serve deploy"])
def test_a_drafter_is_learned_swapped_in_under_requests_and_kept(tmp_path, how):
    def probe(cluster):
        tokens, rounds = complete(cluster, 999, "tree", cache_salt="private")
        assert tokens == plain
        return rounds

    with serving(tmp_path, how) as cluster:
        plain, _ = complete(cluster, 999, "off", cache_salt="private")
        before = probe(cluster)
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda number: complete(cluster, number), range(100)))
        eventually((tmp_path / "learned" / "drafter.gguf").exists, seconds=400)
        eventually(lambda: probe(cluster) < before / 1.15)
        eventually(lambda: cluster.total("learning_promotions_total"))
        assert cluster.replicas()["targets"][0]["learning"]["replies"] == 100

        running = trainers(cluster)
        assert len(running) == cluster.sizes()["targets"]
        assert {os.sched_getscheduler(each.pid) for each in running} == {os.SCHED_IDLE}
        assert {os.getsid(each.pid) for each in running} == {os.getsid(running[0].ppid())}
        running[0].parent().send_signal(signal.SIGKILL)
        eventually(lambda: has_ended(running[0]))

    with serving(tmp_path, how) as cluster:
        eventually(lambda: probe(cluster) < before / 1.15)

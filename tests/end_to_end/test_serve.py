"""`paceline serve` and `serve run` on real Ray. The tests of `serve` share a cluster, in order."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import httpx2
import openai
import psutil
import pytest

from paceline.deployments.loopback import private_ray_environment
from tests.cluster.fan_out import FAN_OUTS, check_fan_outs
from tests.cluster.harness import eventually
from tests.end_to_end.cluster import Cluster, free_port, has_ended
from tests.end_to_end.probing import check_probes_skip_the_ingress
from tests.support import DSPARK, GREEDY, PROMPT, SMOL, TINY

pytestmark = [pytest.mark.ray, pytest.mark.download]

STORY = [{"role": "user", "content": "Write a long story about a clockmaker."}]
ENDLESS = {
    "messages": STORY,
    "max_tokens": 8000,
    "ignore_eos": True,
    "speculation": {"mode": "tree", "budget": 3},
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    options = ["--max-num-seqs", "2", "--max-queued-requests", "0"]
    log = tmp_path_factory.mktemp("serve") / "log"
    with Cluster.serve(log, SMOL, *options, process_group=0) as cluster:
        yield cluster


def chat(cluster, mode, max_tokens, once_begun=lambda: None):
    """Stream a story with the real client. Returns its text and its account of speculation."""
    with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="unused", max_retries=0) as client:
        stream = client.chat.completions.create(
            model=SMOL,
            messages=STORY,
            temperature=0,
            max_tokens=max_tokens,
            stream=True,
            extra_body={"speculation": {"mode": mode, "budget": 7}, "ignore_eos": True},
        )
        chunks = [next(stream) for _ in range(4)]  # The first token comes before any draft.
        once_begun()
        chunks += stream
    assert chunks[-1].choices[0].finish_reason == "length"
    return "".join(chunk.choices[0].delta.content for chunk in chunks), chunks[-1].speculation


@pytest.fixture(scope="module")
def plain(cluster):
    return chat(cluster, "off", 200)[0]


def test_drafts_come_from_another_process(cluster, plain):
    (target,), (drafter,) = cluster.replicas()["targets"], cluster.replicas()["drafters"]
    assert {target["pid"], drafter["pid"]} < {process.pid for process in cluster.processes()}
    assert target["rank_pids"] == [target["pid"]] != [drafter["pid"]]
    assert chat(cluster, "auto", 200)[0] == plain
    for mode in ("chain", "tree"):
        text, summary = chat(cluster, mode, 200)
        assert text == plain
        assert summary["accepted"] > 20
        assert summary["rounds_by_mode"][mode] == summary["rounds"]


def test_every_listener_is_on_loopback(cluster):
    cluster.check_listeners()


def test_a_full_server_refuses_and_clients_that_hang_up_free_both_sides(cluster):
    eventually(lambda: cluster.requests_held() == [0, 0])
    post = ("POST", "/v1/chat/completions")
    streamed = {"json": ENDLESS | {"stream": True}}
    with cluster.http.stream(*post, **streamed), cluster.http.stream(*post, **streamed):
        eventually(lambda: cluster.requests_held() == [2, 2])
        refused = cluster.http.request(*post, **streamed)
        assert (refused.status_code, refused.json()["error"]["code"]) == (429, "queue_full")
    eventually(lambda: cluster.requests_held() == [0, 0], seconds=20)
    with pytest.raises(httpx2.ReadTimeout):
        cluster.http.request(*post, json=ENDLESS, timeout=3)
    eventually(lambda: cluster.requests_held() == [0, 0], seconds=20)


def test_a_dead_drafter_costs_only_speed_until_it_is_replaced(cluster, plain):
    (drafter,) = cluster.replicas()["drafters"]
    text, summary = chat(cluster, "tree", 200, lambda: os.kill(drafter["pid"], signal.SIGKILL))
    assert text == plain
    assert summary["rounds_by_mode"]["tree"] > 0 < summary["rounds_by_mode"]["off"]
    assert cluster.http.get("/health").status_code == 200
    assert chat(cluster, "auto", 200)[0] == plain
    eventually(lambda: chat(cluster, "tree", 40)[1]["accepted"], seconds=120)
    eventually(
        lambda: [each["pid"] != drafter["pid"] for each in cluster.replicas()["drafters"]] == [True]
    )


def test_a_stream_waits_for_its_dead_target_s_replacement(cluster, plain):
    """It also leaves a lease behind, which must not hold up the drain in the next test."""
    (target,) = cluster.replicas()["targets"]
    assert chat(cluster, "tree", 200, lambda: os.kill(target["pid"], signal.SIGKILL))[0] == plain
    eventually(lambda: chat(cluster, "tree", 40)[1]["accepted"], seconds=120)
    eventually(lambda: cluster.requests_held() == [0, 0])


def test_probes_are_answered_while_the_ingress_is_frozen(cluster):
    check_probes_skip_the_ingress(cluster)


def test_sigterm_finishes_the_stream_and_leaves_no_process(cluster, plain):
    """To the whole process group, as `timeout` and many supervisors send it."""
    processes = cluster.processes()
    terminate = partial(os.killpg, cluster.process.pid, signal.SIGTERM)
    assert chat(cluster, "tree", 200, terminate)[0] == plain
    assert cluster.process.wait(timeout=60) == 0
    eventually(lambda: all(map(has_ended, processes)))


@pytest.mark.parametrize("victim", ["launcher", pytest.param("ray", marks=pytest.mark.long)])
def test_a_killed_launcher_or_ray_leaves_no_process_and_no_files(victim):
    script = """from paceline.deployments import launch
with launch._private_environment(), launch._private_ray():
    print(launch.os.environ["RAY_TMPDIR"], flush=True)
    input()"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with psutil.Popen([sys.executable, "-c", script], **pipes) as launcher:
        folder = Path(launcher.stdout.readline().strip())
        processes = launcher.children(recursive=True)
        assert len(processes) > 3
        assert folder.exists()
        (control,) = (each for each in processes if each.name() == "gcs_server")
        (launcher if victim == "launcher" else control).kill()
        assert launcher.wait(timeout=30)
    eventually(lambda: not folder.exists())
    eventually(lambda: all(map(has_ended, processes)))


def test_serve_run_with_colocated_engines(tmp_path):
    port = free_port()
    config = {
        "http_options": {"host": "127.0.0.1", "port": port},
        "applications": [
            {
                "import_path": "paceline.app:build",
                "args": {
                    "model": TINY,
                    "drafter": DSPARK,
                    "dtype": "float32",
                    "placement": "colocated",
                },
            }
        ],
    }
    (tmp_path / "serve.yaml").write_text(json.dumps(config))
    command = [Path(sys.executable).with_name("serve"), "run", tmp_path / "serve.yaml"]
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        environment = os.environ | private_ray_environment(Path(home)) | {"RAY_ADDRESS": "local"}
        with Cluster(tmp_path / "log", command, port, environment) as cluster:
            body = {"prompt": PROMPT, "temperature": 0, "return_token_ids": True}
            reply = cluster.http.post(
                "/v1/completions", json=body | {"speculation": {"mode": "tree", "budget": 7}}
            ).json()
            assert reply["choices"][0]["token_ids"] == GREEDY[:16]
            assert reply["speculation"]["accepted"] > 0
            assert cluster.replicas()["drafters"] == []
            check_fan_outs(cluster, FAN_OUTS["stops"], repeats=3)  # On Serve's default transport.
            cluster.check_listeners()


def test_a_replica_that_refuses_to_start_ends_the_command():
    options = ["--drafter", "none", "--kv-cache-memory-bytes", "1", "--port", str(free_port())]
    command = [sys.executable, "-m", "paceline", "serve", TINY, *options]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert ended.returncode == 1
    assert ended.stderr.splitlines()[-1].startswith("paceline: one request of 512 tokens needs")


@pytest.mark.long
def test_two_ranks_serve_and_a_dead_one_fails_its_replica(tmp_path):
    options = ["--drafter", DSPARK, "--dtype", "float32", "--placement", "colocated"]
    body = {"prompt": PROMPT, "temperature": 0, "return_token_ids": True}
    body |= {"speculation": {"mode": "tree", "budget": 7}, "ignore_eos": True}
    with Cluster.serve(tmp_path / "log", TINY, *options, "--tensor-parallel-size", "2") as cluster:
        reply = cluster.http.post("/v1/completions", json=body | {"max_tokens": 64}).json()
        assert reply["choices"][0]["token_ids"] == GREEDY
        assert reply["speculation"]["accepted"] > 0
        cluster.check_listeners()
        (target,) = cluster.replicas()["targets"]
        leader, follower = map(psutil.Process, target["rank_pids"])
        follower.kill()
        reply = cluster.http.post("/v1/completions", json=body).json()
        assert reply["choices"][0]["token_ids"] == GREEDY[:16]
        leader.wait(timeout=60)

"""The files in deploy/monitoring, in a real Prometheus that scrapes a cluster, all on loopback."""

import contextlib
import re
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import yaml

from tests.cluster.harness import eventually
from tests.end_to_end.cluster import Cluster, free_port
from tests.support import ROOT, SMOL, program
from tools import draw_dashboard
from tools.draw_dashboard import ask, lines, panels

pytestmark = [pytest.mark.long, pytest.mark.ray, pytest.mark.download]

MONITORING = ROOT / "deploy" / "monitoring"
ALERTS = (MONITORING / "alerts.yaml").read_text()
WINDOW = "10s"
KEYS = [{"name": name, "key": f"{name}-" * 8} for name in ("prometheus", "search", "support")]
KEYS[-1]["max_concurrent"] = 1


@contextlib.contextmanager
def prometheus(folder, cluster):
    """Only time is changed: it scrapes each second, and its rules look back over WINDOW."""
    config = yaml.safe_load((MONITORING / "prometheus.yaml").read_text())
    (job,) = config["scrape_configs"]
    job["static_configs"] = [{"targets": [cluster.url.removeprefix("http://")]}]
    job |= {"scrape_interval": "1s", "authorization": {"credentials": KEYS[0]["key"]}}
    config["global"] = {"evaluation_interval": "1s"}
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    (folder / "alerts.yaml").write_text(re.sub(r"\[\d+m\]", f"[{WINDOW}]", ALERTS))
    address = f"127.0.0.1:{free_port()}"
    options = "--config.file=prometheus.yml --storage.tsdb.path=data --log.level=warn"
    command = [program("prometheus"), *options.split(), f"--web.listen-address={address}"]

    def scrapes():
        with contextlib.suppress(OSError):
            return ask(f"http://{address}", "query", query="paceline_replicas")["result"]

    with subprocess.Popen(command, cwd=folder, env={}) as process:
        try:
            eventually(scrapes)
            yield f"http://{address}"
        finally:
            process.kill()


@contextlib.contextmanager
def load(cluster, clients, key=KEYS[1], times=1, **fields):
    done, deadline = threading.Event(), time.monotonic() + 600
    messages = [{"role": "user", "content": "Tell me a story. " * times}]
    chat = {"messages": messages, "temperature": 0, "max_tokens": 16}

    def client(salt):
        while not done.wait(0.2) and time.monotonic() < deadline:
            body, headers = chat | {"cache_salt": salt} | fields, {"x-api-key": key["key"]}
            cluster.http.post("/v1/chat/completions", json=body, headers=headers)

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client, str(each)) for each in range(clients)]
        try:
            yield
        finally:
            done.set()
    for each in running:
        each.result()


@pytest.fixture
def watched(tmp_path):
    program("prometheus")
    (tmp_path / "keys.yaml").write_text(yaml.safe_dump(KEYS))
    small = "--max-model-len 160 --kv-cache-memory-bytes 10M --max-num-seqs 4 --cpu-threads 1"
    options = [*small.split(), "--max-queued-requests", "2", "--api-keys", tmp_path / "keys.yaml"]
    with Cluster.serve(tmp_path / "log", SMOL, *options) as cluster:
        cluster.http.headers["x-api-key"] = KEYS[0]["key"]
        with prometheus(tmp_path, cluster) as url:
            yield cluster, url


def test_every_panel_has_data_and_every_alert_notices_its_fault(watched, tmp_path):
    cluster, url = watched
    noticed, began = set(), time.monotonic()

    def active():
        return {each["labels"]["alertname"] for each in ask(url, "alerts")["alerts"]}

    def expect(*names):
        for name in (f"Paceline{each}" for each in names):
            query = f'last_over_time(ALERTS{{alertname="{name}"}}[30s])'
            with contextlib.suppress(AssertionError):  # The last line names all that are missed.
                eventually(lambda query=query: ask(url, "query", query=query)["result"], seconds=60)
                noticed.add(name)

    def replica(pool):
        return psutil.Process(eventually(lambda: cluster.replicas()[pool])[0]["pid"])

    def stall(process, seconds):
        process.suspend()
        time.sleep(seconds)
        process.resume()

    def empty_panels():
        time.sleep(1)
        queries = [(panel["title"], each) for panel in panels() for each in panel["targets"]]
        return [title for title, each in queries if not lines(url, each, 60, WINDOW)]

    assert active() == set()
    with load(cluster, 2, KEYS[2], speculation={"mode": "tree", "budget": 3}):
        with contextlib.suppress(AssertionError):
            eventually(lambda: not empty_panels())
        assert empty_panels() == []

    rare = dict.fromkeys(range(40_000, 41_000), 100)
    nonsense = {"logit_bias": rare, "repetition_penalty": 2}  # Lookup would foresee a repeat.
    with load(cluster, 1, speculation={"mode": "chain", "budget": 1}, **nonsense):
        expect("AcceptanceCollapsed")
    with load(cluster, 8, times=14, max_tokens=48, ignore_eos=True):
        expect("RequestsFail", "CacheIsFull")
    with load(cluster, 1, max_tokens=100, ignore_eos=True):
        eventually(lambda: any(cluster.requests_held()[1:]))
        stall(replica("drafters"), 4)
        expect("DraftsAreLate")
    target, body = replica("targets"), {"prompt": "Once", "max_tokens": 150, "ignore_eos": True}
    with cluster.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply:
        events = (line for line in reply.iter_lines() if line.startswith("data:"))
        next(events)
        target.kill()
        with load(cluster, 1):
            expect("TargetsAreLost", "HasNoTarget")
            assert list(events)[-1] == "data: [DONE]"
            expect("FirstTokenIsSlow")
    with load(cluster, 2, KEYS[2], speculation={"mode": "tree", "budget": 7}):
        (tmp_path / "keys.yaml").write_text("- name: [")
        expect("KeysAreStale")
        time.sleep(20)  # The manual's picture ends in ordinary traffic.
        minutes = (time.monotonic() - began) / 60
        draw_dashboard.main(url, tmp_path / "dashboard.png", minutes, WINDOW)
    replica("routers").kill()
    expect("HasNoRouter")
    cluster.process.terminate()
    expect("Down")
    assert noticed == set(re.findall(r"alert: (\w+)", ALERTS))

"""Streams on real Ray while its processes and nodes are killed and frozen."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import httpx2
import psutil
import pytest
import yaml

from paceline.config import Settings
from paceline.deployments.serve_config import serve_config
from tests.cluster.fan_out import FAN_OUTS, check_fan_outs, choices
from tests.cluster.harness import eventually
from tests.end_to_end.cluster import Cluster
from tests.end_to_end.nodes import Nodes, private_environment, processes_in
from tests.end_to_end.traffic import Traffic
from tests.support import DSPARK, PROMPT, SMOL, TINY

pytestmark = pytest.mark.ray


def tiny_prompt(number):
    return [*PROMPT, number % 200, number // 200]


def replicas(cluster):
    """Waits for an ingress to answer."""

    def answer():
        with contextlib.suppress(httpx2.HTTPError):
            return cluster.http.get("/v1/cluster").raise_for_status().json()

    return eventually(answer, seconds=300)


def whole(cluster, *lost, ingresses=1):
    """Waits for two targets and two drafters, and for the lost replicas or nodes to be gone."""

    def restored():
        pools = replicas(cluster)
        listed = [each for pool in pools.values() for each in pool]
        return (
            len(pools["targets"]) == len(pools["drafters"]) == 2
            and len(pools["ingresses"]) == ingresses
            and pools["routers"]
            and not any(each["pid"] in lost or each["node"] in lost for each in listed)
        )

    eventually(restored, seconds=300)


def strike(cluster, how, pool):
    """Returns the pid that is lost, if one is."""

    def busiest():
        chosen = max(replicas(cluster)[pool], key=lambda each: each["requests"])
        return (chosen["requests"] or pool == "routers") and chosen

    if pool == "proxy":
        (process,) = (each for each in cluster.processes() if "ProxyActor" in title(each))
    else:
        process = psutil.Process(eventually(busiest)["pid"])
    if how == "kill":
        process.kill()
    else:
        process.suspend()
    if how == "stall":
        time.sleep(12)
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()
    return None if how == "stall" else process.pid


def harm(cluster, how, pool):
    whole(cluster, strike(cluster, how, pool))


def title(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return " ".join(process.cmdline())
    return ""


def test_streams_outlive_replicas_the_router_and_a_node(tmp_path):
    labels = {f"{pool}_nodes": f"pool={pool}" for pool in ("target", "drafter", "ingress")}
    settings = Settings(model=TINY, drafter=DSPARK, targets=2, drafters=2, cpu_threads=1, **labels)
    config = serve_config(settings, "127.0.0.1", 8000) | {"proxy_location": "HeadOnly"}
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    with private_environment() as environment:
        nodes = Nodes(environment, labels={"pool": "ingress"})
        targets, drafters = (nodes.add(labels={"pool": pool}) for pool in ("target", "drafter"))
        options = ["--config", tmp_path / "serve.yaml", "--address", nodes.address]
        with Cluster.serve(tmp_path / "log", *options, environment=environment) as cluster:
            whole(cluster)
            placed = {pool: {r["node"] for r in its} for pool, its in cluster.replicas().items()}
            assert (placed["targets"], placed["drafters"]) == ({targets}, {drafters})
            cluster.check_listeners(processes_in(environment["HOME"]))
            traffic = Traffic(cluster, tiny_prompt, max_tokens=400, resumes=True)
            with traffic.flowing(at_once=3):
                for fault in ("stall targets", "kill drafters", "kill routers"):
                    harm(cluster, *fault.split())
                nodes.add(labels={"pool": "target"})
                nodes.remove(targets)
                whole(cluster, targets)
                assert not traffic.resumed
                harm(cluster, "kill", "ingresses")
            assert traffic.resumed
            print(f"{len(traffic.texts)} streams; longest pause {traffic.longest_pause:.1f} s")
            traffic.check_against_an_undisturbed_run()


@pytest.mark.long
@pytest.mark.download
def test_two_hundred_streams_through_twelve_faults(tmp_path):
    pools = ("targets", "drafters", "routers")
    faults = [(how, pool) for how in ("kill", "freeze", "stall", "kill") for pool in pools]
    options = ["--targets", "2", "--drafters", "2", "--cpu-threads", "1"]
    with Cluster.serve(tmp_path / "log", SMOL, *options) as cluster:
        traffic = Traffic(cluster, "Chapter {}. The clockmaker".format, max_tokens=96)
        with traffic.flowing(at_once=6, at_least=200):
            for fault in faults:
                harm(cluster, *fault)
                print(f"{fault}: {len(traffic.texts)} streams, {traffic.longest_pause:.1f} s")
        print(f"{len(traffic.texts)} streams; longest pause {traffic.longest_pause:.1f} s")
        traffic.check_against_an_undisturbed_run()


@pytest.mark.long
def test_a_thousand_streams_through_mixed_faults(tmp_path):
    settings = Settings(model=TINY, drafter=DSPARK, targets=2, drafters=2, cpu_threads=1)
    config = serve_config(settings, "127.0.0.1", 8000)
    for deployment in config["applications"][0]["deployments"]:
        deployment["num_replicas"] = 2
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    waves = [  # Within one, a fault does not wait for the last to be repaired.
        ["kill targets", "kill drafters", "kill ingresses"],
        ["stall drafters", "freeze targets", "kill routers", "kill proxy"],
    ]
    with Cluster.serve(tmp_path / "log", "--config", tmp_path / "serve.yaml") as cluster:
        whole(cluster, ingresses=2)
        traffic = Traffic(cluster, tiny_prompt, max_tokens=24, resumes=True)
        with traffic.flowing(at_once=16, at_least=1000):
            for wave in waves:
                lost, resumed = [], len(traffic.resumed)
                for fault in wave:
                    enough = len(traffic.texts) + 50
                    eventually(lambda enough=enough: len(traffic.texts) > enough, seconds=300)
                    assert len(traffic.resumed) == resumed, "only the last may break a connection"
                    print(f"{fault} after {len(traffic.texts)} streams")
                    lost.append(strike(cluster, *fault.split()))
                whole(cluster, *lost, ingresses=2)
                assert len(traffic.resumed) > resumed
        print(f"{len(traffic.texts)} streams, of which {len(traffic.resumed)} were resumed")
        assert len(traffic.texts) >= 1000
        assert "lost its target" in cluster.log.read_text()
        traffic.check_against_an_undisturbed_run()
        eventually(lambda: not any(cluster.requests_held()))


@pytest.mark.long
def test_one_request_s_completions_are_routed_and_resumed_together(tmp_path):
    options = ["--drafter", DSPARK, "--targets", "2", "--drafters", "2", "--cpu-threads", "1"]
    body = {"prompt": ["a", "b"], "n": 8, "seed": 1, "max_tokens": 500, "ignore_eos": True}
    body |= {"speculation": {"mode": "tree", "budget": 7}}
    with Cluster.serve(tmp_path / "log", TINY, *options) as cluster, ThreadPoolExecutor() as pool:
        check_fan_outs(cluster, FAN_OUTS["list and n"], repeats=12)
        assert cluster.total("failovers_total") == 0
        eventually(lambda: not any(cluster.requests_held()))
        disturbed = pool.submit(choices, cluster, body)
        eventually(lambda: sum(each["requests"] for each in cluster.replicas()["targets"]) > 4)
        harm(cluster, "kill", "targets")
        assert disturbed.result() == choices(cluster, body | {"speculation": {"mode": "off"}})
        assert cluster.total("failovers_total") > 1
        eventually(lambda: not any(cluster.requests_held()))


@pytest.mark.long
def test_each_pool_grows_and_shrinks(tmp_path):
    options = ["--max-targets", "2", "--max-drafters", "2", "--max-ingresses", "2"]
    options += [
        "--max-num-seqs",
        "4",
        "--streams-per-ingress",
        "4",
        "--drafter-utilization",
        "0.05",
    ]
    options += ["--upscale-delay-s", "1", "--downscale-delay-s", "5", "--cpu-threads", "1"]
    with Cluster.serve(tmp_path / "log", TINY, "--drafter", DSPARK, *options) as cluster:
        traffic = Traffic(cluster, tiny_prompt, max_tokens=400)
        with traffic.flowing(at_once=6):
            grown = {"targets": 2, "drafters": 2, "ingresses": 2, "routers": 1}
            eventually(lambda: cluster.sizes() == grown, seconds=300)
        with traffic.flowing(at_once=1):  # Targets and the ingress shrink under a running stream.
            shrunk = {"targets": 1, "ingresses": 1}
            eventually(lambda: shrunk.items() <= cluster.sizes().items(), seconds=120)
        eventually(lambda: set(cluster.sizes().values()) == {1}, seconds=120)
        print(f"{len(traffic.texts)} streams; longest pause {traffic.longest_pause:.1f} s")
        assert "lost its target" not in cluster.log.read_text()
        traffic.check_against_an_undisturbed_run()

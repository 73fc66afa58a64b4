"""The files in deploy/, on a Ray that `ray start` made."""

import contextlib
import subprocess
from pathlib import Path

import pytest
import yaml

from tests.cluster.harness import eventually
from tests.end_to_end.cluster import Cluster, free_port
from tests.end_to_end.nodes import Nodes, private_environment, processes_in
from tests.end_to_end.traffic import Traffic
from tests.support import DSPARK, PROMPT, ROOT, TINY

pytestmark = [pytest.mark.ray, pytest.mark.download]

DEPLOY = ROOT / "deploy"


def shrunk(config):
    """The same layout, with a model that a CPU can stand in for."""
    arguments = config["applications"][0]["args"]
    arguments |= {"model": TINY, "drafter": DSPARK, "max_model_len": 512, "cpu_threads": 1}
    return config


class Head:
    def __init__(self, folder, environment):
        self.folder, self.port, self.gcs, self.dashboard = folder, *(free_port() for _ in range(3))
        self.environment = environment

    @contextlib.contextmanager
    def serving(self, config, *options):
        command = f"""ray start --head --block --node-ip-address 127.0.0.1 --port {self.gcs}
            --dashboard-host 127.0.0.1 --dashboard-port {self.dashboard} --disable-usage-stats
            --dashboard-agent-listen-port 0 --min-worker-port 0 --max-worker-port 0
            --object-store-memory 100000000""".split()
        cluster = Cluster(self.folder / "log", [*command, *options], self.port, self.environment)
        eventually(lambda: cluster.process.poll() or "runtime started" in cluster.log.read_text())
        self.deploy(config)
        with cluster:
            yield cluster

    def deploy(self, config):
        config["http_options"] = {"host": "127.0.0.1", "port": self.port}
        (self.folder / "serve.yaml").write_text(yaml.safe_dump(config))
        self.run("serve deploy", self.folder / "serve.yaml")

    def run(self, command, *more):
        address = ["--address", f"http://127.0.0.1:{self.dashboard}"]
        return subprocess.check_output([*command.split(), *more, *address], env=self.environment)


def test_serve_deploy_and_again_with_more_replicas_under_a_stream(tmp_path):
    config = yaml.safe_load((DEPLOY / "cpu.yaml").read_text())
    with private_environment() as environment:
        head = Head(tmp_path, environment | {"PACELINE_API_KEY": "sesame"})
        with head.serving(config) as cluster:
            assert cluster.http.get("/metrics").status_code == 401
            cluster.http.headers["Authorization"] = "Bearer sesame"
            chat = {"messages": [{"role": "user", "content": "The capital of France?"}]}
            reply = cluster.http.post("/v1/chat/completions", json=chat | {"temperature": 0}).json()
            assert "Paris" in reply["choices"][0]["message"]["content"]
            cluster.check_listeners(processes_in(environment["HOME"]))

            (before,) = cluster.replicas()["targets"]
            config["applications"][0]["deployments"][0]["num_replicas"] = 2
            traffic = Traffic(cluster, lambda _: "Once upon a time", max_tokens=400)
            with traffic.flowing(at_once=1):
                head.deploy(config)
                eventually(lambda: cluster.sizes()["targets"] == 2, seconds=180)
            assert before["pid"] in [each["pid"] for each in cluster.replicas()["targets"]]
            metrics = cluster.http.get("/metrics").text
            assert 'paceline_replicas{role="target"} 2.0' in metrics
            assert "paceline_drafter_busy_seconds_total" in metrics
            assert cluster.http.get("/").text.startswith("<!doctype html>")

            logs = Path(environment["HOME"]).glob("ray/session_latest/logs/**/*.*")
            logged = "".join(path.read_text(errors="replace") for path in logs)
            assert f"Request {reply['id'].removeprefix('chatcmpl-')} ended=stop" in logged
            assert [
                word for word in ("France", "sesame", "lost its target") if word in logged
            ] == []


def card(kind, count):
    labels = {"ray.io/accelerator-type": kind}
    return {"num_gpus": count, "num_cpus": 8, "labels": labels}


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "machines", "targets", "drafters"),
    [
        ("one-gpu", [card("L4", 1)], [(0, 1)], []),
        ("shared-drafter", [card("H100", 4)], [(0, 1), (0, 1)], [0]),
        ("tensor-parallel", [card("L4", 4), card("H100", 2)], [(1, 2)], [0]),
    ],
)
def test_gpu_configs_are_placed_as_intended(tmp_path, name, machines, targets, drafters):
    """The cards are only declared. Each target is given as its machine and its ranks."""
    config = shrunk(yaml.safe_load((DEPLOY / f"{name}.yaml").read_text()))
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config | {"proxy_location": "HeadOnly"}))
    with private_environment() as environment:
        nodes = Nodes(environment)
        ids = [nodes.add(**machine) for machine in machines]
        options = ["--config", tmp_path / "serve.yaml", "--address", nodes.address]
        with Cluster.serve(tmp_path / "log", *options, environment=environment) as cluster:
            eventually(lambda: cluster.sizes()["targets"] == len(targets))
            pools = cluster.replicas()
            assert [
                (ids.index(t["node"]), len(t["rank_pids"])) for t in pools["targets"]
            ] == targets
            assert [ids.index(each["node"]) for each in pools["drafters"]] == drafters
            engines = pools["targets"] + pools["drafters"]
            cards = {(each["node"], gpu) for each in engines for gpu in each["gpus"]}
            assert len(cards) == sum(ranks for _, ranks in targets) + len(drafters)
            for own in (each["gpus"] for each in pools["targets"] if len(each["gpus"]) > 1):
                for rank, gpu in enumerate(own):
                    said = f"Rank {rank} sees the cards {','.join(own)}, and uses {gpu}"
                    assert said in cluster.log.read_text()
            assert Traffic(cluster, lambda _: PROMPT, 8).stream(0, {"mode": "tree", "budget": 3})


@pytest.mark.long
def test_ray_s_autoscaler_follows_the_load(tmp_path):
    """The Serve config of the Kubernetes base, with its delays shortened, on fake nodes."""
    service = next(yaml.safe_load_all((DEPLOY / "kuberay/base/paceline.yaml").read_text()))
    config = shrunk(yaml.safe_load(service["spec"]["serveConfigV2"]))
    config["applications"][0]["args"]["max_num_seqs"] = 4
    for pool in config["applications"][0]["deployments"]:
        most = 2 if pool["name"] == "Target" else 1
        pool["autoscaling_config"] |= {
            "min_replicas": 1,
            "max_replicas": most,
            "downscale_delay_s": 5,
        }
    with private_environment() as environment:
        head = Head(tmp_path, environment | FAKE_NODES)
        (tmp_path / "nodes.yaml").write_text(yaml.safe_dump(fake_cloud(head.gcs)))
        options = ["--autoscaling-config", tmp_path / "nodes.yaml", "--labels", "pool=ingress"]
        with head.serving(config | {"proxy_location": "HeadOnly"}, *options) as cluster:

            def machines():
                processes = processes_in(environment["HOME"])
                return sum(each.is_running() and each.name() == "raylet" for each in processes)

            assert machines() == 3
            with Traffic(cluster, lambda number: [*PROMPT, number % 200], 400).flowing(at_once=6):
                eventually(lambda: cluster.sizes()["targets"] == 2, seconds=180)
                assert machines() == 4
                cluster.check_listeners(processes_in(environment["HOME"]))
            eventually(lambda: machines() == 3, seconds=180)
            assert cluster.http.post("/v1/completions", json={"prompt": PROMPT}).status_code == 200


_FAKE_HEAD = "f" * 51 + "00000"
FAKE_NODES = {
    "RAY_FAKE_CLUSTER": "1",
    "RAY_enable_autoscaler_v2": "1",
    "RAY_CLOUD_INSTANCE_ID": _FAKE_HEAD,
    "RAY_OVERRIDE_NODE_ID_FOR_TESTING": _FAKE_HEAD,
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
}


def fake_cloud(gcs_port):
    import ray

    defaults = Path(ray.__file__).parent / "autoscaler/_private/readonly/defaults.yaml"
    cloud = yaml.safe_load(defaults.read_text()) | {"max_workers": 4, "idle_timeout_minutes": 0.2}
    cloud["provider"] |= {
        "type": "external",
        "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
        "gcs_address": f"127.0.0.1:{gcs_port}",
        "head_node_id": _FAKE_HEAD,
        "launch_multiple": True,
    }
    for pool in ("targets", "drafters"):
        machine = {"resources": {"CPU": 2, "GPU": 1}, "labels": {"pool": pool}, "node_config": {}}
        cloud["available_node_types"][pool] = machine | {"min_workers": 0, "max_workers": 2}
    return cloud

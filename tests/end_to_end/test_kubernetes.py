"""The KubeRay manifests, against a real API server on loopback. No operator runs."""

import gzip
import json
import re
import subprocess

import pytest
import yaml

from paceline.deployments.config_file import parse_config
from tests.cluster.harness import eventually
from tests.end_to_end.cluster import free_port
from tests.support import ROOT, program

KUBERAY = ROOT / "deploy" / "kuberay"
CRD = ROOT.parent / "shared" / "kuberay" / "ray.io_rayservices.yaml.gz"
FOLDERS = ["base", *(f"overlays/{path.name}" for path in sorted(KUBERAY.glob("overlays/*")))]


def manifest(folder):
    if folder == "base":
        return (KUBERAY / "base" / "paceline.yaml").read_bytes()
    return subprocess.check_output([program("kubectl"), "kustomize", KUBERAY / folder])


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    if not CRD.exists():
        pytest.skip("KubeRay's CRD is not in ../shared/kuberay")
    programs = {name: program(name) for name in ("etcd", "kube-apiserver", "kubectl", "openssl")}
    folder, port = tmp_path_factory.mktemp("kube"), free_port()
    client, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    subprocess.run([programs["openssl"], "genrsa", "-out", folder / "key"], check=True)
    (folder / "tokens").write_text("test,test,1,system:masters\n")
    commands = {
        "etcd": f"""--listen-client-urls {client} --advertise-client-urls {client}
            --listen-peer-urls {peer} --initial-advertise-peer-urls {peer}
            --initial-cluster default={peer}""",
        "kube-apiserver": f"""--etcd-servers {client} --bind-address 127.0.0.1 --secure-port {port}
            --advertise-address 127.0.0.1 --endpoint-reconciler-type none --cert-dir .
            --service-account-key-file key --service-account-signing-key-file key
            --service-account-issuer test --token-auth-file tokens
            --service-cluster-ip-range 10.0.0.0/24""",
    }
    with (folder / "log").open("w") as log:
        servers = [
            subprocess.Popen([programs[name], *options.split()], cwd=folder, stderr=log)
            for name, options in commands.items()
        ]

    def run(arguments, given=None):
        options = f"-s https://127.0.0.1:{port} --token test --insecure-skip-tls-verify {arguments}"
        command = [programs["kubectl"], *options.split()]
        return subprocess.run(command, input=given, capture_output=True, env={"HOME": str(folder)})

    try:
        eventually(lambda: run("get namespace default").returncode == 0)
        run("apply --server-side -f -", gzip.decompress(CRD.read_bytes())).check_returncode()
        eventually(lambda: run("get rayservices").returncode == 0)
        yield run
    finally:
        for server in servers:
            server.kill()
            server.wait()


@pytest.mark.parametrize("folder", FOLDERS)
def test_a_strict_dry_run(kubectl, folder):
    dry_run, text = "create --dry-run=server --validate=strict -f -", manifest(folder)
    passed = kubectl(dry_run, text)
    assert (passed.returncode, passed.stderr) == (0, b"")
    assert b"unknown field" in kubectl(dry_run, text.replace(b"minReplicas", b"minReplica")).stderr


def pods(service):
    """One from each group's template, with the label that the operator would add."""
    cluster = service["spec"]["rayClusterConfig"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        name, template = group.get("groupName", "headgroup"), group["template"]
        metadata = {"name": name, "labels": template["metadata"]["labels"] | {"ray.io/group": name}}
        yield {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


@pytest.mark.long
@pytest.mark.parametrize("folder", FOLDERS)
def test_the_manual_s_commands_and_the_pods_that_they_ask_for(kubectl, folder):
    """The CRD checks a template's shape. Only a Pod has its mounts, ports and limits checked."""
    space = folder.rpartition("/")[2]

    def run(arguments, given=None):
        done = kubectl(f"--namespace {space} {arguments}", given and json.dumps(given).encode())
        assert (done.returncode, done.stderr) == (0, b"")
        return done.stdout

    def stored(kinds):
        return json.loads(run(f"get {kinds} --output json"))["items"]

    run(f"create namespace {space}")
    run(f"label namespace {space} pod-security.kubernetes.io/enforce=restricted")
    run("create serviceaccount default")
    run(re.search("kubectl (create secret .*)", (ROOT / "docs" / "deploying.md").read_text())[1])
    run(f"apply -f {KUBERAY}/base/paceline.yaml")
    run(f"apply -k {KUBERAY / folder}")  # As a change, which some fields forbid.

    (service,), (redis,), (secret,) = map(stored, ("rayservices", "deployments", "secrets"))
    template = redis["spec"]["template"] | {"apiVersion": "v1", "kind": "Pod"}
    template["metadata"]["name"] = "redis"
    run("create -f -", {"apiVersion": "v1", "kind": "List", "items": [*pods(service), template]})
    variables = [each for pod in stored("pods") for each in pod["spec"]["containers"][0]["env"]]
    keys = [each["valueFrom"]["secretKeyRef"] for each in variables if "valueFrom" in each]
    assert {key["key"] for key in keys if not key.get("optional")} == secret["data"].keys()
    for each in stored("poddisruptionbudgets,networkpolicies,services"):
        selector = each["spec"].get("selector") or each["spec"]["podSelector"]
        labels = ",".join(map("=".join, selector.get("matchLabels", selector).items()))
        assert stored(f"pods --selector {labels}"), each["metadata"]["name"]


@pytest.mark.parametrize("folder", FOLDERS)
def test_what_the_api_server_does_not_check(folder):
    (spec,) = (d["spec"] for d in yaml.safe_load_all(manifest(folder)) if d["kind"] == "RayService")
    config = parse_config(yaml.safe_load(spec["serveConfigV2"]))
    sized, pools = config.sized, config.schema.applications[0].deployments
    for pool, gpus in zip(pools, (sized.target_gpus, sized.drafter_gpus, 0), strict=True):
        assert gpus or pool.max_replicas_per_node == 1, "or its group would never grow"
    assert spec["upgradeStrategy"]["type"] == "NewCluster"
    cluster = spec["rayClusterConfig"]
    assert f"ray=={cluster['rayVersion']}" in (ROOT / "constraints.txt").read_text().split()
    groups = {f"pool={group['labels']['pool']}": group for group in cluster["workerGroupSpecs"]}
    for nodes, most, gpus in (
        (sized.target_nodes, sized.max_targets, sized.target_gpus * sized.tensor_parallel_size),
        (sized.drafter_nodes, sized.max_drafters, sized.drafter_gpus),
        (sized.ingress_nodes, sized.max_ingresses, 0),
    ):
        group = groups[nodes]
        assert 0 < group["minReplicas"] <= most == group["maxReplicas"] - 1
        (container,) = group["template"]["spec"]["containers"]
        assert int(container["resources"]["limits"].get("nvidia.com/gpu", 0)) == gpus

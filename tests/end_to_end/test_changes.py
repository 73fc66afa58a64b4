"""Changes through `serve deploy`, under streams that must all come back whole."""

import contextlib
import shutil

import pytest
import yaml

from tests.cluster.harness import eventually
from tests.end_to_end.nodes import private_environment
from tests.end_to_end.probing import check_probes_skip_the_ingress, probing
from tests.end_to_end.test_deploy import DEPLOY, Head, shrunk
from tests.end_to_end.test_faults import tiny_prompt
from tests.end_to_end.traffic import Traffic
from tests.support import DSPARK, GOLDEN, PROMPT, TINY

pytestmark = pytest.mark.long


class Changing:
    def __init__(self, head, config, cluster):
        self.head, self.config, self.cluster = head, config, cluster
        self.sizes = cluster.sizes()

    def ids(self):
        pools = self.cluster.replicas().items()
        return {pool: {each["id"] for each in its if each["serving"]} for pool, its in pools}

    def status(self):
        return yaml.safe_load(self.head.run("serve status"))["applications"]["paceline"]["status"]

    def deploy(self, ends, **arguments):
        """Returns the pools that were replaced."""
        before = self.ids()
        self.config["applications"][0]["args"] |= arguments
        self.head.deploy(self.config)
        eventually(lambda: self.status() == ends, seconds=600)
        eventually(lambda: self.cluster.sizes() == self.sizes)
        after = self.ids()
        assert all(its == before[pool] or not its & before[pool] for pool, its in after.items())
        return {pool for pool, its in after.items() if its != before[pool]}

    def drafts(self):
        body = {"prompt": [*PROMPT, *PROMPT], "speculation": {"mode": "tree", "budget": 7}}
        return self.cluster.http.post("/v1/completions", json=body).json()["speculation"]["drafted"]


@contextlib.contextmanager
def under_load(folder, drafters):
    config = shrunk(yaml.safe_load((DEPLOY / "cpu.yaml").read_text()))
    config["applications"][0]["deployments"][1]["num_replicas"] = drafters
    with private_environment() as environment:
        head = Head(folder, environment)
        with head.serving(config) as cluster:
            eventually(lambda: cluster.sizes()["drafters"] == drafters)
            traffic = Traffic(cluster, tiny_prompt, max_tokens=200)
            changing = Changing(head, config, cluster)
            eventually(lambda: changing.status() == "RUNNING")
            check_probes_skip_the_ingress(cluster)
            with traffic.flowing(at_once=3), probing(cluster) as answers:
                yield changing
            print(f"{len(traffic.texts)} streams; longest pause {traffic.longest_pause:.1f} s")
            assert {status for status, _ in answers} == {200}
            assert cluster.total("failovers_total") == 0
            traffic.check_against_an_undisturbed_run()


def test_a_new_drafter_rolls_and_restarts_only_what_it_touches(tmp_path):
    with under_load(tmp_path, drafters=2) as changing:
        same_taps = str(GOLDEN / "drafters" / "zlab_dflash")
        assert changing.deploy("RUNNING", drafter=same_taps) == {"drafters"}
        eventually(changing.drafts)
        assert changing.deploy("RUNNING", drafter="lookup") == {"drafters", "targets"}
        eventually(changing.drafts)


def test_a_failed_rollout_leaves_the_old_version_serving(tmp_path):
    revision = str(shutil.copytree(TINY, tmp_path / "revision"))
    with under_load(tmp_path, drafters=1) as changing:
        assert changing.deploy("DEPLOY_FAILED", drafter=str(tmp_path / "missing")) == set()
        # Only the target fails. A new drafter and a new ingress load, and must not take over.
        broken = {"model": revision, "drafter": "lookup", "kv_cache_memory_bytes": 1}
        assert changing.deploy("DEPLOY_FAILED", **broken) == set()
        eventually(lambda: len(changing.cluster.replicas()["ingresses"]) == 2)
        eventually(lambda: len(changing.cluster.replicas()["drafters"]) == 2)
        assert changing.drafts()
        old = {"model": TINY, "drafter": DSPARK, "kv_cache_memory_bytes": None}
        assert changing.deploy("RUNNING", **old) == set()
        listed = changing.cluster.replicas
        eventually(lambda: {pool: len(its) for pool, its in listed().items()} == changing.sizes)
        revised = changing.deploy("RUNNING", model=revision)
        assert revised == {"drafters", "targets", "ingresses"}
        eventually(changing.drafts)

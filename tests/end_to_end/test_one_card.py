"""One card, which Ray is only told of: where the drafter goes, and how long the context is."""

import json
import shutil

import pytest
import yaml

from tests.cluster.harness import eventually
from tests.end_to_end.cluster import Cluster
from tests.end_to_end.nodes import Nodes, private_environment
from tests.support import DSPARK, PROMPT, TINY

pytestmark = pytest.mark.ray


@pytest.mark.parametrize(
    ("entries", "drafters"),
    [([], 0), pytest.param([{"name": "Drafter", "num_replicas": 1}], 1, marks=pytest.mark.long)],
)
def test_the_placement_and_the_context_are_chosen_to_fit(tmp_path, entries, drafters):
    model = shutil.copytree(TINY, tmp_path / "model")
    keys = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 2**20}
    (model / "config.json").write_text(json.dumps(keys))
    arguments = {"model": str(model), "drafter": DSPARK, "kv_cache_memory_bytes": 2**23}
    application = {"import_path": "paceline.app:build", "args": arguments, "deployments": entries}
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump({"applications": [application]}))
    with private_environment() as environment:
        nodes = Nodes(environment, num_gpus=1, num_cpus=8)
        options = ["--config", tmp_path / "serve.yaml", "--address", nodes.address]
        with Cluster.serve(tmp_path / "log", *options, environment=environment) as cluster:
            assert cluster.sizes()["drafters"] == drafters
            length = cluster.http.get("/v1/models").json()["data"][0]["max_model_len"]
            assert 1024 < length < 2**20
            eventually(lambda: f"max_model_len is {length}, the" in cluster.log.read_text())
            body = {"temperature": 0, "speculation": {"mode": "tree", "budget": 3}}
            served, refused = (
                cluster.http.post("/v1/completions", json=body | {"prompt": prompt})
                for prompt in (PROMPT, [1] * length)
            )
            assert served.json()["speculation"]["drafted"] > 0
            assert (refused.status_code, f"length is {length}" in refused.text) == (400, True)

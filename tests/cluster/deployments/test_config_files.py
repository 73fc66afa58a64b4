"""Serve config files: those that are shipped, printed, and mistyped."""

import pkgutil
import re

import pytest
import yaml
from typer.testing import CliRunner

from paceline.cli import app
from paceline.deployments.config_file import read_config
from paceline.deployments.serve_config import CONTROLLER_OPTIONS
from paceline_workers.errors import PacelineError
from tests.support import ROOT

CPU = (ROOT / "deploy" / "cpu.yaml").read_text()
SHIPPED = sorted((ROOT / "deploy").glob("*.yaml"))
KUBERAY = ROOT / "deploy" / "kuberay" / "base" / "paceline.yaml"


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "my config.yaml").write_bytes(text.encode(encoding))
    return read_config(tmp_path / "my config.yaml")


@pytest.mark.parametrize("path", SHIPPED, ids=lambda p: p.stem)
def test_shipped_files_name_their_model_and_their_gpus(path):
    """The head that builds the application may have no GPU to go by."""
    assert {"model", "target_gpus"} <= read_config(path).settings.model_fields_set


@pytest.mark.parametrize("path", [*SHIPPED, KUBERAY], ids=lambda p: p.stem)
def test_shipped_files_have_the_proxy_answer_probes(path):
    ((name, value),) = CONTROLLER_OPTIONS["runtime_env"]["env_vars"].items()
    assert re.search(rf"{name}\b.*\s*(value: )?{value}\n", path.read_text())
    assert pkgutil.resolve_name(value)()


def test_a_printed_file_reads_back(tmp_path):
    options = "m --targets 2 --max-targets 5 --drafters 3 --allowed-origins http://a --port 81"
    config = read(tmp_path, CliRunner().invoke(app, ["config", *options.split()]).stdout)
    assert config.settings.model_dump(exclude_unset=True) == {
        "model": "m",
        "allowed_origins": ["http://a"],
    }
    assert (config.sized.targets, config.sized.max_targets, config.sized.drafters) == (2, 5, 3)
    assert (config.schema.http_options.host, config.schema.http_options.port) == ("127.0.0.1", 81)


@pytest.mark.parametrize("names", ["a", ["a", "b"]])
def test_one_served_name_or_several(tmp_path, names):
    options = [f"--served-model-name={name}" for name in names]
    config = read(tmp_path, CliRunner().invoke(app, ["config", *options]).stdout)
    assert config.settings.served_model_name == names


@pytest.mark.parametrize(("options", "expected"), [("m", "auto"), ("m --drafters 1", "split")])
def test_an_entry_for_drafters_asks_for_split_placement(tmp_path, options, expected):
    config = read(tmp_path, CliRunner().invoke(app, ["config", *options.split()]).stdout)
    assert config.sized.placement == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows(tmp_path, encoding):
    assert read(tmp_path, CPU.replace("\n", "\r\n") + "\r\n", encoding) == read(tmp_path, CPU)


def test_the_host_is_loopback_unless_named(tmp_path):
    text = yaml.safe_dump({"applications": yaml.safe_load(CPU)["applications"]})
    assert read(tmp_path, text).schema.http_options.host == "127.0.0.1"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("model:", "modle:", "'modle' is not a setting; the nearest is 'model'"),
        ("http_options", "http_option", "the nearest is 'http_options'"),
        ("port:", "prot:", "the nearest is 'port'"),
        ("num_replicas", "replicas", "the nearest is 'num_replicas'"),
        ("num_replicas: 1", "autoscaling_config: {max_replica: 2}", "nearest is 'max_replicas'"),
        ("num_replicas: 1", "autoscaling_config: {max_replicas: 2}", "this line: policy"),
        ("num_replicas: 1", "num_replicas: auto", "this line: policy"),
        ("drafter_gpus: 0", "upscale_delay_s: 1", "no pool has a maximum"),
        ("name: Target", "name: Targets", "the nearest is 'Target'"),
        ("drafter_gpus: 0", "placement: colocated", "no Drafter deployment"),
        ("drafter_gpus: 0", "targets: 2", "args has targets, which the entry for Target overrides"),
        ("drafter_gpus: 0", "api_key: x", "set PACELINE_API_KEY"),
        ("drafter_gpus: 0", "target_gpus: 1", "line 10 gives 'target_gpus' again"),
        ("num_replicas: 1", "num_replicas: 0", "at least one replica|greater than 0"),
        ("num_replicas: 1", "ray_actor_options: {num_gpus: 1}", "in place of ray_actor_options"),
        ("paceline.app:build", "other:app", "import_path paceline.app:build"),
        ("      model", "\tmodel", "line 8"),
        (CPU, "", "not a Serve config"),
    ],
    ids=lambda text: text[:20],
)
def test_mistakes(tmp_path, old, new, cause):
    with pytest.raises(PacelineError, match=cause):
        read(tmp_path, CPU.replace(old, new))

"""`--rope-scaling` does what the same key does in config.json."""

import json

import pytest

from paceline.config import read_settings
from paceline.frontend.preflight import resolve_models
from paceline.loading.described import describe_models
from paceline_workers.checkpoints.targets import open_target
from paceline_workers.errors import PacelineError
from tests.support import TARGETS, TINY, edited

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2**15}


def settings(model, scaling):
    return read_settings({"model": str(model), "drafter": "none", "rope_scaling": scaling})


@pytest.mark.parametrize("family", ["qwen3", "qwen35"])
def test_for_a_folder_a_gguf_file_and_a_plan(family, tmp_path):
    folder = TARGETS / family / "hf"
    expected = open_target(edited(folder, tmp_path, {"rope_scaling": YARN})).config.stack
    for models in (
        resolve_models(settings(folder, YARN)),
        resolve_models(settings(TARGETS / family / "model-f32.gguf", json.dumps(YARN))),
        describe_models(settings(folder / "config.json", YARN)),
    ):
        ropes = [each.rope for each in models.open_target().config.stack.attentions]
        assert (ropes, models.max_model_len) == ([a.rope for a in expected.attentions], 2**17)


def test_it_replaces_the_checkpoint_s_own(tmp_path):
    folder = edited(TINY, tmp_path, {"rope_scaling": YARN})
    assert resolve_models(settings(folder, {"type": "yarn", "factor": 2})).max_model_len == 2**16


@pytest.mark.parametrize(
    ("scaling", "cause"),
    [
        ("yarn", "rope_scaling: Invalid JSON"),
        ("[4]", "rope_scaling: .*dictionary"),
        ({"factor": 4}, "lacks its rope_type"),
        (YARN | {"facter": 2}, "unknown key 'facter'"),
        (YARN | {"rope_type": "dynamic"}, "rope_scaling: rope_type.*'dynamic'"),
    ],
)
def test_a_mistake_is_named(scaling, cause):
    with pytest.raises(PacelineError, match=cause):
        resolve_models(settings(TINY, scaling))

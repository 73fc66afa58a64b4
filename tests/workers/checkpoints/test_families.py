"""A new family is one class and one row of the table."""

# ruff: noqa: RUF012 - Family declares these as class variables.

import pytest
import torch
from safetensors.torch import load_file

from paceline_workers.checkpoints.gguf_file import GgufFile
from paceline_workers.checkpoints.targets import open_target
from paceline_workers.checkpoints.targets.families import FAMILIES, Family
from paceline_workers.errors import PacelineError
from tests.support import ABSENT, TARGETS, edited

FOLDER, FILE = TARGETS / "qwen3/hf", TARGETS / "qwen3/model-f32.gguf"


class Toy(Family):
    """Qwen3 in disguise, with a special case of each kind."""

    attention = {"qk_norm": True}
    merges = {"mlp.both": ("mlp.gate_proj", "mlp.up_proj")}
    folder_names = {r"\.ffn\.": ".mlp.", r"^audio\.": None}
    gguf_architecture = "toy-gguf"
    gguf_names = {"last_norm": "norm"}

    @classmethod
    def gguf_keys(cls, file, common, layers):
        return {"intermediate_size": file.require("inner", int)}

    def convert_folder(self, weights):
        super().convert_folder(weights)
        weights.stored["norm.weight"] = weights.stored["norm.weight"].convert(torch.neg)


def toy_folder(tmp_path):
    stored = load_file(FOLDER / "model.safetensors")
    parts = [f"model.layers.0.mlp.{part}_proj.weight" for part in ("gate", "up")]
    tensors = dict.fromkeys(parts, ABSENT) | {
        "model.layers.0.ffn.both.weight": torch.cat([stored[name] for name in parts]),
        "model.norm.weight": -stored["model.norm.weight"],
        "audio.weight": torch.ones(3),
    }
    return edited(FOLDER, tmp_path, {"model_type": "toy"}, tensors)


def toy_file(tmp_path):
    file = GgufFile(FILE)
    keys = {key.replace("qwen3.", "toy-gguf."): value for key, value in file.keys.items()}
    keys["toy-gguf.inner"] = keys.pop("toy-gguf.feed_forward_length")
    norm = file.tensors()["output_norm.weight"].values()
    tensors = {"output_norm.weight": ABSENT, "last_norm.weight": norm}
    return edited(FILE, tmp_path, keys | {"general.architecture": "toy-gguf"}, tensors)


@pytest.mark.parametrize(("write", "original"), [(toy_folder, FOLDER), (toy_file, FILE)])
def test_a_registered_family_loads(write, original, tmp_path, monkeypatch):
    path, expected = write(tmp_path), open_target(str(original))
    with pytest.raises(PacelineError, match="is not supported"):
        open_target(path)
    monkeypatch.setitem(FAMILIES, "toy", Toy)
    toy = open_target(path)
    assert (toy.config.architecture, toy.config.stack) == ("toy", expected.config.stack)
    for name in expected.config.shapes():
        assert torch.equal(toy.weights[name], expected.weights[name]), name

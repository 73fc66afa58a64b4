"""Shards add up to the whole model. The ranks here are threads, joined by real gloo groups."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from paceline_kernels.layout import Layout, Segment, chain
from paceline_workers.checkpoints.targets import open_target
from paceline_workers.checkpoints.targets.sharding import shard
from paceline_workers.models.collective import Collective
from paceline_workers.models.target import TargetModel
from tests.support import TARGETS, backend, with_adapters
from tests.workers.models.test_target_model import SAVED_BY_TRANSFORMERS, random_oracle

CPU = torch.device("cpu")
FILES = [str(path.relative_to(TARGETS)) for path in sorted(TARGETS.glob("*/*.gguf"))]


def check(path, size, folder, cache="auto", adapters=()):
    whole = with_adapters(path, *adapters)

    def logits(rank):
        group = None if rank is None else Collective(rank, size, folder, CPU)
        part = shard(whole, rank, size) if group else whole
        model = TargetModel(part, backend(cache=cache), 64, 4, group=group)
        layout = Layout([Segment([0, 1], 0, chain(20), settled=True, adapter=len(adapters))], CPU)
        return model.logits(model.forward(torch.arange(10, 50, 2), layout)[0]), model.parameters

    with ThreadPoolExecutor(size) as pool:
        (expected, count), ranks = logits(None), list(pool.map(logits, range(size)))
    for result, parameters in ranks:
        assert torch.equal(result, ranks[0][0])
        torch.testing.assert_close(result, expected, atol=2e-4 if cache == "auto" else 0.02, rtol=0)
        assert parameters < 1.25 * count / size


@pytest.mark.parametrize("name", [*FILES, "qwen35/hf", "qwen35moe/hf", "qwen3next/hf", "gptoss/hf"])
def test_two_ranks(name, tmp_path):
    check(TARGETS / name, 2, tmp_path)


def test_an_8_bit_cache(tmp_path):
    check(TARGETS / "laguna/hf", 2, tmp_path, "int8")


@pytest.mark.parametrize("name", ["qwen35/model-f32.gguf", "gemma4moe/hf", "phi3/hf"])
def test_an_adapter_is_sharded_with_its_model(name, tmp_path):
    check(TARGETS / name, 2, tmp_path, adapters=[name.partition("/")[0]])


def test_ranks_that_share_key_value_heads(tmp_path):
    check(TARGETS / "qwen3moe/hf", 4, tmp_path)


@pytest.mark.parametrize("model_type", ["llama", "qwen2", "mistral"])
def test_biases_and_windows(model_type, tmp_path):
    random_oracle(model_type, **SAVED_BY_TRANSFORMERS[model_type]).save_pretrained(tmp_path)
    check(tmp_path, 2, tmp_path)


def test_a_deterministic_sum_does_not_depend_on_a_row_s_place(tmp_path):
    terms = torch.randn(4, 1, 96, generator=torch.Generator().manual_seed(0))

    def sums(rank):
        group = Collective(rank, 4, tmp_path, CPU, deterministic=True)
        return torch.cat([group.sum(terms[rank].repeat(rows, 1)) for rows in (1, 7, 300)])

    with ThreadPoolExecutor(4) as pool:
        rows = torch.cat(list(pool.map(sums, range(4))))
    assert (rows == terms[0] + terms[1] + terms[2] + terms[3]).all()


def test_whole_blocks_stay_quantised():
    whole = open_target(str(TARGETS / "qwen35-q4km"))
    name = "layers.0.mlp.down_proj.weight"
    assert shard(whole, 1, 2).weights.matrix("layers.0.mlp.up_proj.weight").format.name == "Q4_K"
    assert torch.equal(shard(whole, 1, 2).weights[name], whole.weights[name][:, 128:])

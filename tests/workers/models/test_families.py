"""Chains and trees far past the sliding window, on one rank and two, against transformers."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
import transformers

from paceline_kernels.layout import Layout, Segment, chain
from paceline_workers.checkpoints.targets import open_target
from paceline_workers.checkpoints.targets.sharding import shard
from paceline_workers.models.collective import Collective
from paceline_workers.models.target import TargetModel
from tests.support import TARGETS, backend
from tests.trees import ancestors

pytestmark = pytest.mark.long

CPU = torch.device("cpu")
FAMILIES = "gemma3", "gemma4moe", "gemma4small", "gptoss", "qwen3next", "mixtral", "phi3"
TREE, KEPT = [-1, 0, 0, 1, 2, 2, 4, 6, 3], 7
# A prompt that goes round the sliding layers' ring. Each step is its parents and the leaf to keep.
STEPS = (chain(200), None), (chain(150), None), (chain(8), 4), *[(TREE, KEPT)] * 2, ([-1], None)


def steps():
    """Each with its tokens, and the text before it."""
    text, draws = [], torch.Generator().manual_seed(0)
    for parents, leaf in STEPS:
        tokens = torch.randint(1, 300, [len(parents)], generator=draws).tolist()
        yield parents, leaf, tokens, text
        text = text + [tokens[node] for node in ancestors(parents, leaf or len(parents) - 1)]


@cache
@torch.no_grad()
def expected(family):
    """The logits of every row. transformers runs each path to a leaf as a text of its own."""
    folder, options = TARGETS / family / "hf", {}
    if family == "gptoss":
        pytest.importorskip("accelerate", reason="transformers needs it to read MXFP4")
        options["quantization_config"] = transformers.Mxfp4Config(dequantize=True)
    oracle = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", **options
    ).float()
    found = []
    for parents, _, tokens, text in steps():
        found.append(torch.empty(len(parents), oracle.config.get_text_config().vocab_size))
        for leaf in set(range(len(parents))) - set(parents):
            path = ancestors(parents, leaf)
            ids = torch.tensor([text + [tokens[node] for node in path]])
            found[-1][path] = oracle(ids).logits[0, len(text) :]
    return torch.cat(found)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("file", ["hf", "model-bf16.gguf"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_row_is_within_2e_4(family, file, ranks, tmp_path):
    whole, wanted = open_target(str(TARGETS / family / file)), expected(family)

    def logits(rank):
        group = Collective(rank, ranks, tmp_path, CPU) if ranks > 1 else None
        model, found = TargetModel(shard(whole, rank, ranks), backend(), 512, 32, group=group), []
        assert model.memory.ring_pages * 16 < 350
        for parents, leaf, tokens, text in steps():
            layout = Layout([Segment(range(32), len(text), parents, settled=leaf is None)], CPU)
            found.append(model.logits(model.forward(torch.tensor(tokens), layout)[0]))
            if leaf is not None:
                model.keep(layout, torch.tensor([leaf]))
        return torch.cat(found)

    with ThreadPoolExecutor(ranks) as pool:
        error = max((each - wanted).abs().max() for each in pool.map(logits, range(ranks)))
    print(f"{family} from {file} on {ranks} ranks: {error:.1e}")
    assert error < 2e-4

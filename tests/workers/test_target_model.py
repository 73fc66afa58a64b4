"""Our forward pass against transformers' numbers."""

import pytest
import torch
from safetensors.torch import load_file

from paceline_kernels.layout import Layout, Segment, chain
from paceline_kernels.reference import Backend
from paceline_workers.checkpoints.target import open_target
from paceline_workers.models.target import TargetModel
from tests.support import DATA, GOLDEN, GREEDY, PROMPT, backend, tiny_target

BACKENDS = [backend(), Backend(torch.device("cpu"), torch.float32)]
if torch.cuda.is_available():
    from paceline_kernels.gpu.backend import TritonBackend

    BACKENDS.append(TritonBackend(torch.device("cuda"), torch.float32))

pytestmark = pytest.mark.parametrize("on", BACKENDS, ids=lambda each: type(each).__name__)


def forward(model, tokens, cuts):
    """In pieces, over pages that are out of order."""
    pieces = []
    for begin, end in zip([0, *cuts], [*cuts, len(tokens)], strict=True):
        layout = Layout([Segment([4, 0, 7, 2, 1], begin, chain(end - begin))], model.backend.device)
        residual, features = model.forward(tokens[begin:end], layout)
        pieces.append((model.logits(residual), features))
    return [torch.cat(part).cpu() for part in zip(*pieces, strict=True)]


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_logits(on, name):
    expected = load_file(DATA / "golden-targets" / name / "expected.safetensors")
    model = TargetModel(open_target(str(DATA / "golden-targets" / name / "hf")), on, 512, 8)
    logits, _ = forward(model, expected["input_ids"].tolist(), cuts=[21, 39, 40])
    torch.testing.assert_close(logits, expected["logits"], atol=2e-4, rtol=0)


def test_taps_come_in_the_order_asked(on):
    expected, taps = load_file(GOLDEN / "target" / "expected.safetensors"), [3, 0, 6, 1]
    logits, features = forward(TargetModel(tiny_target(), on, 512, 8, taps), PROMPT + GREEDY, [13])
    torch.testing.assert_close(logits, expected["logits"], atol=1e-3, rtol=0)
    torch.testing.assert_close(
        features, torch.cat([*expected["residual"][taps]], 1), atol=1e-3, rtol=0
    )


def test_attention_biases(on, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 40, "num_attention_heads": 2, "vocab_size": 50}
    oracle = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, attention_bias=True))
    for parameter in oracle.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    oracle.save_pretrained(tmp_path, max_shard_size="40KB")
    tokens = list(range(30))
    logits, _ = forward(TargetModel(open_target(str(tmp_path)), on, 64, 8), tokens, [17])
    torch.testing.assert_close(logits, oracle(torch.tensor([tokens])).logits[0], atol=2e-4, rtol=0)

"""DeepSpec's drafters for Gemma 4, against transformers' own layers run as DeepSpec runs them."""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

from paceline_workers.checkpoints.drafters import open_drafter
from paceline_workers.checkpoints.drafters.writer import write_gguf
from paceline_workers.checkpoints.overrides import Overrides
from paceline_workers.checkpoints.targets import open_target
from paceline_workers.drafter.proposer import Context
from paceline_workers.errors import PacelineError
from paceline_workers.link.local import LocalLink
from paceline_workers.link.messages import Ask
from paceline_workers.requests import Request
from tests import support
from tests.support import PROMPT, TARGETS, block_drafter, edited, tokens_of, wanted

TARGET = open_target(str(TARGETS / "gemma4moe/hf"))
WIDTH, VOCABULARY, BLOCK, MASK, CAP = 32, 320, 7, 4, 3.0
LAYERS = {
    "hidden_size": WIDTH,
    "vocab_size": VOCABULARY,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "layer_types": ["full_attention"] * 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_global_key_value_heads": 1,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 3,
    "hidden_size_per_layer_input": 0,
    "hidden_activation": "gelu_pytorch_tanh",
    "use_bidirectional_attention": "vision",
    "final_logit_softcapping": CAP,
    "max_position_embeddings": 512,
}
DRAFTING = {
    "architectures": ["Gemma4DSparkModel"],
    "model_type": "gemma4_text",
    "block_size": BLOCK,
    "mask_token_id": MASK,
    "target_layer_ids": [0, 1],
    "markov_rank": 0,
}


class Oracle(torch.nn.Module):
    def __init__(self, folder, k_eq_v=True):
        super().__init__()
        keys = LAYERS | {"attention_k_eq_v": k_eq_v}
        config = transformers.Gemma4TextConfig(**keys, attn_implementation="eager")
        self.text = transformers.Gemma4TextModel(config).eval()
        self.fc, self.lm_head = (
            torch.nn.Linear(*shape, bias=False)
            for shape in [(2 * WIDTH, WIDTH), (WIDTH, VOCABULARY)]
        )
        self.hidden_norm = torch.nn.RMSNorm(WIDTH, 1e-6)
        torch.manual_seed(0)
        tensors = {
            name.removeprefix("text."): each.normal_(0.7 * (each.ndim == 1), 0.2)
            for name, each in self.state_dict().items()
        }
        folder.mkdir()
        save_file(tensors, folder / "model.safetensors")
        (folder / "config.json").write_text(json.dumps(keys | DRAFTING))

    @torch.no_grad()
    def forward(self, features, anchor):
        """The context takes the place of the first rows wherever attention reads them."""
        context, rows = self.hidden_norm(self.fc(features))[None], len(features) + BLOCK
        hooks = [
            layer.input_layernorm.register_forward_hook(
                lambda *call: torch.cat([context, call[2][:, -BLOCK:]], dim=1)
            )
            for layer in self.text.layers
        ]
        tokens = torch.tensor([[anchor] * (len(features) + 1) + [MASK] * (BLOCK - 1)])
        unmasked = {"full_attention": torch.zeros(1, 1, rows, rows)}
        hidden = self.text(tokens, attention_mask=unmasked, use_cache=False).last_hidden_state
        for hook in hooks:
            hook.remove()
        return CAP * torch.tanh(self.lm_head(hidden[0, -BLOCK:]) / CAP)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    Oracle(path := tmp_path_factory.mktemp("gemma") / "drafter")
    return path


def largest_error(folder, k_eq_v, on):
    oracle, errors = Oracle(folder, k_eq_v), []
    drafter, context = block_drafter(folder, target=TARGET, on=on), Context()
    features = torch.randn(21, 2 * WIDTH)
    for length, anchor in (13, 9), (14, 200), (21, 77):
        new, ask = features[context.length : length], Ask(False, 99, 99, (), 0, 0)
        (block,) = drafter.propose([wanted(drafter, new, anchor, ask, context)])
        logits = torch.stack([block.node((0,) * depth).base_logits[0] for depth in range(BLOCK)])
        errors.append((logits.cpu() - oracle(features[:length], anchor)).abs().max())
    return max(errors)


@pytest.mark.parametrize("k_eq_v", [True, False])
def test_logits_round_after_round(tmp_path, k_eq_v):
    assert largest_error(tmp_path / "drafter", k_eq_v, support.backend()) < 2e-4


def test_its_trees_keep_the_text(folder):
    engine, request = support.target_engine((1, 2), target=TARGET), Request("a", PROMPT, 16)
    link = LocalLink(support.drafter_engine(folder, target=TARGET))
    drafted = support.run(engine, request, support.tree(9), link)
    assert tokens_of(drafted) == tokens_of(support.run(engine, request))
    assert len(support.rounds_of(drafted)[0].tokens) == 9


def test_overrides_reach_its_layers(folder):
    drafter = open_drafter(str(folder), TARGET.config, Overrides(window=5, rope_theta=50.0))
    layers = drafter.config.stack.attentions
    assert [(each.sliding_window, each.rope.rope_theta) for each in layers] == [(5, 50)] * 2


@pytest.mark.parametrize(
    "change",
    [
        {"layer_types": ["sliding_attention", "full_attention"]},
        {"enable_moe_block": True},
        {"num_kv_shared_layers": 1},
        {"hidden_size_per_layer_input": 8},
        {"hidden_activation": "relu"},
        {"model_type": "gemma3_text"},
    ],
    ids=min,
)
def test_what_deepspec_does_not_run_is_refused(folder, tmp_path, change):
    with pytest.raises(PacelineError, match=min(change)):
        open_drafter(edited(folder, tmp_path, change), TARGET.config)


def test_it_is_not_converted(folder, tmp_path):
    with pytest.raises(PacelineError, match="has Gemma's layers"):
        write_gguf(tmp_path / "out.gguf", open_drafter(str(folder), None), "", "bf16")

"""Logits of the MTP heads in golden-targets, from transformers' MtpModel."""

from functools import partial
from pathlib import Path

import torch
from rounds import record
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.cache_utils import MtpCache
from transformers.modeling_layers import MtpModel

HERE = Path(__file__).parent


def chain_logits(target, head, text, drafts):
    states = target.get_decoder()(torch.tensor([text[:-1]])).last_hidden_state
    cache, start, logits = MtpCache(config=head.config), 1, []
    for tokens in (text[1:], *([draft] for draft in drafts)):
        positions = torch.arange(start, start + len(tokens))[None]
        states = head.forward_layer(0, states, positions, cache, torch.tensor([tokens]))[:, -1:]
        logits.append(head.shared_head(states)[0, 0])
        start += len(tokens)
    return torch.stack(logits)


@torch.no_grad()
def make(name, loader=AutoModelForImageTextToText):
    target = loader.from_pretrained(
        HERE.parent / "golden-targets" / name / "hf",
        dtype=torch.float32,
        attn_implementation="eager",
    )
    config = target.config.get_text_config()
    config.num_mtp_layers, config.mtp_layer_types = 1, ["full_attention"]
    oracle = partial(chain_logits, target, MtpModel.from_pretrained(target))
    record(oracle, range(config.vocab_size), HERE / f"mtp_{name}" / "expected.safetensors")


if __name__ == "__main__":
    make("qwen35")
    make("qwen35moe")
    make("qwen3next", AutoModelForCausalLM)

"""Random adapters by PEFT, and what transformers computes with each.

With no arguments it makes the folders here. Given a model and a folder, it writes two adapters for
that model there, with the tokens to expect.
"""

import json
import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

HERE = Path(__file__).parent
TOKENS = 32
PAIR = {
    "all": {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"},
    "some": {
        "r": 3,
        "lora_alpha": 5,
        "use_rslora": True,
        "target_modules": ["q_proj", "v_proj", "up_proj"],
        "layers_to_transform": [0, 2, 3],
        "rank_pattern": {"v_proj": 1, r"^model\.layers\.2\..*": 5},
        "alpha_pattern": {"3.self_attn.q_proj": 2, "proj": 99},
    },
}
FAMILIES = ["llama", "phi3", "laguna", "qwen35", "qwen3next", "gemma3", "gemma4small", "gemma4moe"]


def load(base):
    return AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32).eval()


def adapt(model, folder, spread, **config):
    torch.manual_seed(len(folder.name))
    adapted = get_peft_model(model, LoraConfig(**config)).eval()
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            weight.normal_(0, spread)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()
    saved = json.loads((folder / "adapter_config.json").read_text())
    saved["base_model_name_or_path"] = None
    (folder / "adapter_config.json").write_text(json.dumps(saved) + "\n")
    return adapted


def greedy(model, prompt):
    tokens = torch.tensor([prompt])
    for _ in range(TOKENS):
        tokens = torch.cat([tokens, model(tokens).logits[:, -1:].argmax(-1)], dim=1)
    return tokens[0, len(prompt) :].tolist()


def make_pair(base, prompt, out, spread):
    model = load(base)
    expected = {"base": greedy(model, prompt)}
    for name, config in PAIR.items():
        adapted = adapt(model, out / name, spread, **config)
        expected[name], model = greedy(adapted, prompt), adapted.unload()
    assert len(set(map(tuple, expected.values()))) == 3, "an adapter is too weak to show"
    (out / "expected.json").write_text(json.dumps({"prompt": prompt, "tokens": expected}) + "\n")


def make_family(name):
    """On every projection that is not part of a mixture of experts."""
    folder = HERE.parent / "golden-targets" / name
    model, left_out = load(folder / "hf"), ("expert", "router", "lm_head")
    modules = [
        key
        for key, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and not any(word in key for word in left_out)
    ]
    adapted = adapt(model, HERE / name, 0.1, r=2, lora_alpha=3, target_modules=modules)
    tokens = load_file(folder / "expected.safetensors")["input_ids"].flatten()[None, :20].long()
    expected = {"input_ids": tokens[0], "logits": adapted(tokens).logits[0, -2:].contiguous()}
    save_file(expected, HERE / name / "expected.safetensors")


with torch.no_grad():
    if sys.argv[1:]:
        text = "<|im_start|>user\nWhy is the sky blue?<|im_end|>\n<|im_start|>assistant\n"
        ids = AutoTokenizer.from_pretrained(sys.argv[1]).encode(text)
        make_pair(sys.argv[1], ids, Path(sys.argv[2]), 0.4)
    else:
        tiny = HERE.parent / "golden" / "target"
        make_pair(tiny, json.loads((tiny / "expected.json").read_text())["prompt_ids"], HERE, 0.05)
        for family in FAMILIES:
            make_family(family)

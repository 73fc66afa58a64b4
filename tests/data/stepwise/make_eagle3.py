"""EAGLE-3 drafters for golden/target in each layout, with their logits from speculators.

speculators writes its own layout. The others are its weights under the names and keys that their
trainers write. It pins an older transformers, so it needs an environment of its own.
"""

import json
from functools import partial
from pathlib import Path

import torch
from rounds import record
from safetensors.torch import save_file
from speculators.config import SpeculatorsConfig, VerifierConfig
from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import AutoConfig, AutoModelForCausalLM

HERE = Path(__file__).parent
TARGET = AutoModelForCausalLM.from_pretrained(
    HERE.parent / "golden" / "target", dtype=torch.float32, attn_implementation="eager"
)
WIDTH, VOCABULARY, DRAFTED = TARGET.config.hidden_size, TARGET.config.vocab_size, 96
DEFAULT_TAPS = [2, 3, 3]
LAYER = {
    "model_type": "llama",
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
}


def build(name, taps, layer, drafted=DRAFTED, own_embedding=False, **flags):
    """Records a random drafter's rounds, and returns it and the tensors to save."""
    torch.manual_seed(sum(name.encode()))
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=AutoConfig.for_model(**layer, attn_implementation="sdpa"),
        draft_vocab_size=drafted,
        eagle_aux_hidden_state_layer_ids=taps,
        speculators_config=SpeculatorsConfig(
            algorithm="eagle3",
            proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
            default_proposal_method="greedy",
            verifier=VerifierConfig(name_or_path=None, architectures=["Qwen3ForCausalLM"]),
        ),
        **flags,
    )
    model = Eagle3DraftModel(config).eval()
    # It assumes that both models are equally wide, but only in making this matrix.
    model.fc = torch.nn.Linear(len(taps) * WIDTH, layer["hidden_size"], bias=False)
    for weight in model.parameters():
        normal = torch.randn_like(weight)
        values = 1 + 0.3 * normal if weight.dim() == 1 else 1.5 * normal / weight.shape[1] ** 0.5
        weight.copy_(values.bfloat16())
    ids = torch.randperm(VOCABULARY)[:drafted].sort().values
    if drafted < VOCABULARY:
        model.d2t.copy_(ids - torch.arange(drafted))
        model.t2d[ids] = True
    if not own_embedding:
        model.embed_tokens.weight.copy_(TARGET.model.embed_tokens.weight)
    record(partial(chain_logits, model, taps), ids, HERE / name / "expected.safetensors")
    unsaved = ("verifier_", *["embed_tokens"] * (not own_embedding))
    return model, {
        name: tensor.bfloat16() if tensor.is_floating_point() else tensor
        for name, tensor in model.state_dict().items()
        if not name.startswith(unsaved)
    }


def chain_logits(model, taps, text, drafts):
    """Step `j` at the text's last row is depth `j + 1` of the chain that begins there."""
    tokens, logits = torch.tensor([text + drafts]), []
    streams = TARGET(tokens[:, :-1], output_hidden_states=True).hidden_states
    hook = model.lm_head.register_forward_hook(lambda _, __, out: logits.append(out[0]))
    features = torch.cat([streams[tap] for tap in taps], dim=-1)
    model(features, tokens[:, 1:], torch.zeros_like(tokens[:, 1:]), ttt_steps=len(drafts) + 1)
    hook.remove()
    return torch.stack(logits)[:, len(text) - 2]


def save(name, config, tensors, prefix="midlayer.", pickled=False):
    (HERE / name / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    tensors = {key.replace("layers.0.", prefix): tensor for key, tensor in tensors.items()}
    if pickled:
        torch.save(tensors, HERE / name / "pytorch_model.bin")
    else:
        save_file(tensors, HERE / name / "model.safetensors")


def yuhuili(name):
    """A width and an embedding of its own, no RoPE base, and fewer positions than the text."""
    layer = LAYER | {"hidden_size": 32, "max_position_embeddings": 16}
    _, tensors = build(name, DEFAULT_TAPS, layer, own_embedding=True)
    keys = {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": DRAFTED}
    save(name, layer | keys | {"target_hidden_size": WIDTH}, tensors, pickled=True)


def specforge(name):
    layer, flags = LAYER | {"rope_theta": 5e4}, {"fc_norm": True, "norm_output": True}
    _, tensors = build(name, [2, 4, 5], layer, **flags)
    nested = {"eagle_aux_hidden_state_layer_ids": [1, 3, 4], "use_aux_hidden_state": True}
    keys = {"architectures": ["LlamaForCausalLMEagle3"], "draft_vocab_size": DRAFTED}
    save(name, layer | keys | flags | {"eagle_config": nested}, tensors)


def angelslim(name):
    layer = LAYER | {"head_dim": 80, "rope_theta": 1e6}
    _, tensors = build(name, DEFAULT_TAPS, layer)
    keys = {"architectures": ["Eagle3LlamaForCausalLM"], "draft_vocab_size": DRAFTED}
    save(name, layer | keys | {"tie_word_embeddings": True}, tensors)


def speculators(name, layers):
    rope = {"rope_type": "llama3", "rope_theta": 5e3, "original_max_position_embeddings": 64}
    rope |= {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    layer = LAYER | {"num_hidden_layers": layers, "rope_parameters": rope}
    model, tensors = build(name, [1, 3, 5], layer, norm_before_residual=True, norm_before_fc=True)
    save(name, json.loads(model.config.to_json_string()), tensors, "layers.0.")


def deepspec(name):
    layer = LAYER | {"model_type": "qwen3", "head_dim": 16, "rope_theta": 1e6}
    _, tensors = build(name, [1, 2, 3, 4, 5], layer, VOCABULARY, own_embedding=True)
    keys = {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": [0, 1, 2, 3, 4]}
    save(name, layer | keys | {"num_target_layers": 6, "ttt_length": 7}, tensors, "layers.0.")


if __name__ == "__main__":
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        yuhuili("eagle3_yuhuili")
        specforge("eagle3_specforge")
        angelslim("eagle3_angelslim")
        speculators("eagle3_speculators", layers=1)
        speculators("eagle3_two_layers", layers=2)
        deepspec("eagle3_deepspec")

"""Folders in golden-targets, written by transformers, and then by llama.cpp's own converter.

The arguments are a checkout of llama.cpp, and any folders to make if not all.
"""

import json
import shutil
import sys
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from tokenizers.processors import TemplateProcessing
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.utils import sentencepiece_model_pb2_new as sentencepiece

TARGETS = Path(__file__).parent / "golden-targets"
VOCAB_SIZE, TOKENS = 320, 47
SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA4 = SIZES | {
    "sliding_window": 8,
    "global_head_dim": 32,
    "final_logit_softcapping": 3.0,
    "vocab_size_per_layer_input": VOCAB_SIZE,
}
VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "patch_size": 2}
VISION |= {"num_attention_heads": 1}
CONFIGS = {
    "mixtral": ("mixtral", SIZES | {"num_local_experts": 4}),
    "phi3": (
        "phi3",
        {key: value for key, value in SIZES.items() if key != "head_dim"}
        | {
            "hidden_size": 64,
            "sliding_window": 11,
            "original_max_position_embeddings": 32,
            "partial_rotary_factor": 0.75,
            "tie_word_embeddings": True,
            "rope_scaling": {
                "type": "longrope",
                "short_factor": [1.0, 1.0, 1.1, 1.2, 1.3, 1.4],
                "long_factor": [1.0, 1.5, 2.0, 4.0, 8.0, 16.0],
            },
        },
    ),
    "qwen3next": (
        "qwen3_next",
        SIZES
        | {
            "layer_types": ["linear_attention", FULL],
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 16,
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 16,
            "shared_expert_intermediate_size": 24,
        },
    ),
    "gemma3": (
        "gemma3",
        {
            "text_config": SIZES
            | {
                "num_hidden_layers": 6,
                "num_attention_heads": 2,
                "sliding_window": 8,
                "query_pre_attn_scalar": 16,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            },
            "vision_config": VISION | {"image_size": 4},
            "mm_tokens_per_image": 4,
        },
    ),
    "gemma4moe": (
        "gemma4",
        {
            "text_config": GEMMA4
            | {
                "layer_types": [SLIDING, FULL],
                "hidden_size_per_layer_input": 0,
                "attention_k_eq_v": True,
                "num_global_key_value_heads": 1,
                "enable_moe_block": True,
                "num_experts": 4,
                "top_k_experts": 2,
                "moe_intermediate_size": 16,
                "use_bidirectional_attention": "vision",
            },
            "vision_config": VISION
            | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4},
        },
    ),
    "gemma4small": (
        "gemma4_text",
        GEMMA4
        | {
            "num_hidden_layers": 4,
            "num_attention_heads": 2,
            "layer_types": [SLIDING, FULL] * 2,
            "hidden_size_per_layer_input": 32,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
        },
    ),
    "gptoss": (
        "gpt_oss",
        SIZES
        | {
            "intermediate_size": 64,
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "sliding_window": 8,
            "max_position_embeddings": 131_072,
        },
    ),
}
GEMMA3_TOKENS = ["<start_of_turn>", "<end_of_turn>"]
GEMMA4_TOKENS = ["<|turn>", "<turn|>", "<|tool_response>"]
PHI3_TOKENS = ["<|endoftext|>", "<|user|>", "<|end|>"]
GPT_OSS_TOKENS = ["<|endoftext|>", "<|start|>", "<|end|>", "<|call|>", "<|return|>"]
MERGES = [("t", "h"), ("th", "e"), (" ", "the"), ("\n", "\n"), ("1", "2"), ("'", "s"), (" ", "a")]
O200K = "|".join(
    [
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ]
)


def write_sentencepiece(folder, first, added, prefixed, strips=False):
    """As tokenizer.model and as tokenizer.json. `first` are the unknown, begin and end tokens."""
    merges = [tuple(side.replace(" ", "▁") for side in pair) for pair in MERGES]
    pieces = [*map("".join, merges), *"▁\nthesa12'"]
    pieces += [f"<unused{n}>" for n in range(VOCAB_SIZE - 259 - len(pieces) - len(added))]
    tokens = [*first, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces, *added]
    kinds = [2, 3, 3, *[6] * 256, *[1] * len(pieces), *[3] * len(added)]
    model = sentencepiece.ModelProto(
        trainer_spec={"model_type": "BPE", "byte_fallback": True},
        normalizer_spec={"add_dummy_prefix": prefixed},
    )
    for index, (piece, kind) in enumerate(zip(tokens, kinds, strict=True)):
        model.pieces.add(piece=piece, score=-index, type=kind)
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())

    ids = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(BPE(ids, merges, unk_token=first[0], byte_fallback=True))
    prefix, strip = [normalizers.Prepend("▁")] * prefixed, [decoders.Strip(" ", 1)] * prefixed
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", "▁")])
    to_text = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    tokenizer.decoder = decoders.Sequence(to_text)
    tokenizer.post_processor = TemplateProcessing(f"{first[1]} $A", special_tokens=[(first[1], 1)])
    stripping = [first[2], *added[1:]] * strips
    whole = [AddedToken(t, rstrip=t in stripping, normalized=False) for t in (*first, *added)]
    tokenizer.add_special_tokens(whole)
    names = dict(zip(("unk_token", "bos_token", "eos_token"), first, strict=True))
    save_tokenizer(folder, tokenizer, add_bos_token=True, extra_special_tokens=added, **names)


def write_o200k(folder):
    spell = {" ": "Ġ", "\n": "Ċ"}
    merges = [tuple(spell.get(side, side) for side in pair) for pair in [*MERGES, ("t", "'s")]]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(BPE({t: i for i, t in enumerate(tokens)}, merges, ignore_merges=True))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = pre_tokenizers.Split(Regex(O200K), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(GPT_OSS_TOKENS)
    save_tokenizer(folder, tokenizer, add_bos_token=False, eos_token="<|return|>")


def save_tokenizer(folder, tokenizer, **config):
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    config["chat_template"] = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=1))


def write_tokenizer(name, folder):
    llama, gemma = ["<unk>", "<s>", "</s>"], ["<unk>", "<bos>", "<eos>"]
    match name:
        case "mixtral":
            write_sentencepiece(folder, llama, [], prefixed=True)
        case "phi3":
            write_sentencepiece(folder, llama, PHI3_TOKENS, prefixed=True, strips=True)
        case "gemma3":
            write_sentencepiece(folder, gemma, GEMMA3_TOKENS, prefixed=False)
        case "gemma4moe" | "gemma4small":
            write_sentencepiece(folder, gemma, GEMMA4_TOKENS, prefixed=False)
            (folder / "tokenizer.model").unlink()
        case "gptoss":
            write_o200k(folder)
        case "qwen3next":
            for file in (TARGETS / "qwen3" / "hf").glob("tokenizer*"):
                shutil.copy(file, folder)


def random_like(name, tensor):
    """Exact in bfloat16. The experts' biases reach the limits that gpt-oss clamps to."""
    values = torch.randn(tensor.shape)
    if "gate_up_proj_bias" in name:
        values *= 5
    elif tensor.ndim > 1:
        values *= tensor.shape[-1] ** -0.5
    else:
        values = 0.3 * values + (tensor == 1).all()
    return values.bfloat16()


def pack_experts(model):
    """Gives the model random MXFP4 experts, as transformers reads them."""
    packed = {}
    for name, weight in model.state_dict().items():
        if name.endswith("_proj") and ".experts." in name:
            shape = len(weight), weight.shape[2], weight.shape[1] // 32
            blocks = packed[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
            scales = packed[f"{name}_scales"] = torch.randint(120, 124, shape, dtype=torch.uint8)
            weight.copy_(convert_moe_packed_tensors(blocks, scales))
    return packed


def mtp_head(tensors):
    width, last = len(tensors["model.norm.weight"]), "model.layers.1."
    head = {
        name.replace(last, "mtp.layers.0."): each for name, each in tensors.items() if last in name
    }
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head[f"mtp.{norm}.weight"] = torch.zeros(width)
    head["mtp.fc.weight"] = torch.zeros(width, 2 * width)
    return {name: random_like(name, each) for name, each in head.items()}


@torch.no_grad()
def write_folder(name, folder):
    torch.manual_seed(0)
    model_type, keys = CONFIGS[name]
    config = transformers.AutoConfig.for_model(model_type, **keys)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager"
    ).eval()
    for key, tensor in model.state_dict().items():
        tensor.copy_(random_like(key, tensor))
    packed = pack_experts(model) if name == "gptoss" else {}
    ids = torch.randint(300, (TOKENS,))
    expected = {"input_ids": ids, "logits": model(ids[None]).logits[0]}
    save_file(expected, folder.parent / "expected.safetensors")

    model.bfloat16().save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    tensors = {k: v.clone() for k, v in tensors.items() if f"{k}_blocks" not in packed} | packed
    tensors |= mtp_head(tensors) if name == "qwen3next" else {}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if packed:
        saved = json.loads((folder / "config.json").read_text())
        saved["quantization_config"] = {"quant_method": "mxfp4"}
        (folder / "config.json").write_text(json.dumps(saved, indent=2))
    write_tokenizer(name, folder)


def convert(folder, pre_tokenizer):
    import convert_hf_to_gguf
    from conversion.base import TextModel

    # It knows tokenizers by a hash, and these were made for the fixtures.
    TextModel.get_vocab_base_pre = lambda *_: pre_tokenizer
    out = folder.parent / "model-bf16.gguf"
    sys.argv[1:] = map(str, [folder, "--outfile", out, "--outtype", "bf16"])
    convert_hf_to_gguf.main()


if __name__ == "__main__":
    llama_cpp, *names = sys.argv[1:]
    sys.path[:0] = [llama_cpp, f"{llama_cpp}/gguf-py"]
    for name in names or CONFIGS:
        shutil.rmtree(TARGETS / name, ignore_errors=True)
        (folder := TARGETS / name / "hf").mkdir(parents=True)
        write_folder(name, folder)
        convert(folder, "gpt-4o" if name == "gptoss" else "qwen2")

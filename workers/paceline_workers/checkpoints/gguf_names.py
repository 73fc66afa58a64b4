"""What GGUF calls the keys and tensors that targets and drafters share."""

import re
from collections.abc import Mapping
from typing import Any

from paceline_workers.checkpoints.gguf_file import GgufFile
from paceline_workers.checkpoints.stack import MLP_PARTS
from paceline_workers.checkpoints.weights import Weights
from paceline_workers.errors import PacelineError

_DRAFTERS = ("dflash", "qwen35-dflash-draft", "dflash-draft", "gemma4-dflash-draft", "eagle3")
_PER_LAYER: Any = int | list[int]  # A family that has lists reads them, and any other refuses.
ROPE_DIVISORS = "rope_freqs.weight"

# Theirs to ours. A # stands for a number, and a name without its `.weight` also covers `.bias`.
TENSORS = {
    "token_embd": "embed_tokens",
    "output": "lm_head",
    "output_norm": "norm",
    "blk.#.attn_norm": "layers.#.input_layernorm",
    "blk.#.ffn_norm": "layers.#.post_attention_layernorm",
    "blk.#.post_attention_norm": "layers.#.post_attention_layernorm",
    "blk.#.attn_output": "layers.#.self_attn.o_proj",
    "blk.#.attn_gate": "layers.#.self_attn.g_proj",
    **{f"blk.#.attn_{name}": f"layers.#.self_attn.{name}_proj" for name in "qkv"},
    **{f"blk.#.attn_{name}_norm": f"layers.#.self_attn.{name}_norm" for name in "qk"},
    **{f"blk.#.ffn_{part}": f"layers.#.mlp.{part}_proj" for part in MLP_PARTS},
}
SIZES = {
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "max_position_embeddings": "context_length",
}
YARN = {
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "paceline.rope.truncate",
}
BACKBONE_KEYS = (
    *YARN.values(),
    "attention.sliding_window",
    *(f"rope.{key}" for key in ("freq_base", "dimension_count", "scaling.type")),
    *(f"rope.scaling.{key}" for key in ("attn_factor", "yarn_attn_factor", "finetuned")),
)
"""Those about positions that `read_backbone` accounts for."""


def holds_drafter(file: GgufFile) -> bool:
    """An MTP head in a file of its own has its target's architecture, but none of the layers."""
    alone = "nextn_predict_layers" in file and "blk.0.attn_norm.weight" not in file.tensors()
    return alone or file.architecture in _DRAFTERS


def translate(name: str, table: Mapping[str, str]) -> str:
    """A name that the table lacks stays as it is."""
    number = re.search(r"(?<=\.)\d+(?=\.)", name)
    pattern = name.replace(f".{number[0]}.", ".#.", 1) if number else name
    for form in (name, pattern):
        module, dot, part = form.rpartition(".")
        if found := table.get(form) or (module in table and table[module] + dot + part):
            return found.replace("#", number[0]) if number else found
    return name


def inverse(table: Mapping[str, str]) -> dict[str, str]:
    """Of two spellings, the first."""
    return {ours: theirs for theirs, ours in reversed(list(table.items()))}


def read_weights(file: GgufFile, table: Mapping[str, str]) -> Weights:
    spellings = inverse(table)
    weights = Weights(file.path, file.tensors(), lambda name: translate(name, spellings))
    weights.rename(lambda name: None if name == ROPE_DIVISORS else translate(name, table))
    return weights


def read_backbone(file: GgufFile, heads: int) -> dict[str, Any]:
    """The keys that every architecture has, as config.json would give them."""
    config: dict[str, Any] = {ours: file.require(theirs, int) for ours, theirs in SIZES.items()}
    head_dim = file.get("attention.key_length", int, config["hidden_size"] // max(heads, 1))
    if (value_dim := file.get("attention.value_length", int, head_dim)) != head_dim:
        raise PacelineError(
            f"{file.path}: attention.value_length is {value_dim} and attention.key_length "
            f"{head_dim}, but Paceline runs only heads where the two are equal"
        )
    return config | {
        "num_attention_heads": heads,
        "num_key_value_heads": file.get("attention.head_count_kv", _PER_LAYER, heads),
        "head_dim": head_dim,
        "intermediate_size": file.get("feed_forward_length", _PER_LAYER, None),
        "rms_norm_eps": file.require("attention.layer_norm_rms_epsilon", float),
        "sliding_window": file.get("attention.sliding_window", int, None) or None,
        "rope_parameters": _read_rope(file, head_dim),
    }


def _read_rope(file: GgufFile, head_dim: int) -> dict[str, Any]:
    """`yarn_attn_factor` is not read: llama.cpp ignores it, so files hold stale values."""
    kind = file.get("rope.scaling.type", str, "linear" if YARN["factor"] in file else "none")
    rotated = file.get("rope.dimension_count", int, head_dim)
    unstated = file.architecture == "phi3" and "rope.freq_base" not in file  # Its first files.
    rope: dict[str, Any] = {
        "rope_theta": 10_000.0 if unstated else file.require("rope.freq_base", float),
        "partial_rotary_factor": rotated / max(head_dim, 1),
    }
    if kind != "none":
        rope |= {ours: file.require(key, object) for ours, key in YARN.items() if key in file}
        rope |= {"rope_type": kind, "attn_factor": file.get("rope.scaling.attn_factor", float, 1.0)}
    if ROPE_DIVISORS in (tensors := file.tensors()):
        Weights(file.path, tensors).take(ROPE_DIVISORS, (rotated // 2,))
        rope["divisors"] = file.floats(ROPE_DIVISORS)
    return rope

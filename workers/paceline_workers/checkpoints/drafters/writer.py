"""Writing any drafter as one GGUF file, from the tables that `llamacpp.py` reads it by."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type

from paceline_kernels.formats import Q8_0
from paceline_workers.checkpoints import gguf_names
from paceline_workers.checkpoints.drafters import llamacpp
from paceline_workers.checkpoints.drafters.config import BlockCheckpoint, BlockConfig
from paceline_workers.checkpoints.drafters.heads import Markov, Selector
from paceline_workers.checkpoints.files import write_atomically
from paceline_workers.checkpoints.stack import Mlp
from paceline_workers.checkpoints.weights import Stored, is_integer
from paceline_workers.errors import PacelineError
from paceline_workers.models.rope import rope_divisors

Precision = Literal["bf16", "q8_0"]


def write_gguf(
    path: Path,
    checkpoint: BlockCheckpoint,
    name: str,
    precision: Precision,
    types: Mapping[str, Type] | None = None,
) -> None:
    """Matrices take `precision`, unless `types` names them. Everything else is float32."""
    config, spellings = checkpoint.config, gguf_names.inverse(llamacpp.TENSORS)
    if config.stack.layers[0].sandwich:
        raise PacelineError(
            f"{checkpoint.weights.source} has Gemma's layers, which Paceline's GGUF format cannot "
            "state. Give it to --drafter as it is"
        )

    def write(partial: Path) -> None:
        writer = gguf.GGUFWriter(partial, llamacpp.ARCHITECTURE)
        for key, value in (
            {"general.name": name} | _keys(config, checkpoint.window_stated)
        ).items():
            kind = gguf.GGUFValueType.get_type(value)
            general = key.startswith(("general.", "tokenizer.", "paceline."))
            writer.add_key_value(
                key if general else f"{llamacpp.ARCHITECTURE}.{key}",
                value,
                gguf.GGUFValueType.UINT32 if kind == gguf.GGUFValueType.INT32 else kind,
            )
        first = config.stack.attentions[0]
        if first.rope.divisors or first.rope.rope_type == "llama3":
            divisors = rope_divisors(first.rope, first.head_dim)
            writer.add_tensor(gguf_names.ROPE_DIVISORS, divisors.numpy())
        for ours, stored in checkpoint.weights.stored.items():
            wanted = (types or {}).get(ours, Type[precision.upper()])
            data, stored_as = _encode(stored, Type.F32 if "norm" in ours else wanted)
            writer.add_tensor(gguf_names.translate(ours, spellings), data, raw_dtype=stored_as)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    write_atomically(path, write)


def _encode(stored: Stored, wanted: Type) -> tuple[np.ndarray[Any, Any], Type]:
    if is_integer(stored):
        return stored.values().cpu().to(torch.int64).numpy(), Type.I64
    if len(stored.shape) != 2 or stored.shape[0] == 1:
        wanted = Type.F32
    elif wanted != Type.F32 and stored.shape[1] % Q8_0.block:
        wanted = Type.BF16
    return gguf.quantize(stored.values().cpu().float().numpy(), wanted), wanted


def _keys(config: BlockConfig, window_stated: bool) -> dict[str, Any]:
    stack, head, first = config.stack, config.head, config.stack.attentions[0]
    mlp, causal = stack.layers[0].mlp, {layer.causal for layer in stack.attentions}
    assert isinstance(mlp, Mlp)
    windows = [layer.sliding_window or 0 for layer in stack.attentions]
    confident = isinstance(head, Markov) and head.enable_confidence_head
    uniform = len(causal) == 1 and window_stated
    laguna = bool(first.gate) and config.tap_norms
    keys = {
        "paceline.format_version": llamacpp.VERSION,
        "paceline.lineage": config.lineage,
        "embedding_length": stack.hidden_size,
        "block_count": len(stack.layers),
        "context_length": stack.max_position_embeddings,
        "feed_forward_length": mlp.intermediate_size,
        "attention.head_count": first.num_attention_heads,
        "attention.head_count_kv": first.num_key_value_heads,
        "attention.key_length": first.head_dim,
        "attention.value_length": first.head_dim,
        "attention.layer_norm_rms_epsilon": stack.rms_norm_eps,
        "rope.freq_base": first.rope.rope_theta,
        "target_layers": list(config.taps),
        "sample_from_anchor": config.first_row == 0,
        "has_confidence_head": confident,
        # To the forks that read this key, false would also deny a Markov head that stands alone.
        "confidence_head": confident if confident or not isinstance(head, Markov) else None,
        # Layers that differ are causal exactly when they slide, which is what no key means.
        "attention.causal": first.causal if uniform else None,
        "decoder_arch": "laguna" if laguna and uniform else None,
        "paceline.window_rule": first.window_rule,
        "paceline.window_stated": None if window_stated else False,
        "paceline.context_norm": config.context_norm or None,
    }
    defaults = {name: field.default for name, field in BlockConfig.model_fields.items()}
    for ours, theirs in llamacpp.KEYS.items():
        keys[theirs] = None if getattr(config, ours) == defaults[ours] else getattr(config, ours)
    keys |= {theirs: getattr(head, ours, None) for ours, theirs in llamacpp.HEAD_KEYS.items()}
    if isinstance(head, Selector) and config.convolution:
        keys |= head.model_dump() | config.convolution.model_dump()
    if any(windows):
        keys["attention.sliding_window"] = max(windows)
        keys["attention.sliding_window_pattern"] = [bool(window) for window in windows]
    if first.rope.rope_type in ("yarn", "linear"):
        keys |= {theirs: getattr(first.rope, ours) for ours, theirs in gguf_names.YARN.items()}
        keys["rope.scaling.type"] = first.rope.rope_type
        keys["rope.scaling.attn_factor"] = first.rope.magnitude / first.rope.default_magnitude
    return {key: value for key, value in keys.items() if value is not None}

"""What a checkpoint holds, in words."""

from collections import Counter

from paceline.frontend.prompt.tokenizer import Tokenizer
from paceline_workers.checkpoints.drafters import BlockConfig, DrafterCheckpoint
from paceline_workers.checkpoints.drafters.checks import read_token_ids, vocab_size_of
from paceline_workers.checkpoints.drafters.eagle3 import Eagle3Config
from paceline_workers.checkpoints.stack import EMBEDDING, HEAD, DeltaNet, Layer, Mlp, Stack
from paceline_workers.checkpoints.targets import TargetCheckpoint
from paceline_workers.checkpoints.weights import Weights
from paceline_workers.errors import PacelineError

_WINDOWS = {"around": "on both sides", "behind": "behind each row", "anchor": "behind the anchor"}
_EXTRAS = {  # By the fields of the drafters' configs.
    "tap_norms": "a norm for each tap",
    "fc_norm": "a norm for each tap",
    "norm_before_fc": "one norm over the taps",
    "norm_before_residual": "a norm before the residual",
    "norm_output": "normed states between steps",
    "context_norm": "a context norm in each layer",
    "convolution": "convolutions",
}
_TABLES = {EMBEDDING: "its own embedding", HEAD: "its own output matrix"}


def check_values(checkpoint: DrafterCheckpoint) -> None:
    """Reads every tensor, which opening a drafter does not."""
    read_token_ids(checkpoint, vocab_size_of(checkpoint))
    for stored in checkpoint.weights.stored.values():
        if not stored.values().isfinite().all():
            raise PacelineError(
                f"{checkpoint.weights.source}: tensor {stored.name} holds NaN or infinity. "
                "Fetch or convert the drafter again"
            )


def describe_drafter(checkpoint: DrafterCheckpoint) -> dict[str, str]:
    config, weights = checkpoint.config, checkpoint.weights
    vocabulary = f"{vocab_size_of(checkpoint) or 'as many as the target has'}"
    if "d2t" in weights:
        vocabulary += f", of which it drafts {weights.size('d2t', 0)}"
    extras = [words for name, words in _EXTRAS.items() if getattr(config, name, None)]
    extras += [words for name, words in _TABLES.items() if name in weights]
    return {
        "Drafter": f"{weights.source} ({checkpoint.format} format)",
        "Lineage": config.lineage,
        **(_describe_block(config) if isinstance(config, BlockConfig) else {}),
        "Taps": _describe_taps(checkpoint),
        "Vocabulary": vocabulary,
        **_describe_stack(config.stack),
        "Also": ", ".join(extras) or "nothing",
        "Tensors": _describe_tensors(weights),
        **({"Beware": ". ".join(checkpoint.doubts)} if checkpoint.doubts else {}),
    }


def describe_target(checkpoint: TargetCheckpoint) -> dict[str, str]:
    config, tokenizer = checkpoint.config, Tokenizer(checkpoint.config)
    ends = ", ".join(map(str, sorted(tokenizer.end_token_ids))) or "none"
    return {
        "Target": str(config.source),
        "Architecture": config.architecture,
        "Vocabulary": f"{config.vocab_size}; end tokens {ends}",
        **_describe_stack(config.stack),
        **({"MTP head": "yes, for --drafter mtp"} if config.has_mtp_head else {}),
        "Tensors": _describe_tensors(checkpoint.weights),
    }


def _describe_block(config: BlockConfig) -> dict[str, str]:
    return {
        "Heads": str(config.head or "none"),
        "Block": f"{config.block_size} rows, first row {config.first_row}, "
        f"{config.num_drafts} drafts, mask id {config.mask_token_id}",
    }


def _describe_taps(checkpoint: DrafterCheckpoint) -> str:
    config = checkpoint.config
    if config.taps:
        return f"{', '.join(map(str, config.taps))} (the residual entering these layers)"
    if isinstance(config, BlockConfig):
        return f"{checkpoint.num_taps}, which the file does not list"
    return "2, L/2 and L-3 of the target's L layers" if isinstance(config, Eagle3Config) else "none"


def _describe_stack(stack: Stack) -> dict[str, str]:
    kinds = Counter(map(_describe_layer, stack.layers))
    return {
        "Sizes": f"{len(stack.layers)} layers of width {stack.hidden_size}, "
        f"up to {stack.max_position_embeddings} positions",
        "Layers": ("\n" + " " * 14).join(f"{count} x {kind}" for kind, count in kinds.items()),
    }


def _describe_layer(layer: Layer) -> str:
    mixer, mlp = layer.mixer, layer.mlp
    if isinstance(mixer, DeltaNet):
        parts = [
            f"gated DeltaNet, {mixer.linear_num_key_heads}/{mixer.linear_num_value_heads} heads"
        ]
    else:
        parts = [
            f"{'causal' if mixer.causal else 'two-way'} {'gated ' * bool(mixer.gate)}attention",
            f"{mixer.num_attention_heads}/{mixer.num_key_value_heads} heads of {mixer.head_dim}",
            f"{mixer.rope.rope_type} RoPE with base {mixer.rope.rope_theta:g}",
        ]
        if mixer.sliding_window:
            parts.append(f"window of {mixer.sliding_window} {_WINDOWS[mixer.window_rule]}")
        if mixer.sinks:
            parts.append("sinks")
        if mixer.kv_from is not None:
            parts.append(f"the keys and values of layer {mixer.kv_from}")
    if isinstance(dense := layer.dense or mlp, Mlp):
        parts.append(f"MLP of {dense.intermediate_size}")
    if not isinstance(mlp, Mlp):
        parts.append(f"{mlp.num_experts_per_tok} of {mlp.num_experts} experts")
    return ", ".join(parts)


def _describe_tensors(weights: Weights) -> str:
    types = Counter({stored.name: stored.type for stored in weights.stored.values()}.values())
    listed = ", ".join(f"{count} {kind}" for kind, count in types.most_common())
    return f"{weights.count:,} parameters in {listed}"

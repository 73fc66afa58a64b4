"""The model families, each with whatever sets its checkpoints apart."""

from paceline_workers.checkpoints.targets.families import laguna, llama, qwen, qwen3_5
from paceline_workers.checkpoints.targets.families.base import Family

__all__ = ["FAMILIES", "Family"]

FAMILIES: dict[str, type[Family]] = {
    "llama": llama.Llama,
    "mistral": llama.Mistral,
    "qwen2": qwen.Qwen2,
    "qwen3": qwen.Qwen3,
    "qwen3_moe": qwen.Qwen3Moe,
    "qwen3_5": qwen3_5.Dense,
    "qwen3_5_moe": qwen3_5.Moe,
    "laguna": laguna.Laguna,
}
"""By config.json's `model_type`. Of those with the same `gguf_architecture`, the first reads it."""

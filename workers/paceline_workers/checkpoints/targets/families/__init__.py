"""The model families, each with whatever sets its checkpoints apart."""

from paceline_workers.checkpoints.targets.families import (
    gemma,
    gpt_oss,
    laguna,
    llama,
    phi,
    qwen,
    qwen3_5,
    qwen3_next,
)
from paceline_workers.checkpoints.targets.families.base import Family

__all__ = ["FAMILIES", "Family"]

FAMILIES: dict[str, type[Family]] = {
    "llama": llama.Llama,
    "mistral": llama.Mistral,
    "mixtral": llama.Mixtral,
    "qwen2": qwen.Qwen2,
    "qwen3": qwen.Qwen3,
    "qwen3_moe": qwen.Qwen3Moe,
    "qwen3_5": qwen3_5.Dense,
    "qwen3_5_moe": qwen3_5.Moe,
    "qwen3_next": qwen3_next.Qwen3Next,
    "laguna": laguna.Laguna,
    "phi3": phi.Phi3,
    "gemma3": gemma.Gemma3,
    "gemma4": gemma.Gemma4,
    "gemma4_unified": gemma.Gemma4Unified,
    "gpt_oss": gpt_oss.GptOss,
}
"""By config.json's `model_type`. A GGUF file goes to the first that `reads` it."""

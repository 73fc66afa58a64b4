"""Telling from a config.json whether a folder holds a drafter, and whose format it is in."""

from collections.abc import Mapping
from typing import Any, Literal

FolderFormat = Literal[
    "speculators", "Laguna", "Domino", "SpecForge", "DeepSpec", "z-lab", "EAGLE-3", "other"
]


def folder_format(config: Mapping[str, Any]) -> FolderFormat | None:
    """The first match wins, since several formats share an `architectures` entry."""
    names = str(config.get("architectures"))
    nested = config.get("dflash_config")
    projector = (nested if isinstance(nested, dict) else {}).get("projector_type")
    projector = projector or config.get("projector_type")
    if kind := config.get("speculators_model_type"):
        if kind == "eagle3":
            return "EAGLE-3"
        return "speculators" if kind in ("dflash", "dspark", "dflash2") else "other"
    if config.get("model_type") == "laguna" and (nested or "DFlash" in names):
        return "Laguna"
    if projector in ("domino", "causal_v5"):
        return "Domino"
    if projector == "dspark" or ("DSpark" in names and nested):
        return "SpecForge"
    if names in ("['Qwen3DSparkModel']", "['Gemma4DSparkModel']", "['DSparkDraftModel']"):
        return "DeepSpec"
    if names in ("['DFlashDraftModel']", "['DFlash2DraftModel']"):
        return "z-lab"
    if "Eagle3" in names:
        return "EAGLE-3"
    if nested or any(part in names for part in ("Draft", "DSpark", "DFlash")):
        return "other"
    # EAGLE's own trainer calls its drafters LlamaForCausalLM.
    return "EAGLE-3" if "draft_vocab_size" in config or "eagle_config" in config else None


def may_be_eagle(config: Mapping[str, Any]) -> bool:
    """A config of one layer may have no mark at all, and then only the tensors tell."""
    kind = folder_format(config)
    return kind == "EAGLE-3" or (kind is None and config.get("num_hidden_layers") == 1)

"""Qwen2 and Qwen3."""

from pathlib import Path

from paceline_workers.checkpoints.targets.families.base import Family, Keys


class Qwen2(Family):
    defaults = {"use_sliding_window": False, "max_window_layers": 28}
    attention = {"qk_norm": False, "biased": "qkv"}
    end_tokens = ("<|im_end|>", "<|endoftext|>")
    gguf_architecture = "qwen2"


class Qwen3(Qwen2):
    attention = {"qk_norm": True}
    gguf_architecture = "qwen3"


class Qwen3Moe(Qwen3):
    experts = {}
    gguf_architecture = "qwen3moe"

    def __init__(self, config: Keys, source: Path) -> None:
        """Its configs carry `max_window_layers`, and its model never reads that."""
        super().__init__({**config, "max_window_layers": 0}, source)

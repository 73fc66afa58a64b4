"""Paceline: an LLM serving cluster built around speculative decoding."""

from paceline.config import Settings
from paceline_workers.errors import PacelineError

__all__ = ["PacelineError", "Settings"]

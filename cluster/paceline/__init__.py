"""Paceline: an LLM serving cluster built around speculative decoding."""

from paceline.config import Settings
from paceline.llm import LLM, SamplingParams
from paceline.outputs import CompletionOutput, RequestOutput
from paceline_workers.errors import PacelineError

__all__ = [
    "LLM",
    "CompletionOutput",
    "PacelineError",
    "RequestOutput",
    "SamplingParams",
    "Settings",
]

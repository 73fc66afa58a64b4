"""Every operator in plain torch. Faster back ends subclass these, and are tested against them."""

from paceline_kernels.reference.attention import NO_WINDOW, Attention, AttentionSpec, rotate
from paceline_kernels.reference.backend import Backend
from paceline_kernels.reference.delta import DeltaNet, DeltaSpec
from paceline_kernels.reference.experts import ExpertBiases, Experts, MlpWeights, Routing
from paceline_kernels.reference.linear import Activation, Embedding, Linear, Norm, rms_norm
from paceline_kernels.reference.lora import Factors, Lora

__all__ = [
    "NO_WINDOW",
    "Activation",
    "Attention",
    "AttentionSpec",
    "Backend",
    "DeltaNet",
    "DeltaSpec",
    "Embedding",
    "ExpertBiases",
    "Experts",
    "Factors",
    "Linear",
    "Lora",
    "MlpWeights",
    "Norm",
    "Routing",
    "rms_norm",
    "rotate",
]

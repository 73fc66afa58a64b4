"""The sublayers that every target and drafter is made of."""

from typing import Protocol

import torch
from torch import Tensor

from paceline_kernels.cache import KVCache
from paceline_kernels.layout import Layout
from paceline_kernels.reference import (
    NO_WINDOW,
    AttentionSpec,
    DeltaSpec,
    ExpertBiases,
    Norm,
    Routing,
)
from paceline_workers.checkpoints import stack
from paceline_workers.models.builder import Builder


class Sublayer(Protocol):
    def __call__(self, x: Tensor, layout: Layout, add_to: Tensor) -> Tensor:
        """Norm the rows [rows, hidden], and add their result to `add_to`, which may be `x`."""


class SelfAttention:
    def __init__(
        self,
        build: Builder,
        layer: str,
        described: stack.Attention,
        norm: Norm | None,
        cache: KVCache,
        index: int,
    ) -> None:
        module, window = f"{layer}.self_attn", described.sliding_window or NO_WINDOW
        q_norm, k_norm, v_norm = _head_norms(build, module, described)
        spec = AttentionSpec(
            described.num_attention_heads,
            build.angles(described.rope, described.head_dim),
            q_norm,
            k_norm,
            described.causal,
            window,
            ahead=window if described.window_rule == "around" else NO_WINDOW,
            anchored=described.window_rule == "anchor",
            gate=described.gate,
            v_norm=v_norm,
            sinks=build.floats(f"{module}.sinks") if described.sinks else None,
            shares_kv=described.kv_from is not None,
        )
        names = described.projections
        self._project = build.linear([f"{module}.{name}_proj" for name in names], norm)
        self.attention = build.backend.attention(spec, cache, index)
        self._out = build.linear([f"{module}.o_proj"])

    def __call__(self, x: Tensor, layout: Layout, add_to: Tensor) -> Tensor:
        return self._out(self.attention(self._project(x), layout), add_to)


def _head_norms(build: Builder, module: str, described: stack.Attention) -> list[Norm | None]:
    """Of queries, keys and values."""
    if not described.qk_norm:
        return [None] * 3
    q_norm = build.norm(f"{module}.q_norm")
    if described.scale:
        q_norm.weight.mul_(described.scale * described.head_dim**0.5)
    plain = Norm(torch.ones_like(q_norm.weight), q_norm.eps)
    k_norm = build.norm(f"{module}.k_norm") if described.kv_from is None else plain
    return [q_norm, k_norm, plain if described.v_norm else None]


class GatedDeltaNet:
    def __init__(
        self, build: Builder, layer: str, described: stack.DeltaNet, norm: Norm, state_slots: int
    ) -> None:
        module = f"{layer}.linear_attn"
        spec = DeltaSpec(
            described.linear_num_key_heads,
            described.linear_num_value_heads,
            described.linear_key_head_dim,
            described.linear_value_head_dim,
            described.tiled_value_heads,
            build.floats(f"{module}.conv1d.weight").T.contiguous(),
            build.floats(f"{module}.decay"),
            build.floats(f"{module}.dt_bias"),
            build.norm(f"{module}.norm"),
        )
        names = ("qkv", "z", "b", "a")
        self._project = build.linear([f"{module}.in_proj_{name}" for name in names], norm)
        self.recurrence = build.backend.delta_net(spec, state_slots)
        self._out = build.linear([f"{module}.out_proj"])

    def __call__(self, x: Tensor, layout: Layout, add_to: Tensor) -> Tensor:
        return self._out(self.recurrence(self._project(x), layout), add_to)


class Mlp:
    def __init__(self, build: Builder, layer: str, norm: Norm | None) -> None:
        gate, up, down = (f"{layer}.mlp.{part}_proj" for part in stack.MLP_PARTS)
        self._gate_up = build.linear([gate, up], norm, build.stack.activation)
        self._down = build.linear([down])

    def __call__(self, x: Tensor, layout: Layout, add_to: Tensor) -> Tensor:
        return self._down(self._gate_up(x), add_to)


class MixtureOfExperts:
    def __init__(self, build: Builder, layer: str, described: stack.Experts, norm: Norm) -> None:
        module, sigmoid = f"{layer}.mlp", described.sigmoid_scores
        routing = Routing(
            described.num_experts,
            described.num_experts_per_tok,
            sigmoid,
            described.norm_topk_prob,
            described.moe_routed_scaling_factor,
            described.moe_router_logit_softcapping,
            build.floats(f"{module}.gate.e_score_correction_bias") if sigmoid else None,
            build.floats(f"{module}.gate.per_expert_scale") if described.scaled_router else None,
        )
        gates = ["gate", "shared_expert_gate"] if described.shared_expert_gate else ["gate"]
        has_shared = described.shared_expert_intermediate_size > 0
        self._backend, self._norm, self._router_norm = build.backend, norm, None
        if described.scaled_router:
            scale = build.floats(f"{module}.gate.scale")
            self._router_norm = Norm(scale * len(scale) ** -0.5, norm.eps)
        self._router = build.backend.router(
            torch.cat([build.floats(f"{module}.{gate}.weight") for gate in gates]),
            build.floats(f"{module}.gate.bias") if described.biased else None,
        )
        self._experts = build.backend.experts(
            routing,
            build.mlp(f"{module}.experts"),
            build.mlp(f"{module}.shared_expert") if has_shared else None,
            build.stack.activation,
            _expert_biases(build, f"{module}.experts") if described.biased else None,
        )

    def __call__(self, x: Tensor, layout: Layout, add_to: Tensor) -> Tensor:
        normed = self._backend.rms_norm(x, self._norm)
        routed = self._backend.rms_norm(x, self._router_norm) if self._router_norm else normed
        return self._experts(normed, self._router(routed), add_to)


def _expert_biases(build: Builder, module: str) -> ExpertBiases:
    """Of several ranks, only the first has those of the last matrix."""
    gate_up = torch.cat([build.floats(f"{module}.{part}_proj.bias") for part in ("gate", "up")], 1)
    if (name := f"{module}.down_proj.bias") in build.weights:
        return ExpertBiases(gate_up, build.floats(name))
    return ExpertBiases(gate_up, gate_up.new_zeros(len(gate_up), build.stack.hidden_size))

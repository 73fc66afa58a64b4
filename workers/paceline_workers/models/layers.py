"""The sublayers that every target and drafter is made of."""

from typing import Protocol

import torch
from torch import Tensor

from paceline_kernels.cache import KVCache
from paceline_kernels.layout import Layout
from paceline_kernels.reference import NO_WINDOW, AttentionSpec, DeltaSpec, Norm, Routing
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
        q_norm, k_norm = (
            build.norm(f"{module}.{name}_norm") if described.qk_norm else None for name in "qk"
        )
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
        )
        names = "qkvg" if described.gate else "qkv"
        self._project = build.linear([f"{module}.{name}_proj" for name in names], norm)
        self.attention = build.backend.attention(spec, cache, index)
        self._out = build.linear([f"{module}.o_proj"])

    def __call__(self, x: Tensor, layout: Layout, add_to: Tensor) -> Tensor:
        return self._out(self.attention(self._project(x), layout), add_to)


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
        gate, up, down = build.mlp(f"{layer}.mlp")
        self._gate_up = build.backend.linear([gate, up], norm, gated="silu")
        self._down = build.backend.linear([down])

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
        )
        gates = ["gate", "shared_expert_gate"] if described.shared_expert_gate else ["gate"]
        has_shared = described.shared_expert_intermediate_size > 0
        self._backend, self._norm = build.backend, norm
        self._router = build.backend.router(
            torch.cat([build.floats(f"{module}.{gate}.weight") for gate in gates])
        )
        self._experts = build.backend.experts(
            routing,
            build.mlp(f"{module}.experts"),
            build.mlp(f"{module}.shared_expert") if has_shared else None,
        )

    def __call__(self, x: Tensor, layout: Layout, add_to: Tensor) -> Tensor:
        normed = self._backend.rms_norm(x, self._norm)
        return self._experts(normed, self._router(normed), add_to)
